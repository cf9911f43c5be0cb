"""lpld's model file: safetensors, with a JSON header from which the detector is rebuilt."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import NonNegativeInt, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lpld.config.base import BaseConfig
from lpld.config.model import AdaptationRecipe
from lpld.models.base import Detector
from lpld.models.norm_statistics import Moments
from lpld.models.registry import get_family
from lpld.utils.errors import LpldError
from lpld.utils.files import check_format_version, write_atomically

IntensityRange = tuple[float, float]

FORMAT_VERSION = 2
HEADER_KEY = "lpld"
MOMENTS_PREFIX = "moments/"


@dataclass(frozen=True)
class Model:
    """A trained detector, with its adaptation defaults and its provenance."""

    detector: Detector
    adaptation: AdaptationRecipe = field(default_factory=AdaptationRecipe)
    history: tuple[dict[str, Any], ...] = ()  # one JSON object per import, training or adaptation
    moments: Moments = field(default_factory=dict)  # on the training images, where known

    @property
    def classes(self) -> tuple[str, ...]:
        return self.detector.classes


class ModelHeader(BaseConfig):
    format_version: int
    classes: tuple[str, ...]
    family: str  # a key of the registry, never a module name
    config: dict[str, Any]
    kept_classes: tuple[NonNegativeInt, ...] | None
    intensity_range: IntensityRange | None
    adaptation: AdaptationRecipe
    history: tuple[dict[str, Any], ...]

    @model_validator(mode="after")
    def _check_kept_classes(self) -> Self:
        if any(index >= len(self.classes) for index in self.kept_classes or ()):
            raise ValueError(f"kept_classes={self.kept_classes} exceeds the {len(self.classes)} classes")
        return self


def load_tensors(detector: Detector, tensors: Mapping[str, Tensor], origin: object) -> None:
    """`load_state_dict`, with an error that names `origin` and the first mismatching tensor."""
    expected = detector.state_dict()
    for name in (*expected, *tensors):
        if name not in tensors:
            cause = "is missing"
        elif name not in expected:
            cause = f"is unexpected in {detector.name}"
        elif tensors[name].shape != expected[name].shape:
            cause = f"has the shape {tuple(tensors[name].shape)}, not {tuple(expected[name].shape)}"
        else:
            continue
        raise LpldError(f"{origin}: the tensor {name} {cause}. Use the file as it was saved after training.")
    detector.load_state_dict(tensors)


def have_equal_weights(first: Detector, second: Detector) -> bool:
    first_state = first.state_dict()
    second_state = second.state_dict()
    return first_state.keys() == second_state.keys() and all(
        tensor.cpu().equal(second_state[name].cpu()) for name, tensor in first_state.items()
    )


def save_model(model: Model, path: Path) -> None:
    detector = model.detector
    header = {
        "format_version": FORMAT_VERSION,
        "classes": detector.classes,
        "family": detector.family,
        "config": detector.get_config(),
        "kept_classes": detector.kept_classes,
        "intensity_range": detector.intensity_range,
        "adaptation": model.adaptation.model_dump(mode="json"),
        "history": model.history,
    }
    moments = {MOMENTS_PREFIX + name: tensor for name, tensor in model.moments.items()}
    # safetensors refuses tensors that share memory, so a tied tensor is copied under each of its names.
    tensors = {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in (detector.state_dict() | moments).items()
    }
    with write_atomically(path) as temporary_path:  # `save_file` would ignore the umask
        temporary_path.write_bytes(save(tensors, {HEADER_KEY: json.dumps(header)}))


def is_model_file(path: Path) -> bool:
    """False for a damaged file too."""
    try:
        with safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def _migrate_from_version_1(
    header: dict[str, Any], tensors: dict[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Version 1 held only Faster R-CNN, and called its backbone `trunk`."""
    config = header.pop("architecture")
    config["backbone"] = config.pop("trunk")
    header |= {"family": "faster_rcnn", "config": config, "kept_classes": None, "intensity_range": None}
    return header, {re.sub(r"\btrunk\.", "backbone.", name): tensor for name, tensor in tensors.items()}


def read_model(path: Path) -> Model:
    """Read a model file of any format version. The detector is on the CPU, in eval mode."""
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[HEADER_KEY])
            check_format_version(path, fields["format_version"], FORMAT_VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if fields["format_version"] == 1:
            fields, tensors = _migrate_from_version_1(fields, tensors)
        header = ModelHeader.model_validate(fields)
        detector = get_family(header.family).DETECTOR.from_config(header.config, header.classes)
    except (SafetensorError, OSError, KeyError, TypeError, ValueError) as error:
        raise LpldError(
            f"{path}: is not a complete lpld model file ({error}). "
            "It may be truncated: copy or download it again."
        ) from error
    moment_keys = [key for key in tensors if key.startswith(MOMENTS_PREFIX)]
    moments = {key.removeprefix(MOMENTS_PREFIX): tensors.pop(key) for key in moment_keys}
    load_tensors(detector, tensors, path)
    detector.kept_classes = header.kept_classes
    detector.intensity_range = header.intensity_range
    return Model(detector.eval(), header.adaptation, header.history, moments)
