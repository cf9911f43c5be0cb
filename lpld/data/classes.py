"""Class names: the standard lists, class files, and matching a dataset's names to a model's."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from lpld.data.paths import normalize_name
from lpld.data.text import MAX_YAML_BYTES, create_parse_error, read_lines, read_yaml
from lpld.utils.errors import LpldError


def _split_names(names: str) -> tuple[str, ...]:
    return tuple(names.split(", "))


VOC_CLASSES = _split_names(
    "aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike, "
    "person, pottedplant, sheep, sofa, train, tvmonitor"
)
CITYSCAPES_CLASSES = _split_names("person, rider, car, truck, bus, train, motorcycle, bicycle")
COCO_CLASSES = _split_names(
    "person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, "
    "stop sign, parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, "
    "backpack, umbrella, handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, "
    "baseball glove, skateboard, surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, "
    "bowl, banana, apple, sandwich, orange, broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, "
    "potted plant, bed, dining table, toilet, tv, laptop, mouse, remote, keyboard, cell phone, microwave, "
    "oven, toaster, sink, refrigerator, book, clock, vase, scissors, teddy bear, hair drier, toothbrush"
)
CLASS_PRESETS = {"voc": VOC_CLASSES, "coco": COCO_CLASSES, "cityscapes": CITYSCAPES_CLASSES}
VOC_TO_COCO_NAMES = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
PLACEHOLDER_NAME = re.compile(r"n/a|unused \d+|__ignore__|__?background__?", re.IGNORECASE)
YAML_SUFFIXES = (".yaml", ".yml")
COMMENT_LINE = re.compile(r"#\D")  # "#" and "#1" are class names


def is_placeholder(name: str) -> bool:
    """Whether `name` only fills an index, like `N/A` in torchvision's COCO list."""
    return bool(PLACEHOLDER_NAME.fullmatch(name))


def canonicalize_class_name(name: str) -> str:
    """Map `Dining_Table` and `diningtable`, or VOC's and COCO's names of a class, to the same string."""
    joined = "".join(normalize_name(name).replace("_", " ").split())
    return VOC_TO_COCO_NAMES.get(joined, joined)


def match_classes(dataset_classes: Sequence[str], model_classes: Sequence[str]) -> list[int | None]:
    """Return, for each dataset class, the index of the model class with that name, or None.

    The closest spelling wins, and of repeated model names the first. Placeholders never match.
    """
    matches: list[int | None] = [None] * len(dataset_classes)
    normalizers: tuple[Callable[[str], str], ...] = (str, normalize_name, canonicalize_class_name)
    for normalize in normalizers:
        matched_indices = set(matches)
        unmatched: dict[str, int] = {}
        for model_index, name in enumerate(model_classes):
            if model_index not in matched_indices and not is_placeholder(name):
                unmatched.setdefault(normalize(name), model_index)
        for dataset_index, name in enumerate(dataset_classes):
            if matches[dataset_index] is None:
                matches[dataset_index] = unmatched.pop(normalize(name), None)
    if all(match is None for match in matches):
        model_names = [name for name in model_classes if not is_placeholder(name)]
        raise LpldError(
            "No class of the dataset is one of the model's.\n"
            f"  dataset: {', '.join(dataset_classes)}\n  model: {', '.join(model_names)}\n"
            "If they are synonyms, map them: 'dataset.class_map={name in the dataset:name in the model}'."
        )
    return matches


def resolve_class_names(spec: str | Sequence[str]) -> tuple[str, ...]:
    """Return the names for `classes=`: a list, `coco`, `voc`, `cityscapes` or a file.

    An `N/A` entry becomes `unused INDEX`, so that all names are unique.
    """
    if not isinstance(spec, str):
        return _validate_names(spec, "classes")
    if spec.lower() in CLASS_PRESETS:
        return CLASS_PRESETS[spec.lower()]
    path = Path(spec).expanduser()
    if not path.is_file():
        raise LpldError(
            f"classes={spec}: there is no such file. Give a list such as [{spec}], "
            f"a file of names, or one of {', '.join(CLASS_PRESETS)}."
        )
    return read_class_names(path)


def read_class_names(path: Path) -> tuple[str, ...]:
    """Read the names in an Ultralytics YAML file, or in a text file with one name per line."""
    if path.suffix.lower() not in YAML_SUFFIXES:
        lines = [text for _, text in read_lines(path, MAX_YAML_BYTES)]
        return _validate_names([text for text in lines if not COMMENT_LINE.match(text)], path)
    content = read_yaml(path)
    names = content.get("names")
    if isinstance(names, dict):
        names = [names.get(str(index)) for index in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        remedy = "Write `names: [car, person]`, or number the names from 0 without gaps."
        raise create_parse_error(path, None, "has no list of class names", remedy)
    if content.get("nc", str(len(names))) != str(len(names)):
        raise create_parse_error(path, None, f"`nc` disagrees with its {len(names)} names")
    return _validate_names(names, path)


def _validate_names(raw_names: Sequence[str], origin: Path | str) -> tuple[str, ...]:
    stripped = map(str.strip, raw_names)
    names = tuple(f"unused {index}" if name.lower() == "n/a" else name for index, name in enumerate(stripped))
    if not names or not all(names):
        raise LpldError(f"{origin}: a class name is missing. Give one name for each class, in order.")
    counts = Counter(map(normalize_name, names))
    if duplicates := [name for name in names if counts[normalize_name(name)] > 1]:
        raise LpldError(f"{origin}: the class {duplicates[0]!r} occurs twice. Give each class a unique name.")
    return names
