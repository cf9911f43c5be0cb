"""Helpers that open a dataset and return its content in a form that is easy to compare."""

from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import open_target
from tests.data.writers import write_file, write_image, write_json, write_list

CLASSES = ["car", "vélo"]
CAR = [("car", 24, 16, 72, 48)]
BICYCLE = [("vélo", 24, 16, 72, 48)]
SPLITS = {
    "train": {"a.jpg": [("car", 4, 6, 40, 30)], "été 1.jpg": [("vélo", 0, 0, 96, 64)], "none.jpg": []},
    "val": {"c.jpg": [("vélo", 10, 12, 20, 50), ("car", 30, 2, 90, 60)]},
}


def open_custom(path, **options):
    return open_target(DatasetConfig(name="custom", target=path, **options), None)


def write_tree(root, files):
    """`files` maps a relative path to text, bytes, JSON content, or None for an image."""
    for name, content in files.items():
        if content is None:
            write_image(root / name)
        elif isinstance(content, str | bytes):
            write_file(root / name, content)
        else:
            write_json(root / name, content)
    return root


def read_label_file(directory, label_name, content, **options):
    """Return the split that consists of a.jpg and one label file."""
    write_list(directory / "classes.txt", CLASSES)
    write_tree(directory, {"a.jpg": None, label_name: content})
    return open_custom(directory, **options).test()


def get_objects(split):
    """Return {sample name: [(class, x1, y1, x2, y2)]}, rounded to 0.01 pixels."""
    objects = {}
    for sample in split.samples:
        rows = zip(sample.labels.classes, sample.labels.boxes.tolist(), strict=True)
        objects[sample.name] = [
            (split.classes[index], *(round(value, 2) for value in box)) for index, box in rows
        ]
    return objects


def read_both_splits(domain):
    return {"train": get_objects(domain.train()), "val": get_objects(domain.test())}


def get_names(paths):
    return [path.name for path in paths]
