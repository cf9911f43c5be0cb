"""Ultralytics' YOLO detectors as an entry of `lpld.models.registry`."""

from lpld.models.adapters.ultralytics.convert import export_files, import_weights
from lpld.models.adapters.ultralytics.detector import YoloDetector

DETECTOR = YoloDetector

__all__ = ["DETECTOR", "export_files", "import_weights"]
