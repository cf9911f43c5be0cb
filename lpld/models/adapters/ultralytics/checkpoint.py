"""Reads an Ultralytics `.pt` file, which is a pickle of the whole model, without running code from it.

Every object in the file is unpickled as an inert `PickledObject`. The model is rebuilt from its validated
YAML and then compared with the pickled one, layer by layer.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lpld.models.adapters.ultralytics.config import CLASS_BRANCHES
from lpld.models.serialization import PickledObject, load_torch_file
from lpld.utils.errors import LpldError

LAYER_PACKAGES = ("ultralytics.nn.", "torch.nn.modules.")
CHECKED_ATTRIBUTES = ("stride", "padding", "dilation", "groups", "eps", "scale_factor", "mode", "f", "add")
MODEL_KEYS = ("ema", "model")  # in order of preference, as in the library


def _get_class_name(pickled: PickledObject) -> str:
    return pickled.global_name.rpartition(".")[2]


def read_pickled_model(path: Path, weights_key: str | None) -> tuple[PickledObject, dict[str, Any], str]:
    """The selected model, the arguments of its training, and its key in the checkpoint."""
    content = load_torch_file(path)
    if not isinstance(content, dict):
        content = {"model": content}
    keys = [key for key in MODEL_KEYS if isinstance(content.get(key), PickledObject)]
    if not keys:
        raise LpldError(
            f"{path}: has no model under `ema` or `model`. Use a .pt file that Ultralytics saved."
        )
    if weights_key not in (None, *keys):
        raise LpldError(
            f"{path}: has no model under weights_key={weights_key}. Choose from {', '.join(keys)}."
        )
    key = weights_key or keys[0]
    model = content[key]
    if model.global_name != "ultralytics.nn.tasks.DetectionModel":
        raise LpldError(
            f"{path}: holds a {_get_class_name(model)}, not Ultralytics' DetectionModel. "
            "Use a YOLOv8, YOLO11 or YOLO26 model that was trained with task=detect."
        )
    return model, content.get("train_args") or {}, key


def _iterate_layers(module: PickledObject, prefix: str = "") -> Iterator[tuple[str, PickledObject]]:
    for name, child in module.state["_modules"].items():
        if child is not None:
            yield prefix + name, child
            yield from _iterate_layers(child, f"{prefix}{name}.")


def collect_layers(model: PickledObject, path: Path) -> dict[str, PickledObject]:
    """`named_modules` of a pickled model, with shared layers repeated."""
    layers = dict(_iterate_layers(model))
    for name, layer in layers.items():
        if not layer.global_name.startswith(LAYER_PACKAGES):
            raise LpldError(
                f"{path}: the layer {name} is a {layer.global_name}, whose code lpld does not run. "
                "Use a model with only Ultralytics' and torch's layers."
            )
    return layers


def collect_tensors(layers: dict[str, PickledObject]) -> dict[str, Tensor]:
    """`state_dict` of a pickled model."""
    tensors = {}
    for layer_name, layer in layers.items():
        for name, tensor in {**layer.state["_parameters"], **layer.state["_buffers"]}.items():
            if tensor is not None:
                tensors[f"{layer_name}.{name}"] = tensor.detach()
    return tensors


def describe_modifications(layers: dict[str, PickledObject], head_name: str) -> dict[str, Any]:
    """The fields of `YoloConfig` that the model's YAML does not determine."""
    class_names = {name: _get_class_name(layer) for name, layer in layers.items()}
    classifiers = [layers.get(f"{head_name}.{branch}.0.2") for branch in CLASS_BRANCHES]
    # The first activation of an SPPF depends on the version of the library that built it.
    activations = [f"{name}.cv1.act" for name, class_name in class_names.items() if class_name == "SPPF"]
    return {
        "class_branch_channels": next((layer.state["in_channels"] for layer in classifiers if layer), None),
        "activations": {name: class_names[name] for name in activations},
        "fused": "BatchNorm2d" not in class_names.values(),
        "nms_free": f"{head_name}.cv2" not in layers,
    }


def check_same_layers(layers: dict[str, PickledObject], rebuilt: nn.Module, path: Path) -> None:
    """Refuse a model that was edited after its construction in a way that its tensors do not show."""
    rebuilt_layers = dict(rebuilt.named_modules(remove_duplicate=False))
    for name, layer in layers.items():
        actual = layer.state | {"type": _get_class_name(layer)}
        expected = {"type": "no layer"}
        if name in rebuilt_layers:
            expected = vars(rebuilt_layers[name]) | {"type": type(rebuilt_layers[name]).__name__}
        for key in ("type", *CHECKED_ATTRIBUTES):
            is_comparable = key in actual and key in expected and not isinstance(expected[key], Tensor)
            if is_comparable and actual[key] != expected[key]:
                raise LpldError(
                    f"{path}: the layer {name} has {key}={actual[key]}, but the model's YAML gives "
                    f"{expected[key]}. Use a model whose layers were not replaced after its construction."
                )
