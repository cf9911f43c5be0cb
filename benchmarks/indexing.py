"""Measures the time and memory to index a large dataset: list it, check every header, read every label.

python benchmarks/indexing.py [--images 100000] [--formats voc yolo coco]
"""

import argparse
import io
import json
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import open_source

FORMATS = ("voc", "yolo", "coco")
WIDTH = 640
HEIGHT = 480
BOX_SIDE = 64
BOX_ORIGINS = [(80 * index + 8, 50 * index + 8) for index in range(7)]  # COCO has about 7 objects per image


def write_copies(directory: Path, count: int, suffix: str, content: bytes) -> None:
    directory.mkdir()
    for index in range(count):
        (directory / f"{index:07}{suffix}").write_bytes(content)


def write_voc_labels(directory: Path, count: int) -> None:
    objects = "".join(
        f"<object><name>car</name><difficult>0</difficult><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{x + BOX_SIDE}</xmax><ymax>{y + BOX_SIDE}</ymax></bndbox></object>\n"
        for x, y in BOX_ORIGINS
    )
    xml = f"<annotation><size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>"
    write_copies(directory, count, ".xml", xml.encode())


def write_yolo_labels(directory: Path, count: int) -> None:
    rows = "".join(
        f"0 {(x + BOX_SIDE / 2) / WIDTH:.6f} {(y + BOX_SIDE / 2) / HEIGHT:.6f} "
        f"{BOX_SIDE / WIDTH:.6f} {BOX_SIDE / HEIGHT:.6f}\n"
        for x, y in BOX_ORIGINS
    )
    write_copies(directory, count, ".txt", rows.encode())
    (directory / "classes.txt").write_text("car\n")


def write_coco_labels(directory: Path, count: int) -> None:
    images = [
        {"id": index, "file_name": f"{index:07}.jpg", "width": WIDTH, "height": HEIGHT}
        for index in range(count)
    ]
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [x + 0.5, y + 0.5, BOX_SIDE, BOX_SIDE], "iscrowd": 0}
        for index in range(count)
        for x, y in BOX_ORIGINS
    ]
    content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "car"}]}
    directory.mkdir()
    (directory / "instances.json").write_text(json.dumps(content))


def write_dataset(root: Path, count: int, formats: list[str]) -> None:
    """Write one directory of images, and one directory of labels for each format."""
    jpeg = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT), "gray").save(jpeg, "JPEG")
    write_copies(root / "images", count, ".jpg", jpeg.getvalue())
    writers = {"voc": write_voc_labels, "yolo": write_yolo_labels, "coco": write_coco_labels}
    for label_format in formats:
        writers[label_format](root / label_format, count)


def measure_indexing(root: Path, label_format: str) -> str:
    start_time = time.perf_counter()
    config = DatasetConfig(name="custom", source=root / "images", source_labels=root / label_format)
    samples = open_source(config, None).train().samples
    seconds = time.perf_counter() - start_time
    box_count = sum(len(sample.labels.boxes) for sample in samples if sample.labels is not None)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux reports kilobytes
    return (
        f"{label_format}: {len(samples):,} images, {box_count:,} boxes, {seconds:.1f} s, {megabytes:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=100_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    arguments = parser.parse_args()
    # Each task gets a new process, so that the peak memory belongs to that task alone.
    with (
        TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_dataset, Path(directory), arguments.images, arguments.formats).result()
        os.sync()  # so that write-back does not overlap the measurement
        for label_format in arguments.formats:
            print(pool.submit(measure_indexing, Path(directory), label_format).result(), flush=True)


if __name__ == "__main__":
    main()
