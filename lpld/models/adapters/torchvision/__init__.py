"""torchvision's detectors as an entry of `lpld.models.registry`."""

from lpld.models.adapters.torchvision.convert import export_files, import_weights
from lpld.models.adapters.torchvision.detector import TorchvisionDetector

DETECTOR = TorchvisionDetector

__all__ = ["DETECTOR", "export_files", "import_weights"]
