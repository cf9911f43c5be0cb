"""Export of a model to another framework. A model without an exact equivalent there is refused."""

import json
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from lpld.config.commands import ExportFormat
from lpld.models.model_file import IntensityRange, Model
from lpld.models.registry import get_family
from lpld.utils.errors import LpldError
from lpld.utils.files import check_no_overwrite, create_output_directory, write_atomically

CLASSES_FILE = "classes.txt"
INTENSITY_RANGE_FILE = "intensity_range.json"


def export_model(model: Model, format: ExportFormat, directory: Path) -> list[Path]:
    """Return the files of the export, weights first. A refusal leaves `directory` unchanged."""
    if format not in get_args(ExportFormat):
        raise LpldError(f"format={format} is unknown. Choose from {', '.join(get_args(ExportFormat))}.")
    directory = Path(directory).expanduser()
    detector = model.detector.clone()
    detector.kept_classes = None  # an export keeps the model's label space
    files = get_family(detector.family).export_files(detector, format, directory)

    metadata_files = {CLASSES_FILE: "".join(f"{name}\n" for name in model.classes).encode()}
    if detector.intensity_range is not None:
        metadata_files[INTENSITY_RANGE_FILE] = json.dumps(
            {"intensity_range": detector.intensity_range}
        ).encode()
    else:  # another model's range would be applied when this export is loaded
        check_no_overwrite(directory, [INTENSITY_RANGE_FILE])
    new_files = dict(files)
    for name, content in metadata_files.items():
        # Several formats of one model may share a directory.
        if not (directory / name).is_file() or (directory / name).read_bytes() != content:
            new_files[name] = content

    create_output_directory(directory, new_files)
    for name, content in new_files.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    return [directory / name for name in files | metadata_files]


def read_intensity_range(weights: Path) -> IntensityRange | None:
    """The range that `export_model` recorded beside the file `weights`, or in the directory `weights`."""
    path = (weights if weights.is_dir() else weights.parent) / INTENSITY_RANGE_FILE
    if not path.is_file():
        return None
    try:
        return TypeAdapter(dict[str, IntensityRange]).validate_json(path.read_bytes())["intensity_range"]
    except (OSError, KeyError, ValidationError) as error:
        raise LpldError(
            f'{path}: is not of the form {{"intensity_range": [LOW, HIGH]}}. Correct it.'
        ) from error
