"""Every GPU check and measurement, most important first. An interrupted run continues where it stopped.

    python benchmarks/gpu.py --out DIR --images WIDE --scored WEIGHTS DATASET --clipart CLIPART

A task's output is saved as DIR/TASK.txt when it succeeds, and the task is then skipped. A failed task leaves
DIR/TASK.log, and the remaining tasks still run. A task whose inputs are not given is left out.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from measuring import LPLD, ROOT, get_environment

METHODS = ("mean_teacher", "irg", "lpld", "lpld_plus")
PRECISION_VARIANTS = {
    "fp32": ("precision=fp32", "gpu_shortcuts=false"),
    "fp32-shortcuts": ("precision=fp32", "gpu_shortcuts=true"),
    "bf16": ("precision=bf16", "gpu_shortcuts=true"),
}
CLIPART_WARMUP_ROUNDS = 20  # most graphs are captured in the first epoch

Command = list[object]


def build_script_command(name: str, *arguments: object) -> Command:
    return [sys.executable, ROOT / "benchmarks" / name, *arguments]


def build_tasks(options: argparse.Namespace) -> dict[str, Command]:
    tasks: dict[str, Command] = {"tests": [sys.executable, "-m", "pytest", "-m", "gpu", "-q", ROOT / "tests"]}
    overrides = [f"trainer.accelerator={options.device}", *options.set]

    def add_lpld_task(name: str, command: str, *arguments: str) -> None:
        tasks[name] = [*LPLD, command, *arguments, *overrides, f"out={options.out / name}"]

    for index, (weights, dataset) in enumerate(options.scored):
        for name, variant in PRECISION_VARIANTS.items():
            data = ("dataset=custom", f"dataset.target={dataset}")
            add_lpld_task(f"precision-{index}-{name}", "evaluate", f"weights={weights}", *data, *variant)
        arguments = ("--weights", weights, "--target", dataset, *overrides)
        tasks[f"padding-{index}"] = build_script_command("input_padding.py", *arguments)

    if options.images:
        checkpoint = options.out / "detectron2.pth"
        speed = build_script_command("speed.py", "--weights", checkpoint, "--set", *overrides)
        speed += ["--device", options.device, *(["--peer", options.peer] if options.peer else [])]
        tasks["step"] = [*speed, "--images", options.images, "--only", "step"]
        if options.clipart:
            clipart = ["--images", options.clipart / "JPEGImages", "--warmup", CLIPART_WARMUP_ROUNDS]
            tasks["step-clipart"] = [*speed, *clipart, "--only", "step"]
        tasks["profile"] = build_script_command(
            "step_profile.py",
            *(
                "dataset=custom",
                f"dataset.target={options.images}",
                f"weights={checkpoint}",
                "classes=cityscapes",
            ),
            *("method=lpld", "optimizer.lr=1e-6", "trainer.max_steps=12", *overrides),
        )
        tasks["inference"] = [*speed, "--images", options.images, "--only", "loading", "inference"]

    if options.data_root:  # the first run trains the source model, which is cached for the others
        benchmark = ("dataset=voc2clipart", "model=r50", f"data_root={options.data_root}", "logger=csv")
        for method in METHODS:
            add_lpld_task(f"voc2clipart-{method}", "train", *benchmark, f"method={method}")
    for name, target in (("clipart", options.clipart), ("thermal", options.thermal)):
        if target:
            arguments = (target, options.out / f"detr-{name}", *overrides)
            tasks[f"detr-{name}"] = build_script_command("transformers_adaptation.py", *arguments)
    if options.images and options.predict:
        arguments = ("--images", options.images, "--device", options.device, *options.predict)
        tasks["throughput"] = build_script_command("throughput.py", *arguments)
    return tasks


def run_task(name: str, command: Command, directory: Path) -> bool:
    """Returns whether the task has succeeded, now or earlier."""
    result_path = directory / f"{name}.txt"
    log_path = directory / f"{name}.log"
    if not result_path.exists():
        print(f"Running {name}", flush=True)
        with log_path.open("w", encoding="utf-8") as log:
            process = subprocess.run(list(map(str, command)), stdout=log, stderr=log, env=get_environment())
        if process.returncode != 0:
            print(f"{name} failed with status {process.returncode}. See {log_path}.", flush=True)
            return False
        log_path.replace(result_path)
    print(f"## {name}\n{result_path.read_text(encoding='utf-8')}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for a dry run")
    parser.add_argument(
        "--scored",
        nargs=2,
        action="append",
        default=[],
        metavar=("WEIGHTS", "DATASET"),
        help="a trained model and labelled data, to compare AP50 in fp32 and bf16; may be repeated",
    )
    parser.add_argument("--images", type=Path, help="eight images of 1200 × 600")
    parser.add_argument("--peer", help="as for speed.py")
    parser.add_argument("--clipart", type=Path, help="Clipart1k in the VOC layout")
    parser.add_argument("--thermal", type=Path, help="thermal images in the VOC layout")
    parser.add_argument("--data-root", type=Path, help="holds the data of dataset=voc2clipart")
    parser.add_argument("--predict", nargs="+", metavar="WEIGHTS", help="models whose throughput is measured")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for lpld")
    parser.add_argument("--only", nargs="+", default=[""], metavar="PREFIX", help="of the tasks to run")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    tasks = {
        name: command
        for name, command in build_tasks(options).items()
        if name.startswith(tuple(options.only))
    }
    if not tasks:
        parser.error(f"--only {' '.join(options.only)} matches no task whose inputs are given")
    failures = [name for name, command in tasks.items() if not run_task(name, command, options.out)]
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
