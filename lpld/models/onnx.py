"""Export of a detector as one ONNX graph, from a resized image to its detections."""

import json
import warnings
from collections.abc import Mapping
from io import BytesIO
from typing import Any

import torch
from torch import Tensor, nn

from lpld.models.base import Detector
from lpld.utils.errors import LpldError

ONNX_FILE = "model.onnx"
OPSET_VERSION = 17  # RoiAlign supports aligned sampling since 16
OUTPUT_NAMES = ["boxes", "scores", "classes"]


class DetectionGraph(nn.Module):
    """`Detector.predict` on one image, for a detector whose inference can be traced."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        detections = self.detector.predict([image])[0].detections
        return detections.boxes, detections.scores, detections.classes


def export_onnx(
    module: nn.Module,
    example_image: Tensor,
    detector: Detector,
    metadata: Mapping[str, Any],
    dynamic_size: bool = True,
) -> bytes:
    """Trace `module`, which maps an RGB image (3, H, W) on 0–255 to boxes (N, 4), scores and classes.

    `metadata` is stored as JSON values, together with the classes and the intensity range of `detector`.
    """
    try:
        import onnx
    except ImportError as error:
        raise LpldError("format=onnx needs the package onnx. Install it: pip install onnx") from error
    dynamic_axes = {name: {0: "detections"} for name in OUTPUT_NAMES}
    if dynamic_size:
        dynamic_axes["image"] = {1: "height", 2: "width"}
    buffer = BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval().requires_grad_(False),
            (example_image,),
            buffer,  # type: ignore[arg-type]
            input_names=["image"],
            output_names=OUTPUT_NAMES,
            dynamic_axes=dynamic_axes,
            opset_version=OPSET_VERSION,
            dynamo=False,  # the newer exporter fails in batched_nms
        )
    graph = onnx.load_from_string(buffer.getvalue())
    properties = {"classes": detector.classes, "intensity_range": detector.intensity_range, **metadata}
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in properties.items()})
    graph.doc_string = (
        "image: RGB on 0-255, already resized. boxes: x1, y1, x2, y2 in its pixels, by descending score. "
        "classes: 0-based indices into the list in the metadata."
    )
    return graph.SerializeToString()
