"""Detectron2's YAML configs, as flat dictionaries of dotted keys. Nothing in them is evaluated."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lpld.data.text import MAX_YAML_BYTES, create_parse_error, read_bytes, read_yaml
from lpld.models.checkpoint import list_config_paths
from lpld.models.faster_rcnn.convert.fields import nest_fields

FlatConfig = dict[str, Any]

ANCHOR_SIZES = "MODEL.ANCHOR_GENERATOR.SIZES"
ANCHOR_RATIOS = "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS"
RENAMED_KEYS = {
    "MODEL.RPN.ANCHOR_SIZES": ANCHOR_SIZES,
    "MODEL.RPN.ANCHOR_ASPECT_RATIOS": ANCHOR_RATIOS,
    "MODEL.RPN_HEAD.NAME": "MODEL.RPN.HEAD_NAME",
    "MODEL.ROI_HEADS.SCORE_THRESH": "MODEL.ROI_HEADS.SCORE_THRESH_TEST",
    "MODEL.ROI_HEADS.NMS": "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "TEST.DETECTIONS_PER_IMG": "TEST.DETECTIONS_PER_IMAGE",
}
BOOLEANS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
MAX_DEPTH = 3  # of sections, and of lists
CONFIG_SIGNATURE = re.compile(rb"\b(MODEL|_BASE_)\"?:|_target_: \S*detectron2\.")


def _parse_literal(value: Any, depth: int = 0) -> Any:
    """Detectron2 reads a string such as `(128, 256)` as a Python literal."""
    if isinstance(value, str):
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                value = ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return BOOLEANS.get(value.lower(), value)
    if isinstance(value, list | tuple) and depth < MAX_DEPTH:
        return [_parse_literal(item, depth + 1) for item in value]
    return value


def _flatten_section(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = prefix + name.upper()
        if isinstance(value, dict) and key.count(".") < MAX_DEPTH:
            yield from _flatten_section(value, f"{key}.")
        else:
            yield RENAMED_KEYS.get(key, key), _parse_literal(value)


def _read_with_bases(path: Path, visited_paths: tuple[Path, ...] = ()) -> FlatConfig:
    content = read_yaml(path)
    base_name = content.pop("_base_", None)
    config = dict(_flatten_section(content))
    if base_name is None:
        return config
    base_path = (path.parent / Path(str(base_name)).expanduser()).resolve()
    if base_path in visited_paths or not base_path.is_file():
        cause = "is circular" if base_path in visited_paths else "does not exist"
        remedy = "Correct it, or give the config.yaml that training wrote."
        raise create_parse_error(path, None, f"its _BASE_, {base_name}, {cause}", remedy)
    return _read_with_bases(base_path, (*visited_paths, base_path)) | config


def read_config(path: Path) -> FlatConfig:
    """The values that the file and its bases set, under the current key names."""
    config = None if path.suffix == ".py" else _read_with_bases(path)
    if config is None or "MODEL._TARGET_" in config:
        remedy = (
            "Write its model settings as a YAML config with a MODEL section, and give weights_config=FILE."
        )
        raise create_parse_error(
            path, None, "is a lazy config, which cannot be read without running code", remedy
        )
    if not any(key.startswith("MODEL.") for key in config):
        remedy = "Give the YAML config that Detectron2 trained the model with."
        raise create_parse_error(path, None, "has no MODEL section", remedy)
    return config


def find_config(checkpoint_path: Path) -> Path | None:
    """The Detectron2 config beside a checkpoint. Another tool's file of the same name is ignored."""
    for path in list_config_paths(checkpoint_path):
        if path.is_file() and CONFIG_SIGNATURE.search(read_bytes(path, MAX_YAML_BYTES)):
            return path
    return None


def format_config(config: FlatConfig) -> str:
    return yaml.safe_dump(nest_fields(config), default_flow_style=None, allow_unicode=True)
