"""Time and memory of `r18` on a small dataset, and on one with ten times the images and boxes per image.

    python benchmarks/growth.py --images DIR

Prints a table of docs/speed.md. Use an otherwise idle machine.
"""

import argparse
import os
import tempfile
from pathlib import Path

from measuring import LPLD, CommandMeasurement, StepTiming, measure_command, print_header, print_row
from models import time_model
from synthetic_data import repeat_images, write_voc_dataset

from lpld.data.classes import CITYSCAPES_CLASSES
from lpld.data.images import find_images

DATASET_SIZES = ((50, 20), (500, 200))  # images, boxes per image
STEP_COUNT = 20


def measure_costs(
    images: list[Path], boxes_per_image: int, directory: Path
) -> dict[str, StepTiming | CommandMeasurement]:
    dataset = directory / "images"
    weights = directory / "source"
    write_voc_dataset(dataset, images, CITYSCAPES_CLASSES, boxes_per_image, split="train")
    supervised, adaptation = time_model("r18", dataset, dataset, STEP_COUNT, weights)
    costs = {"Supervised step": supervised, "Adaptation step": adaptation}
    (dataset / "ImageSets/Main/train.txt").replace(dataset / "ImageSets/Main/test.txt")
    commands = {"predict": [f"images={dataset}"], "evaluate": ["dataset=custom", f"dataset.target={dataset}"]}
    for command, overrides in commands.items():
        costs[f"`{command}`, start to end"] = measure_command(
            *LPLD, command, f"weights={weights}", *overrides, f"out={directory / command}"
        )
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=Path, required=True)
    images = find_images(parser.parse_args().images)
    columns = {}
    with tempfile.TemporaryDirectory() as directory:
        os.environ["LPLD_CACHE"] = directory
        for image_count, box_count in DATASET_SIZES:
            columns[f"{image_count} images × {box_count} boxes"] = measure_costs(
                repeat_images(images, image_count), box_count, Path(directory, str(image_count))
            )
    print_header("", *columns)
    for name in next(iter(columns.values())):
        print_row(
            name,
            *(f"{costs[name].seconds:.3g} s, {costs[name].peak_mb:.0f} MB" for costs in columns.values()),
        )


if __name__ == "__main__":
    main()
