"""lpld and Detectron2 in one run, with the same weights and images. Prints a table of docs/speed.md.

    python benchmarks/speed.py --peer "PYTHON benchmarks/detectron2_baseline.py" --images DIR [--device cuda]

PYTHON is an interpreter that has Detectron2. Without --peer, it is this one. DIR holds two or more images:
eight of 1200 × 600 for the documented table. Use an otherwise idle machine.
"""

import argparse
import json
import math
import shlex
import sys
import tempfile
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from measuring import (
    LPLD,
    ROOT,
    StepTiming,
    measure_command,
    print_header,
    print_row,
    sample_gpu_memory,
    time_steps,
)
from PIL import Image
from synthetic_data import (
    generate_predictions,
    link_images,
    repeat_images,
    write_large_pngs,
    write_voc_dataset,
)

from lpld.data.classes import CITYSCAPES_CLASSES, VOC_CLASSES
from lpld.data.images import find_images
from lpld.data.sampler import SampleIndex
from lpld.data.transforms import StrongAugmentation
from lpld.data.views import PairedViewDataset
from lpld.engine.hardware import select_hardware
from lpld.resizing import ShortestEdgeResize

PARTS = ("step", "loading", "inference", "scoring", "start")
DEFAULT_PEER = shlex.join([sys.executable, str(ROOT / "benchmarks/detectron2_baseline.py")])
GPU_STEPS_PER_ROUND = 20
GPU_IMAGE_COUNT = 800  # a GPU needs many images to warm up
LARGE_IMAGE_COUNT = 8
# With random weights, rounding alone would change the counts that the collapse guard monitors.
ADAPTATION_OVERRIDES = ("dataset=custom", "method=lpld", "optimizer.lr=1e-6", "guard.enabled=false")


class Comparison:
    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options = options
        self.directory = directory
        self.is_gpu = options.device == "cuda"
        self.steps_per_round = GPU_STEPS_PER_ROUND if self.is_gpu else 1
        images = find_images(options.images)
        min_count = GPU_IMAGE_COUNT if self.is_gpu else options.steps + 1
        self.images = repeat_images(images, max(len(images), min_count))
        self.image_directory = link_images(directory / "images", self.images)
        self.weights = options.weights or directory / "detectron2.pth"
        if not self.weights.exists():
            self.run_baseline("init", "--images", options.images, "--out", self.weights)
        self.model_overrides = [
            f"weights={self.weights}",
            "classes=cityscapes",
            f"trainer.accelerator={options.device}",
            *options.set,
        ]
        self.baseline_arguments = ["--images", self.image_directory, "--weights", self.weights]
        self.baseline_arguments += ["--device", options.device]

    def run_baseline(self, *arguments: object) -> dict:
        measurement = measure_command(*shlex.split(self.options.peer), *arguments)
        json_lines = [line for line in measurement.output.splitlines() if line.startswith("{")]
        return json.loads(json_lines[-1]) | {"seconds": measurement.seconds}

    def sample_memory(self) -> AbstractContextManager[list[float]]:
        return sample_gpu_memory() if self.is_gpu else nullcontext([])

    def time_adaptation(self, image_directory: Path, *overrides: str) -> StepTiming:
        return time_steps(
            self.options.steps,
            *ADAPTATION_OVERRIDES,
            *self.model_overrides,
            f"dataset.target={image_directory}",
            *overrides,
            steps_per_round=self.steps_per_round,
            warmup_rounds=self.options.warmup,
        )

    def time_baseline_step(self, *arguments: str) -> tuple[float, float]:
        """Seconds per step and peak memory in MB."""
        step_count = self.options.steps * self.steps_per_round
        with self.sample_memory() as gpu_mb:
            result = self.run_baseline("step", *self.baseline_arguments, "--steps", step_count, *arguments)
        return result["seconds_per_step"], max(gpu_mb, default=result["peak_rss_mb"])

    def measure_step(self) -> None:
        precision = select_hardware(self.options.device).precision
        baseline_seconds, baseline_mb = self.time_baseline_step()
        variants = {f"Adaptation step, {name}": f"precision={name}" for name in (precision, "fp32")}
        variants[f"`speed=fast`, {precision}"] = "speed=fast"
        for name, override in variants.items():
            with self.sample_memory() as gpu_mb:
                timing = self.time_adaptation(self.image_directory, override)
            print_comparison(name, baseline_seconds, timing.seconds)
            peak_mb = max(gpu_mb, default=timing.peak_mb)
            print_row(
                "… its peak memory",
                f"{baseline_mb:.0f} MB",
                f"{peak_mb:.0f} MB",
                f"{peak_mb / baseline_mb:.0%}",
            )
            if override == "precision=bf16":
                print_comparison(
                    "… with Detectron2 in bf16", self.time_baseline_step("--bf16")[0], timing.seconds
                )

    def measure_loading(self) -> None:
        pngs = write_large_pngs(self.directory / "large", self.images[:LARGE_IMAGE_COUNT])
        timing = self.time_adaptation(
            link_images(self.directory / "pngs", repeat_images(pngs, len(self.images)))
        )
        fraction = timing.data_seconds / timing.seconds
        print_row(
            "Waiting for 2048 × 1024 PNGs", "", f"{timing.data_seconds:.3g} s", f"{fraction:.1%} of a step"
        )

        dataset = PairedViewDataset(pngs, ShortestEdgeResize(600, 1333), StrongAugmentation(), seed=0)
        indices = [SampleIndex(epoch, image) for epoch in range(3) for image in range(len(pngs))]
        start_time = time.perf_counter()
        for index in indices:
            dataset(index)
        throughput = len(indices) / (time.perf_counter() - start_time)
        print_row("One loader worker on those", "", f"{throughput:.1f} images/s", "")

    def measure_inference(self) -> None:
        """The time per image is the difference between a long and a short run, which cancels start-up."""
        out = self.directory / "detections.json"
        baseline = self.run_baseline(
            "detect", *self.baseline_arguments, "--limit", 3 * self.steps_per_round, "--out", out
        )
        counts = (math.ceil(len(self.images) / 8), len(self.images))
        for count in counts:
            write_voc_dataset(self.directory / f"voc{count}", self.images[:count], CITYSCAPES_CLASSES, 10)
        for command in ("predict", "evaluate"):
            short_seconds, long_seconds = (self.time_inference_command(command, count) for count in counts)
            seconds = (long_seconds - short_seconds) / (counts[1] - counts[0])
            print_comparison(f"`{command}` per image", baseline["seconds_per_image"], seconds)

    def time_inference_command(self, command: str, image_count: int) -> float:
        dataset = self.directory / f"voc{image_count}"
        data = (
            [f"images={dataset}"] if command == "predict" else ["dataset=custom", f"dataset.target={dataset}"]
        )
        return measure_command(
            *LPLD, command, *self.model_overrides, *data, f"out={dataset}-{command}"
        ).seconds

    def measure_scoring(self) -> None:
        """Whole processes: start-up, reading the labels and the predictions, and scoring."""
        count = self.options.scored_images
        dataset = self.directory / "scoring"
        blank_image = self.directory / "blank.jpg"
        Image.new("RGB", (500, 375)).save(blank_image)
        labels = write_voc_dataset(dataset, [blank_image] * count, VOC_CLASSES, boxes_per_image=3)
        predictions = self.directory / "predictions.json"
        predictions.write_text(json.dumps(generate_predictions(labels, VOC_CLASSES, per_image=100)))
        names = ",".join(VOC_CLASSES)
        baseline = self.run_baseline(
            "voc-ap", "--root", dataset, "--names", names, "--predictions", predictions
        )
        overrides = ["dataset=custom", f"dataset.target={dataset}", f"predictions={predictions}"]
        measurement = measure_command(*LPLD, "evaluate", *overrides, f"out={dataset}-out")
        print_comparison(
            f"Scoring {count:,} images × 100 detections", baseline["seconds"], measurement.seconds
        )

    def measure_start(self) -> None:
        for name, argument, status in (("`--help`", "--help", 0), ("A mistyped key", "lpl.tau=1", 1)):
            command = (sys.executable, ROOT / "train.py", argument)
            seconds = min(measure_command(*command, expected_status=status).seconds for _ in range(3))
            print_row(name, "", f"{seconds:.2f} s", "")


def print_comparison(name: str, baseline_seconds: float, seconds: float) -> None:
    print_row(name, f"{baseline_seconds:.3g} s", f"{seconds:.3g} s", f"{baseline_seconds / seconds:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=DEFAULT_PEER, help="the command that runs the baseline")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--weights", type=Path, help="the baseline's checkpoint; written if it is missing")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--steps", type=int, default=3, help=f"on a GPU, rounds of {GPU_STEPS_PER_ROUND} steps"
    )
    parser.add_argument("--warmup", type=int, default=1, help="lpld's untimed steps or rounds before those")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for lpld")
    parser.add_argument("--scored-images", type=int, default=5000)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    print(select_hardware(options.device))
    print_header("", "Detectron2", "lpld", "Ratio")
    with tempfile.TemporaryDirectory() as directory:
        comparison = Comparison(options, Path(directory))
        for part in options.only:
            getattr(comparison, f"measure_{part}")()


if __name__ == "__main__":
    main()
