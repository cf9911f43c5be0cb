"""An architecture as flat fields, such as `rpn.nms_iou`, for translation to and from other frameworks."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from lpld.config.architecture import FasterRcnnConfig
from lpld.utils.errors import LpldError

DESCRIPTIVE_FIELDS = ("name", "backbone.imagenet")  # no output depends on them


def flatten_architecture(architecture: FasterRcnnConfig) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for section, content in architecture.model_dump(mode="json").items():
        if isinstance(content, dict):
            fields |= {f"{section}.{name}": value for name, value in content.items()}
        else:
            fields[section] = content
    return fields


def nest_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a.b": 1}` gives `{"a": {"b": 1}}`."""
    nested: dict[str, Any] = {}
    for key, value in fields.items():
        *section_names, name = key.split(".")
        section = nested
        for section_name in section_names:
            section = section.setdefault(section_name, {})
        section[name] = value
    return nested


def build_architecture(
    fields: Mapping[str, Any], origin: object, config_keys: Mapping[str, str] | None = None
) -> FasterRcnnConfig:
    """Validate `fields`. An error names a field by its entry in `config_keys`, as the user wrote it."""
    try:
        return FasterRcnnConfig.model_validate(nest_fields(fields))
    except ValidationError as error:
        details = error.errors()[0]
        field = ".".join(map(str, details["loc"][:2]))
        cause = details["msg"].removeprefix("Value error, ")
        if field in fields:
            cause = f"{(config_keys or {}).get(field, field)} is {reprlib.repr(fields[field])}: {cause}"
        raise LpldError(f"{origin}: {cause}. Give the config that the model was trained with.") from None


def describe_settings(architecture: FasterRcnnConfig) -> list[str]:
    """The settings that a state dict lacks and that affect the detections most."""
    pixels = architecture.pixels
    rpn = architecture.rpn
    sizes = [size for level in rpn.anchor_sizes for size in level]
    strided_kernel = "1 × 1" if architecture.backbone.stride_in_1x1 else "3 × 3"
    return [
        f"anchor sizes {_format_numbers(sizes)}; ratios {_format_numbers(rpn.anchor_ratios)}",
        f"short side {pixels.short_side}, long side at most {pixels.max_side}; {rpn.test_post_nms} proposals",
        f"{'BGR' if pixels.bgr else 'RGB'}, mean {_format_numbers(pixels.mean)}; "
        f"std {_format_numbers(pixels.std)}",
        f"BatchNorm eps {architecture.backbone.norm_eps:g}; strides in the {strided_kernel} convolutions; "
        f"{'aligned' if architecture.head.aligned else 'unaligned'} RoIAlign",
    ]


def _format_numbers(numbers: Iterable[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers)


def create_export_error(architecture: FasterRcnnConfig, framework: str, cause: str) -> LpldError:
    return LpldError(
        f"{framework} has no model that is equivalent to {architecture.name}: {cause}. "
        "Use format=onnx, which supports every Faster R-CNN."
    )


def check_equivalent(
    architecture: FasterRcnnConfig, exported: FasterRcnnConfig, framework: str, ignored_fields: Iterable[str]
) -> None:
    """Raise unless `exported`, the model that `framework` would build, is equivalent to `architecture`."""
    exported_fields = flatten_architecture(exported)
    compared_fields = exported_fields.keys() - {*DESCRIPTIVE_FIELDS, *ignored_fields}
    differences = [
        f"{field} is {value}, not {exported_fields[field]}"
        for field, value in flatten_architecture(architecture).items()
        if field in compared_fields and value != exported_fields[field]
    ]
    if differences:
        raise create_export_error(architecture, framework, "; ".join(differences))
