"""Writes test images, and labels in each format.

An object is (name, x1, y1, x2, y2), 0-based. `scenes` maps an image's file name to its objects.
"""

import json
import zlib
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image, ImageDraw

IMAGE_SIZE = (96, 64)
CITYSCAPES_IDS = {"person": 24, "rider": 25, "car": 26, "truck": 27, "bus": 28, "caravan": 29}
CITYSCAPES_IDS |= {"train": 31, "motorcycle": 32, "bicycle": 33}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def write_list(path, lines):
    return write_file(path, "".join(f"{line}\n" for line in lines))


def write_image(path, objects=(), size=IMAGE_SIZE, **options):
    """Write noise that depends on the path, with a rectangle in the class's color for each object."""
    rng = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    image = Image.fromarray(rng.integers(100, 140, (size[1], size[0], 3), np.uint8))
    for name, x1, y1, x2, y2 in objects:
        color = tuple(zlib.crc32(name.lower().encode()).to_bytes(4, "big")[:3])
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), color)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def format_voc_xml(objects, size=IMAGE_SIZE):
    lines = ["<annotation>", f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"]
    for name, x1, y1, x2, y2 in objects:
        corners = f"<xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        lines.append(f"<object><name>{escape(name)}</name><bndbox>{corners}</bndbox></object>")
    return "\n".join([*lines, "</annotation>\n"])


def format_yolo(objects, classes, size=IMAGE_SIZE):
    width, height = size
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
        f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
        for name, x1, y1, x2, y2 in objects
    )


def format_kitti(objects):
    return "".join(
        f"{name} 0.00 0 -1.50 {x1:.2f} {y1:.2f} {x2:.2f} {y2:.2f} 1.50 1.60 3.90 1.00 1.70 20.00 -1.50\n"
        for name, x1, y1, x2, y2 in objects
    )


def build_coco(scenes, classes):
    """Category ids have gaps, as in COCO."""
    images = [
        {"id": index, "file_name": name, "width": IMAGE_SIZE[0], "height": IMAGE_SIZE[1]}
        for index, name in enumerate(scenes, 100)
    ]
    annotations = [
        {"image_id": index, "category_id": 1 + 2 * classes.index(name), "bbox": [x1, y1, x2 - x1, y2 - y1]}
        for index, objects in enumerate(scenes.values(), 100)
        for name, x1, y1, x2, y2 in objects
    ]
    categories = [{"id": 1 + 2 * index, "name": name} for index, name in enumerate(classes)]
    return {"images": images, "annotations": annotations, "categories": categories}


def build_bdd_frame(file_name, objects, time_of_day="daytime"):
    labels = [
        {"category": name, "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}
        for name, x1, y1, x2, y2 in objects
    ]
    return {"name": file_name, "attributes": {"timeofday": time_of_day}, "labels": labels or None}


def write_json(path, content):
    return write_file(path, json.dumps(content, indent=1, ensure_ascii=False))


def write_mask(path, objects):
    """An object whose name ends in `group` is written as a group region."""
    mask = np.full(IMAGE_SIZE[::-1], 7, np.uint16)
    for index, (name, x1, y1, x2, y2) in enumerate(objects):
        class_id = CITYSCAPES_IDS[name.removesuffix("group")]
        mask[y1:y2, x1:x2] = class_id if name.endswith("group") else class_id * 1000 + index
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(mask).save(path)
    return path


def write_voc(directory, splits):
    """`splits` maps a list's name to {id: objects}."""
    for split, scenes in splits.items():
        write_list(directory / "ImageSets" / "Main" / f"{split}.txt", scenes)
        for name, objects in scenes.items():
            write_image(directory / "JPEGImages" / f"{name}.jpg", objects)
            write_file(directory / "Annotations" / f"{name}.xml", format_voc_xml(objects))
    return directory


def write_dataset(layout, directory, splits, classes):
    """Write a dataset in one of LAYOUTS. `splits` maps `train` and `val` to {file name: objects}."""
    if layout == "voc":
        by_id = {
            split: {Path(name).stem: scenes[name] for name in scenes} for split, scenes in splits.items()
        }
        return write_voc(directory, by_id)
    for split, scenes in splits.items():
        images = directory / LAYOUTS[layout].format(split)
        for name, objects in scenes.items():
            image = write_image(images / name, objects)
            if layout == "ultralytics":
                write_file(directory / "labels" / split / f"{image.stem}.txt", format_yolo(objects, classes))
            elif layout == "darknet":
                write_file(image.with_suffix(".txt"), format_yolo(objects, classes))
            elif layout == "labelimg":
                write_file(image.with_suffix(".xml"), format_voc_xml(objects))
            elif layout == "kitti":
                write_file(directory / split / "label_2" / f"{image.stem}.txt", format_kitti(objects))
        if layout == "coco":
            write_json(directory / "annotations" / f"instances_{split}2017.json", build_coco(scenes, classes))
        elif layout == "bdd":
            write_json(
                directory / "labels" / f"det_{split}.json",
                [build_bdd_frame(*item) for item in scenes.items()],
            )
        elif layout == "darknet":
            write_list(directory / f"{split}.txt", [f"data/obj_{split}_data/{name}" for name in scenes])
    if layout == "ultralytics":
        names = "".join(f"  {index}: {name}\n" for index, name in enumerate(classes))
        write_file(directory / "data.yaml", f"train: images/train\nval: images/val\nnames:\n{names}")
    elif layout == "darknet":
        write_list(directory / "obj.names", classes)
    return directory


LAYOUTS = {
    "voc": "JPEGImages",
    "labelimg": "{}",
    "ultralytics": "images/{}",
    "darknet": "obj_{}_data",
    "coco": "{}2017",
    "kitti": "{}/image_2",
    "bdd": "images/100k/{}",
}


def create_exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags
