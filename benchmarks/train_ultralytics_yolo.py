"""Train a YOLO from scratch with Ultralytics' trainer, as a source model to adapt.

    python benchmarks/train_ultralytics_yolo.py SOURCE yolov8n.pt --model yolov8n.yaml --imgsz 256 --epochs 24

SOURCE is a labelled directory in any layout that lpld reads.
"""

import argparse
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml

import lpld.models.adapters.ultralytics  # noqa: F401 (imports Ultralytics in offline mode)
from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import open_source
from lpld.data.sample import Split

TRAIN_ARGUMENTS = {
    "batch": 8,
    "nbs": 8,  # no gradient accumulation
    "optimizer": "AdamW",
    "lr0": 0.002,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0.0,
    "rect": True,
    "mosaic": 0.0,
    "scale": 0.2,
    "pretrained": False,
    "amp": False,  # its check downloads a model
    "plots": False,
    "val": False,
    "cache": "ram",
    "workers": 0,
    "device": "cpu",
}


def write_split(split: Split, directory: Path) -> None:
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for sample in split.samples:
        assert sample.labels is not None
        corners = sample.labels.boxes / np.tile(sample.size, 2)
        centers = (corners[:, :2] + corners[:, 2:]) / 2
        rows = np.column_stack([sample.labels.classes, centers, corners[:, 2:] - corners[:, :2]])
        np.savetxt(directory / "labels" / f"{sample.path.stem}.txt", rows, fmt="%g")
        shutil.copy(sample.path, directory / "images")


def main() -> None:
    from ultralytics import YOLO

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="yolov8n.yaml")
    parser.add_argument("--imgsz", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=24)
    options = parser.parse_args()

    domain = open_source(DatasetConfig(name="custom", source=options.source), None)
    train_split = domain.train()
    with TemporaryDirectory() as directory:
        write_split(train_split, Path(directory, "train"))
        write_split(domain.test(), Path(directory, "val"))
        data = Path(directory, "data.yaml")
        data.write_text(yaml.safe_dump({"train": "train", "val": "val", "names": list(train_split.classes)}))
        model = YOLO(options.model)
        model.train(
            data=data, imgsz=options.imgsz, epochs=options.epochs, project=directory, **TRAIN_ARGUMENTS
        )
        shutil.copy(model.trainer.last, options.output)


if __name__ == "__main__":
    main()
