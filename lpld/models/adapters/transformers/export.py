"""Export to transformers' directory format and to ONNX."""

from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lpld.models.adapters.transformers.detector import TransformersDetector
from lpld.models.adapters.transformers.library import build_library_model, silence_library
from lpld.models.adapters.transformers.loading import get_class_names
from lpld.models.adapters.transformers.preprocessing import get_pad_size, get_size_dict, normalize_and_pad
from lpld.models.base import Detector
from lpld.utils.errors import LpldError

WEIGHTS_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
ONNX_OPSET = 17


class _OnnxModel(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor, pixel_mask: Tensor) -> tuple[Tensor, Tensor]:
        with _TraceDynamicSizes():
            output = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask)
        return output.logits, output.pred_boxes


class _TraceDynamicSizes(TorchFunctionMode):
    """Replaces two functions that would turn Deformable DETR's feature map sizes into trace constants."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.as_tensor and isinstance(args[0], list) and type(args[0][0]) is tuple:
            return torch.stack([torch.stack(size) for size in args[0]])
        if function is torch.linspace and isinstance(args[2], Tensor):
            start, end, steps = args
            step = (end - start) / (steps - 1).clamp(min=1)
            return start + torch.arange(steps, dtype=torch.float32) * step
        return function(*args, **(kwargs or {}))


@torch.no_grad()
def _precompute_position_embeddings(embeddings: Any, pixel_values: Tensor) -> None:
    """RF-DETR resizes them with antialiasing, which the exporter lacks. Its input size is fixed."""
    patches = embeddings.patch_embeddings(pixel_values)
    tokens = F.pad(patches, (0, 0, 1, 0))  # with the class token
    positions = embeddings.interpolate_pos_encoding(tokens, *pixel_values.shape[2:]).detach()
    embeddings.interpolate_pos_encoding = lambda *arguments: positions


def _restore_library_model(detector: TransformersDetector) -> Any:
    """The library's model under its original config. Only labels that `classes=` renamed change."""
    config = detector.get_config()
    model_config = config["model"]
    id2label = model_config["id2label"]
    if detector.classes != get_class_names(id2label):
        model_config["id2label"] = {str(index): name for index, name in enumerate(detector.classes)}
        model_config["label2id"] = {name: index for index, name in enumerate(detector.classes)}
    model = build_library_model(model_config, config["tied_parameters"])
    model.load_state_dict(detector.model.state_dict())
    return model


def _trace_to_onnx(model: Any, detector: TransformersDetector) -> bytes:
    """The batch size is dynamic. So is the image size, unless the processor fixes it."""
    if find_spec("onnx") is None:
        raise LpldError(
            'format=onnx needs the package onnx. Install lpld with its extra: pip install ".[onnx]"'
        )
    image = detector.resize(Image.new("RGB", (400, 300)))
    pixel_values, pixel_mask = normalize_and_pad(torch.stack([image, image]), detector.processor)
    axes = {name: {0: "batch_size"} for name in ("pixel_values", "pixel_mask", "logits", "pred_boxes")}
    if "height" not in (get_pad_size(detector.processor) or get_size_dict(detector.processor.size)):
        axes["pixel_values"] |= {2: "height", 3: "width"}
        axes["pixel_mask"] |= {1: "height", 2: "width"}
    if model.config.model_type == "rf_detr":
        _precompute_position_embeddings(model.model.backbone.backbone.embeddings, pixel_values)
    buffer = BytesIO()
    torch.onnx.export(
        _OnnxModel(model).eval().requires_grad_(False),
        (pixel_values, pixel_mask),
        buffer,  # type: ignore[arg-type]
        input_names=["pixel_values", "pixel_mask"],
        output_names=["logits", "pred_boxes"],
        dynamic_axes=axes,
        opset_version=ONNX_OPSET,
        dynamo=False,
    )
    return buffer.getvalue()


def export_files(detector: Detector, format: str, directory: Path) -> dict[str, bytes]:
    """The weights or the ONNX graph, followed by the model's and the image processor's configs."""
    assert isinstance(detector, TransformersDetector)
    if format not in ("transformers", "onnx"):
        raise LpldError(
            f"format={format} cannot hold a transformers {detector.name}. "
            "Use format=transformers or format=onnx."
        )
    with silence_library(), TemporaryDirectory() as temporary_directory:
        model = _restore_library_model(detector)
        model.save_pretrained(temporary_directory)
        detector.processor.save_pretrained(temporary_directory)
        files = {path.name: path.read_bytes() for path in sorted(Path(temporary_directory).iterdir())}
        weights = files.pop(WEIGHTS_FILE)
        if format == "onnx":
            return {ONNX_FILE: _trace_to_onnx(model, detector), **files}
    return {WEIGHTS_FILE: weights, **files}
