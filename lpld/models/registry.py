"""The detector families. A family's module is imported on first use, since its library may be an extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, cast

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.base import Detector
from lpld.utils.errors import LpldError

if TYPE_CHECKING:
    from lpld.models.checkpoint import Checkpoint
    from lpld.models.model_file import Model

FAMILY_MODULES = {
    "faster_rcnn": "lpld.models.faster_rcnn.family",
    "torchvision": "lpld.models.adapters.torchvision",
    "transformers": "lpld.models.adapters.transformers",
    "ultralytics": "lpld.models.adapters.ultralytics",
}
FAMILY_REQUIREMENTS = {"transformers": "transformers scipy", "ultralytics": "ultralytics"}  # the extras


@dataclass(frozen=True)
class ImportRequest:
    path: Path  # a local file or directory
    config_path: Path | None = None  # `weights_config=`
    classes: tuple[str, ...] | None = None  # `classes=`
    weights_key: str | None = None
    checkpoint: "Checkpoint | None" = None  # the content of `path`, if Detectron2 or torchvision wrote it


class Family(Protocol):
    """What a family's module defines."""

    DETECTOR: type[Detector]

    def import_weights(self, request: ImportRequest) -> "Model":
        """Read a file that the family's library wrote."""

    def export_files(self, detector: Detector, format: str, directory: Path) -> dict[str, bytes]:
        """File names and contents, weights first. Writes nothing; raises LpldError for another format."""


def get_family(name: str) -> Family:
    if name not in FAMILY_MODULES:
        raise LpldError(f"The detector family {name!r} is unknown to this version of lpld. Upgrade lpld.")
    try:
        return cast(Family, import_module(FAMILY_MODULES[name]))
    except ModuleNotFoundError as error:
        raise LpldError(
            f"Detectors of the {name} family need the package {error.name}. "
            f"Install it: pip install {FAMILY_REQUIREMENTS.get(name, error.name)}"
        ) from error


def initialize_detector(config: FasterRcnnConfig, classes: Sequence[str], seed: int) -> Detector:
    """An untrained detector for a `model=` option. Only the native family trains from ImageNet weights."""
    from lpld.models.faster_rcnn import initialization

    return initialization.initialize_detector(config, classes, seed)
