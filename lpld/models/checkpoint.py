"""Selection of one detector, and its class names, from a Detectron2 or torchvision checkpoint."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lpld.models.class_names import (
    CLASS_NAMES_KEY,
    fit_class_names,
    parse_stored_names,
    remove_background_name,
)
from lpld.models.recognition import DETECTOR_KEY, create_unsupported_model_error
from lpld.models.serialization import PickledObject, load_weights_file
from lpld.utils.errors import LpldError

AnyPath = TypeVar("AnyPath", bound=PurePath)

MAX_DEPTH = 12  # a pickled module nests once per submodule
MAX_ENTRY_COUNT = 2_000_000  # a pickle may contain cycles
TEACHER_WORDS = {"teacher", "ema", "swa", "averaged", "shadow"}
# ema-pytorch stores the student as online_model, and Lightning's WeightAveraging as current_model_state.
STUDENT_WORDS = {"student", "online", "current"}

# A key of torchvision's `weights_config=`, and the attribute that holds it after `torch.save(model)`.
SETTING_ATTRIBUTES = {
    **{name: f"transform.{name}" for name in ("min_size", "max_size", "image_mean", "image_std")},
    **{name: name for name in ("score_thresh", "nms_thresh", "detections_per_img", "topk_candidates")},
    **{f"box_{name}": f"roi_heads.{name}" for name in ("score_thresh", "nms_thresh", "detections_per_img")},
    "rpn_pre_nms_top_n_test": "rpn._pre_nms_top_n.testing",
    "rpn_post_nms_top_n_test": "rpn._post_nms_top_n.testing",
    "rpn_nms_thresh": "rpn.nms_thresh",
    "norm_eps": "backbone.body.bn1.eps",
}


@dataclass
class Checkpoint:
    """One detector's tensors, under its framework's names."""

    path: Path
    tensors: dict[str, Tensor]
    stored_classes: list[tuple[str, ...]] = field(default_factory=list)  # every list of names in the file
    other_keys: list[str] = field(default_factory=list)  # `weights_key=` of the detectors not selected
    stored_settings: dict[str, Any] = field(default_factory=dict)  # see SETTING_ATTRIBUTES
    assumptions: list[str] = field(default_factory=list)  # printed, and stored in the model's history

    @property
    def is_detectron2(self) -> bool:
        return self.has_tensor(r"^proposal_generator\.")

    def has_tensor(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.tensors)

    def get_row_count(self, name: str) -> int:
        """The first dimension of a required tensor."""
        if name not in self.tensors or self.tensors[name].dim() == 0:
            raise self.create_tensor_error(name, "is missing")
        return len(self.tensors[name])

    def create_tensor_error(self, name: str, cause: str) -> LpldError:
        alternatives = "".join(f" It also holds weights_key={key}." for key in self.other_keys)
        return LpldError(
            f"{self.path}: the tensor {name} {cause}. Give the complete checkpoint of a model that "
            "docs/weights.md lists, and weights_config=FILE if its settings are not the defaults."
            + alternatives
        )

    def resolve_classes(self, names: Sequence[str] | None, class_count: int) -> tuple[str, ...]:
        """The foreground classes: `names` (from `classes=`) if given, else those in the file."""
        if names is None:
            stored = {remove_background_name(candidate, class_count) for candidate in self.stored_classes}
            matching = sorted(candidate for candidate in stored if len(candidate) == class_count)
            if len(matching) == 1:
                self.assumptions.append(f"the class names in the file apply: {', '.join(matching[0])}")
                return matching[0]
            if stored:
                listing = " and ".join(f"[{','.join(candidate)}]" for candidate in matching or sorted(stored))
                raise LpldError(
                    f"{self.path}: has {class_count} classes besides the background, but stores the names "
                    f"{listing}. Name them in the order of training: classes=[a,b,...] or classes=FILE."
                )
        return fit_class_names(names, class_count, self.path)


def list_config_paths(path: AnyPath) -> list[AnyPath]:
    """Where the config of a Detectron2 checkpoint may be, in order of precedence."""
    return [path.with_suffix(".yaml"), path.with_name("config.yaml"), path.with_name("config.yml")]


def read_checkpoint(path: Path, weights_key: str | None = None) -> Checkpoint:
    """Find the detector under any wrappers, such as `model` or `state_dict.module`."""
    entries = dict(islice(_iterate_entries(load_weights_file(path)), MAX_ENTRY_COUNT))
    if {"format_version", "run_id"} <= entries.keys():
        raise LpldError(
            f"{path}: is a training checkpoint of lpld. Give the run's directory, "
            "after finishing the run with resume=DIR if necessary."
        )
    tensors: dict[str, Tensor] = {}
    stored_classes = []
    for key, value in entries.items():
        if isinstance(value, Tensor):
            tensors[key] = value.detach()
        elif isinstance(value, np.ndarray) and value.dtype.kind in "fiu":
            tensors[key] = torch.tensor(value)
        elif CLASS_NAMES_KEY.fullmatch(key.rpartition(".")[2]):
            stored_classes.append(parse_stored_names(_unwrap_items(value)))

    keys = list(dict.fromkeys(match[1] or "" for name in tensors if (match := DETECTOR_KEY.match(name))))
    if not keys:
        raise create_unsupported_model_error(path, list(tensors))
    selected_key = (
        _select_default_key(path, keys) if weights_key is None else _match_key(path, keys, weights_key)
    )
    prefix = f"{selected_key}." if selected_key else ""
    other_keys = [key for key in keys if key != selected_key]
    # Another detector may be nested in the selected one, as `model.ema` is in `model`.
    nested_prefixes = tuple(f"{key}." for key in other_keys if key.startswith(prefix))
    checkpoint = Checkpoint(
        path,
        {
            name.removeprefix(prefix): tensor
            for name, tensor in tensors.items()
            if name.startswith(prefix) and not name.startswith(nested_prefixes)
        },
        [names for names in stored_classes if names],
        [key or "." for key in other_keys],
        _collect_settings(entries, prefix),
    )
    if other_keys and weights_key is None:
        role = "the teacher or EMA" if _get_key_priority(selected_key) > 1 else "the model"
        checkpoint.assumptions.append(
            f"of its {len(keys)} detectors, {role} under `{selected_key or '.'}` is meant; "
            f"weights_key={' or '.join(checkpoint.other_keys)} selects another"
        )
    return checkpoint


def _collect_settings(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The settings of a torchvision model that was pickled as a whole. A state dict has none."""
    if not isinstance(entries.get(f"{prefix}transform.min_size"), tuple | list):
        return {}
    settings = {
        key: entries[prefix + name] for key, name in SETTING_ATTRIBUTES.items() if prefix + name in entries
    }
    settings["min_size"] = settings["min_size"][-1]  # the size for inference
    for name in ("anchor_generator", "rpn.anchor_generator"):
        if anchor_generator := entries.get(prefix + name):
            settings["anchor_sizes"] = anchor_generator["sizes"]
            settings["aspect_ratios"] = anchor_generator["aspect_ratios"][0]
    return settings


def _unwrap_object(value: Any) -> Any:
    """The data in a pickled OmegaConf node, module, namespace or other object."""
    if not isinstance(value, PickledObject) or not isinstance(value.state, dict):
        return value
    state = value.state
    if value.global_name.startswith("omegaconf."):
        return state.get("_content", state.get("_val"))
    attributes = dict(state)
    for group in ("_parameters", "_buffers", "_modules"):  # as nn.Module.__getattr__ resolves them
        if isinstance(attributes.get(group), dict):
            attributes |= attributes.pop(group)
    return attributes


def _unwrap_items(container: Any) -> Any:
    if isinstance(container, Mapping):
        return {key: _unwrap_object(item) for key, item in container.items()}
    if isinstance(container, list | tuple | np.ndarray) and getattr(container, "ndim", 1) == 1:
        return [_unwrap_object(item) for item in container]
    return None


def _iterate_entries(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Every value of nested mappings, the mappings included, with its dotted key."""
    content = _unwrap_object(content)
    if isinstance(content, Mapping) and depth < MAX_DEPTH:
        for key, item in content.items():
            if isinstance(key, str):
                yield prefix + key, _unwrap_object(item)
                yield from _iterate_entries(item, f"{prefix}{key}.", depth + 1)


def _split_words(key: str) -> list[str]:
    """`model.modelTeacher` gives model, model, teacher."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", key)]


def _get_key_priority(key: str) -> int:
    words = set(_split_words(key))
    if words & STUDENT_WORDS:
        return -1
    if words & TEACHER_WORDS:
        return 2
    return 1 if key in ("", "model") else 0


def _select_default_key(path: Path, keys: list[str]) -> str:
    top_priority = max(map(_get_key_priority, keys))
    best_keys = [key for key in keys if _get_key_priority(key) == top_priority]
    if len(best_keys) > 1:
        raise LpldError(f"{path}: holds several detectors. Select one: {_format_choices(keys)}.")
    return best_keys[0]


def _match_key(path: Path, keys: list[str], weights_key: str) -> str:
    """Match the whole key, else its first components, else some of its words."""
    requested = weights_key.strip(".")
    words = set(_split_words(requested))
    for matches in (
        [key for key in keys if key == requested],
        [key for key in keys if key.startswith(f"{requested}.")],
        [key for key in keys if words and words <= set(_split_words(key))],
    ):
        if len(matches) == 1:
            return matches[0]
    remedy = (
        f"Use {_format_choices(keys)}." if len(keys) > 1 else "It holds only one: leave weights_key= out."
    )
    raise LpldError(f"{path}: weights_key={weights_key} does not select one of its detectors. {remedy}")


def _format_choices(keys: list[str]) -> str:
    return " or ".join(f"weights_key={key or '.'}" for key in keys)
