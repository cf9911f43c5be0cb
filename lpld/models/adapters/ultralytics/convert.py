"""Import of an Ultralytics `.pt` file, and export to `.pt` and ONNX."""

from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from lpld.models.adapters.dense import DENSE_RECIPE
from lpld.models.adapters.dense_arguments import read_arguments
from lpld.models.adapters.ultralytics import checkpoint
from lpld.models.adapters.ultralytics.config import PredictArguments, YoloConfig
from lpld.models.adapters.ultralytics.detector import YoloDetector
from lpld.models.adapters.ultralytics.library import VERSION
from lpld.models.base import Detector
from lpld.models.class_names import fit_class_names, parse_stored_names
from lpld.models.model_file import Model, load_tensors
from lpld.models.norm_statistics import get_stored_moments
from lpld.models.onnx import ONNX_FILE, DetectionGraph, export_onnx
from lpld.models.registry import ImportRequest
from lpld.models.serialization import PickledObject, serialize_with_torch
from lpld.utils.errors import LpldError

WEIGHTS_FILE = "model.pt"
SUPPORTED_MODELS = "Use a YOLOv8, YOLO11 or YOLO26 detection model for RGB images."


def import_weights(request: ImportRequest) -> Model:
    path = request.path
    pickled, train_args, key = checkpoint.read_pickled_model(path, request.weights_key)
    overrides = read_arguments(request.config_path, PredictArguments) if request.config_path else {}
    try:
        arguments = {"imgsz": _get_training_size(train_args)} | overrides
        detector = _rebuild_detector(pickled, arguments, request)
    except ValidationError as error:
        problem = error.errors()[0]
        location = ".".join(map(str, problem["loc"][:4]))
        raise LpldError(
            f"{path}: {location}={problem['input']!r} is not supported. {SUPPORTED_MODELS}"
        ) from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise LpldError(f"{path}: its model cannot be rebuilt ({error!r}). {SUPPORTED_MODELS}") from error
    settings = ", ".join(f"{name}={value}" for name, value in detector.config.arguments)
    assumptions = [f"the model under `{key}`, with {settings}"]
    if detector.config.fused:
        assumptions.append("the file is fused: without BatchNorm statistics, alignment is not possible")
    history = ({"event": "imported", "assumed": assumptions},)
    return Model(detector, DENSE_RECIPE, history, get_stored_moments(detector))


def _get_training_size(train_args: dict[str, Any]) -> int:
    image_size = train_args.get("imgsz") or PredictArguments().imgsz
    return max(image_size) if isinstance(image_size, list | tuple) else image_size


def _rebuild_detector(
    pickled: PickledObject, arguments: dict[str, Any], request: ImportRequest
) -> YoloDetector:
    path = request.path
    layers = checkpoint.collect_layers(pickled, path)
    yaml = pickled.state["yaml"]
    head_name = f"model.{len(yaml['backbone']) + len(yaml['head']) - 1}"
    config = YoloConfig.model_validate(
        {
            "name": _get_model_name(yaml),
            "yaml": yaml,
            "arguments": arguments,
            **checkpoint.describe_modifications(layers, head_name),
        }
    )
    names = request.classes or parse_stored_names(pickled.state.get("names"))
    detector = YoloDetector(config, fit_class_names(names, config.yaml.nc, path))
    checkpoint.check_same_layers(layers, detector.model, path)
    tensors = checkpoint.collect_tensors(layers)
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise LpldError(f"{path}: the tensor {name} holds NaN or infinity. Use an earlier checkpoint.")
    load_tensors(detector, {f"model.{name}": tensor for name, tensor in tensors.items()}, path)
    return detector.eval()


def _get_model_name(yaml: dict[str, Any]) -> str:
    """The stem of the YAML file, whose path may be from another operating system."""
    return Path(str(yaml.get("yaml_file", "YOLO")).replace("\\", "/")).stem


def export_files(detector: Detector, format: str, directory: Path) -> dict[str, bytes]:
    assert isinstance(detector, YoloDetector)
    image_size = detector.resize.short_side
    if format == "onnx":
        metadata = {"resize": "opencv", "max_side": image_size}
        return {ONNX_FILE: export_onnx(DetectionGraph(detector), torch.zeros(3, 70, 90), detector, metadata)}
    if format != "ultralytics":
        raise LpldError(f"format={format} is not possible for {detector.name}. Use ultralytics or onnx.")
    model = detector.clone().model.requires_grad_(False)
    model.names = dict(enumerate(detector.classes))
    model.nc = len(detector.classes)
    model.args = {"task": "detect", "imgsz": image_size}
    model.yaml["yaml_file"] = f"{detector.name}.yaml"
    # The library stores fp16, but reads fp32 too, which keeps the detections exact.
    content = {"model": model, "train_args": model.args, "epoch": -1, "version": VERSION}
    return {WEIGHTS_FILE: serialize_with_torch(content)}
