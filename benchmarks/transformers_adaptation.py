"""Adapt the published DETR to a VOC-layout dataset with the defaults, and print AP50 before and after.

    python benchmarks/transformers_adaptation.py DATASET OUTPUT [--images TRAIN TEST] [KEY=VALUE ...]

`keep_classes=` is set to the classes in the dataset's annotations. `--images` takes evenly spaced subsets.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

WEIGHTS = "hf://facebook/detr-resnet-50"
MIN_OBJECT_COUNT = 20  # the AP of a rarer class is mostly noise
TRAIN_SCRIPT = Path(__file__).parents[1] / "train.py"


def copy_split(source: Path, destination: Path, split: str, image_count: int | None) -> None:
    names = (source / f"ImageSets/Main/{split}.txt").read_text().split()
    if image_count is not None and image_count < len(names):
        names = [names[index * len(names) // image_count] for index in range(image_count)]
    for directory in ("ImageSets/Main", "JPEGImages", "Annotations"):
        (destination / directory).mkdir(parents=True, exist_ok=True)
    (destination / f"ImageSets/Main/{split}.txt").write_text("\n".join(names))
    for name in names:
        for path in (f"JPEGImages/{name}.jpg", f"Annotations/{name}.xml"):
            shutil.copyfile(source / path, destination / path)


def list_classes(dataset: Path) -> list[str]:
    roots = [ElementTree.parse(path).getroot() for path in (dataset / "Annotations").glob("*.xml")]
    return sorted({name.text or "" for root in roots for name in root.findall("object/name")})


def print_results(results: dict) -> None:
    source = results["source"]
    print(f"status: {results['status']}; 95% interval of the gain: {results['gain_interval']}")
    for key in ("ap50", "ap50_all_points"):
        print(f"{key}: {source[key]:.1f} -> {results[key]:.1f}")
    for name, ap50 in results["per_class"].items():
        if results["instances"][name] >= MIN_OBJECT_COUNT:
            print(f"  {name}: {source['per_class'][name]:.1f} -> {ap50:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--images", type=int, nargs=2, default=[None, None], metavar=("TRAIN", "TEST"))
    arguments, overrides = parser.parse_known_args()

    subset = arguments.output_directory / "dataset"
    run_directory = arguments.output_directory / "run"
    for split, image_count in zip(("train", "test"), arguments.images, strict=True):
        copy_split(arguments.dataset, subset, split, image_count)
    command = [
        sys.executable,
        TRAIN_SCRIPT,
        "dataset=custom",
        f"dataset.target={subset}",
        f"weights={WEIGHTS}",
    ]
    command += [f"keep_classes=[{','.join(list_classes(arguments.dataset))}]", f"out={run_directory}"]
    status = subprocess.run([*command, "logger=csv", "report=false", *overrides], check=False).returncode
    if (run_directory / "results.json").exists():
        print_results(json.loads((run_directory / "results.json").read_text()))
    sys.exit(status)


if __name__ == "__main__":
    main()
