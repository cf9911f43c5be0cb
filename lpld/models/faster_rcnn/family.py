"""The native Faster R-CNN as an entry of `lpld.models.registry`."""

from pathlib import Path

import torch

from lpld.models.base import Detector
from lpld.models.faster_rcnn.convert.detectron2 import export_detectron2, import_detectron2
from lpld.models.faster_rcnn.convert.torchvision import export_torchvision, import_torchvision
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.model_file import Model
from lpld.models.norm_statistics import get_stored_moments
from lpld.models.onnx import ONNX_FILE, DetectionGraph, export_onnx
from lpld.models.registry import ImportRequest
from lpld.utils.errors import LpldError

DETECTOR = FasterRcnn
ONNX_TRACE_SHAPE = (3, 40, 56)


def import_weights(request: ImportRequest) -> Model:
    checkpoint = request.checkpoint
    assert checkpoint is not None
    import_detector = import_detectron2 if checkpoint.is_detectron2 else import_torchvision
    detector = import_detector(checkpoint, request.config_path, request.classes)
    # Only a trained BatchNorm counts its batches. A frozen one has ImageNet's statistics, or none.
    moments = get_stored_moments(detector) if checkpoint.has_tensor("num_batches_tracked") else {}
    return Model(
        detector, history=({"event": "imported", "assumed": checkpoint.assumptions},), moments=moments
    )


def export_files(detector: Detector, format: str, directory: Path) -> dict[str, bytes]:
    assert isinstance(detector, FasterRcnn)
    if format == "detectron2":
        return export_detectron2(detector, directory)
    if format == "torchvision":
        return export_torchvision(detector)
    if format == "onnx":
        metadata = detector.architecture.pixels.model_dump(include={"short_side", "max_side", "resize"})
        graph = export_onnx(DetectionGraph(detector), torch.zeros(ONNX_TRACE_SHAPE), detector, metadata)
        return {ONNX_FILE: graph}
    raise LpldError(
        f"format={format} cannot hold {detector.name}, a Faster R-CNN. "
        "Use format=detectron2, torchvision or onnx."
    )
