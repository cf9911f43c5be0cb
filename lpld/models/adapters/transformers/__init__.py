"""The DETR-style detectors of Hugging Face transformers as an entry of `lpld.models.registry`."""

from lpld.models.adapters.transformers.detector import TransformersDetector
from lpld.models.adapters.transformers.export import export_files
from lpld.models.adapters.transformers.loading import import_weights

DETECTOR = TransformersDetector

__all__ = ["DETECTOR", "export_files", "import_weights"]
