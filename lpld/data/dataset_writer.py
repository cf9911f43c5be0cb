"""Writes detections as a COCO, YOLO or VOC dataset, one image at a time."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import yaml
from numpy.typing import NDArray

from lpld.config.dataset import DatasetFormat
from lpld.data.annotation import MODEL_LABELLED_FILE, Box
from lpld.data.classes import is_placeholder
from lpld.data.formats.voc import format_voc
from lpld.data.images import IntensityRange, load_image, open_image, read_header
from lpld.data.paths import normalize_name
from lpld.data.sample import Sample
from lpld.utils.errors import LpldError

DATASET_DIRECTORY = "dataset"
IMAGE_DIRECTORIES = {"coco": "images", "yolo": "images/train", "voc": "JPEGImages"}
PORTABLE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")
MIN_BOX_SIDE = 1  # pixels; VOC has integer corners


class Detections(Protocol):
    """An image's N detections: (N, 4) corners in the upright image's pixels, and (N,) scores and classes."""

    @property
    def boxes(self) -> NDArray[np.float32]: ...
    @property
    def scores(self) -> NDArray[np.float32]: ...
    @property
    def classes(self) -> NDArray[np.int64]: ...


DetectionsT = TypeVar("DetectionsT", bound=Detections)


class _Record(NamedTuple):
    name: PurePosixPath  # below the image directory
    size: tuple[int, int]
    objects: list[tuple[list[float], int, float]]  # corners, class index, score


def write_dataset(
    directory: Path,
    dataset_format: DatasetFormat,
    items: Iterable[tuple[Sample, DetectionsT]],
    classes: Sequence[str],
    min_score: float,
    intensity_range: IntensityRange | None = None,
) -> Iterator[tuple[Sample, DetectionsT]]:
    """Write each of `items` and yield it unchanged. `directory` appears once all of them are consumed."""
    description = f"Model-labelled by lpld: detections with a score of at least {min_score}, not reviewed."
    with TemporaryDirectory(prefix=f".{directory.name}.", dir=directory.parent) as temporary_directory:
        root = Path(temporary_directory, directory.name)
        writer = WRITERS[dataset_format](root, classes, description)
        used_stems: set[str] = set()
        for sample, detections in items:
            try:
                name = _export_image(
                    sample, root / IMAGE_DIRECTORIES[dataset_format], used_stems, intensity_range
                )
                writer.add_image(_Record(name, sample.size, _select_objects(detections, classes, min_score)))
            except OSError as error:
                raise LpldError(
                    f"{directory}: {sample.name} cannot be written ({error.strerror}). "
                    "Free some disk space or choose another out=DIR."
                ) from error
            yield sample, detections
        writer.finish()
        root.rename(directory)


def _select_objects(
    detections: Detections, classes: Sequence[str], min_score: float
) -> list[tuple[list[float], int, float]]:
    sides = detections.boxes[:, 2:] - detections.boxes[:, :2]
    keep = (detections.scores >= min_score) & (sides > MIN_BOX_SIDE).all(axis=1)
    rows = zip(
        detections.boxes[keep].tolist(),
        detections.classes[keep].tolist(),
        detections.scores[keep].tolist(),
        strict=True,
    )
    return [(corners, index, score) for corners, index, score in rows if not is_placeholder(classes[index])]


def _export_image(
    sample: Sample, directory: Path, used_stems: set[str], intensity_range: IntensityRange | None
) -> PurePosixPath:
    """Copy the image, or convert it to an upright 8-bit PNG if other tools could read it differently."""
    with open_image(sample.path) as image:
        is_portable = image.mode in ("RGB", "L") and sample.path.suffix.lower() in PORTABLE_SUFFIXES
    is_portable = is_portable and read_header(sample.path).orientation == 1

    original = PurePosixPath(sample.name.encode(errors="replace").decode().replace("?", "_"))
    stem = str(original.with_suffix(""))
    while normalize_name(stem) in used_stems:  # a.jpg and a.png would share one label file
        stem += f"_{original.suffix[1:]}"
    used_stems.add(normalize_name(stem))
    name = PurePosixPath(stem + (original.suffix if is_portable else ".png"))

    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    if is_portable:
        shutil.copyfile(sample.path, directory / name)
    else:
        load_image(sample.path, intensity_range=intensity_range).save(directory / name)
    return name


def _append_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(text)


@dataclass
class _Writer(ABC):
    root: Path
    classes: Sequence[str]
    description: str

    @abstractmethod
    def add_image(self, record: _Record) -> None:
        """Write the labels of one image."""

    def finish(self) -> None:
        """Write the files that describe the whole dataset."""
        text = f"{self.description}\nDelete this file once the labels are reviewed.\n"
        _append_text(self.root / MODEL_LABELLED_FILE, text)


class _CocoWriter(_Writer):
    """Appends the two JSON arrays to separate files, and joins them at the end."""

    def __init__(self, root: Path, classes: Sequence[str], description: str) -> None:
        super().__init__(root, classes, description)
        self._counts = {"images": 0, "annotations": 0}

    def add_image(self, record: _Record) -> None:
        width, height = record.size
        self._append_items("images", [{"file_name": str(record.name), "width": width, "height": height}])
        annotations = [
            {
                "image_id": self._counts["images"],
                "category_id": class_index + 1,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "area": round((x2 - x1) * (y2 - y1), 2),
                "segmentation": [],
                "iscrowd": 0,
                "score": round(score, 4),
            }
            for (x1, y1, x2, y2), class_index, score in record.objects
        ]
        self._append_items("annotations", annotations)

    def finish(self) -> None:
        super().finish()
        categories = [
            {"id": index, "name": name}
            for index, name in enumerate(self.classes, 1)
            if not is_placeholder(name)
        ]
        header = {"info": {"description": self.description}, "licenses": [], "categories": categories}
        path = self.root / "annotations/instances_default.json"
        _append_text(path, json.dumps(header).removesuffix("}"))
        with path.open("ab") as file:
            for key, count in self._counts.items():
                file.write(f',\n"{key}": ['.encode())
                if count:
                    with (self.root.parent / f"{key}.part").open("rb") as part:
                        shutil.copyfileobj(part, file)
                file.write(b"]")
            file.write(b"}\n")

    def _append_items(self, key: str, items: Sequence[Mapping[str, object]]) -> None:
        text = ""
        for item in items:
            separator = ",\n" if self._counts[key] else "\n"
            self._counts[key] += 1
            text += separator + json.dumps({"id": self._counts[key], **item})
        _append_text(self.root.parent / f"{key}.part", text)


class _YoloWriter(_Writer):
    def add_image(self, record: _Record) -> None:
        width, height = record.size
        rows = (
            f"{class_index} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
            f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
            for (x1, y1, x2, y2), class_index, _ in record.objects
        )
        _append_text(self.root / "labels/train" / record.name.with_suffix(".txt"), "".join(rows))

    def finish(self) -> None:
        super().finish()
        # Ultralytics requires `val`.
        content = {"train": "images/train", "val": "images/train", "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(content, allow_unicode=True, sort_keys=False)
        _append_text(self.root / "data.yaml", f"# {self.description}\n{text}")


class _VocWriter(_Writer):
    def add_image(self, record: _Record) -> None:
        boxes = [Box(self.classes[index], x1, y1, x2, y2) for (x1, y1, x2, y2), index, _ in record.objects]
        xml = format_voc(str(record.name), record.size, boxes, self.description)
        _append_text(self.root / "Annotations" / record.name.with_suffix(".xml"), xml.decode())
        _append_text(self.root / "ImageSets/Main/train.txt", f"{record.name.with_suffix('')}\n")


WRITERS: dict[str, type[_Writer]] = {"coco": _CocoWriter, "yolo": _YoloWriter, "voc": _VocWriter}
