"""Datasets for timing, made from a few images."""

import shutil
from pathlib import Path

import numpy as np
from PIL import Image

VOC_OBJECT = (
    "<object><name>{}</name><pose>-</pose><truncated>0</truncated><difficult>0</difficult>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
)


def write_voc_dataset(
    directory: Path, images: list[Path], classes: tuple[str, ...], boxes_per_image: int, split: str = "test"
) -> list[np.ndarray]:
    """Copy `images` and give them random boxes. Returns per image the rows of x, y, width, height, class."""
    rng = np.random.default_rng(0)
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / name).mkdir(parents=True)
    labels = []
    for index, path in enumerate(images):
        shutil.copy(path, directory / f"JPEGImages/{index}{path.suffix}")
        with Image.open(path) as image:
            width, height = image.size
        low = (1, 1, width // 16, height // 16, 0)
        high = (width // 2, height // 2, width // 2, height // 2, len(classes))
        rows = rng.integers(low, high, (boxes_per_image, 5))
        objects = "".join(VOC_OBJECT.format(classes[label], x, y, x + w, y + h) for x, y, w, h, label in rows)
        (directory / f"Annotations/{index}.xml").write_text(f"<annotation>{objects}</annotation>")
        labels.append(rows)
    (directory / "ImageSets/Main/test.txt").write_text("0")  # a training run scores its test split
    (directory / f"ImageSets/Main/{split}.txt").write_text("\n".join(map(str, range(len(images)))))
    return labels


def repeat_images(images: list[Path], count: int) -> list[Path]:
    return [images[index % len(images)] for index in range(count)]


def link_images(directory: Path, images: list[Path]) -> Path:
    directory.mkdir()
    for index, path in enumerate(images):
        (directory / f"{index:05d}{path.suffix}").symlink_to(path.resolve())
    return directory


def write_large_pngs(directory: Path, images: list[Path]) -> list[Path]:
    """Cityscapes' size and format. Noise makes the upscaled images as slow to decode as photographs."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for source, target in zip(images, paths, strict=True):
        with Image.open(source) as image:
            pixels = np.asarray(image.convert("RGB").resize((2048, 1024))) + rng.normal(0, 1, (1024, 2048, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(target)
    return paths


def generate_predictions(labels: list[np.ndarray], classes: tuple[str, ...], per_image: int) -> list[dict]:
    """Rows of a predictions file: noisy copies of `labels`, of which about a fifth have the right class."""
    rng = np.random.default_rng(1)
    rows = []
    for index, image_labels in enumerate(labels):
        sources = image_labels[rng.integers(len(image_labels), size=per_image)]
        boxes = np.abs(sources[:, :4] + rng.normal(0, 25, (per_image, 4))).round(1) + 1
        is_correct = rng.random(per_image) < 0.2
        class_ids = np.where(is_correct, sources[:, 4], rng.integers(len(classes), size=per_image))
        scores = rng.random(per_image).round(3)
        for box, class_id, score in zip(boxes.tolist(), class_ids.tolist(), scores.tolist(), strict=True):
            category = {"category_id": class_id, "category": classes[class_id]}
            rows.append({"file_name": f"{index}.jpg", **category, "bbox": box, "score": score})
    return rows
