"""Seconds per step of each model, in supervised training and in adaptation.

    python benchmarks/models.py --images DIR r18 "r18 data.batch_size=4" "vgg16 data.short_side=300"

Each case is a model name and overrides. The images get random boxes. The adapted model has been trained for
only those few steps and yields almost no pseudo labels, so the small cost of the LPL is not included.
"""

import argparse
import os
import tempfile
from pathlib import Path

from measuring import StepTiming, print_header, print_row, time_steps
from synthetic_data import write_voc_dataset

from lpld.data.classes import CITYSCAPES_CLASSES
from lpld.data.images import find_images

DEFAULT_CASES = ["r50", "vgg16", "r50_fpn", "r18", "r18 data.batch_size=4"]


def time_model(
    case: str, source: Path, target: Path, step_count: int, out: Path
) -> tuple[StepTiming, StepTiming]:
    """Time supervised training on `source`, which leaves a model in `out`, and adaptation to `target`."""
    model, *overrides = case.split()
    training = [f"dataset.source={source}", f"model={model}", "method=source", "speed=exact"]
    supervised = time_steps(step_count, "dataset=custom", *overrides, *training, out=out)
    overrides = [override for override in overrides if not override.startswith("model.")]  # in the model file
    adapting = [f"dataset.target={target}", f"weights={out}", "method=lpld", "guard.enabled=false"]
    return supervised, time_steps(step_count, "dataset=custom", *adapting, *overrides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    print_header("Model", "Supervised step", "Adaptation step", "Its peak memory")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LPLD_CACHE"] = directory
        source = Path(directory, "images")
        write_voc_dataset(source, find_images(options.images), CITYSCAPES_CLASSES, 10, split="train")
        for index, case in enumerate(options.cases):
            out = Path(directory, str(index))
            supervised, adaptation = time_model(case, source, options.images, options.steps, out)
            seconds = [f"{timing.seconds:.3g} s" for timing in (supervised, adaptation)]
            print_row(f"`{case}`", *seconds, f"{adaptation.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
