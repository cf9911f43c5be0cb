"""The schema of analysis.json. docs/reports.md defines the quantities."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from lpld.utils.errors import LpldError
from lpld.utils.files import check_format_version, write_atomically

ANALYSES_DIRECTORY = "analyses"
ANALYSIS_FILE = Path(ANALYSES_DIRECTORY, "analysis.json")

FORMAT_VERSION = 1  # the field names and the following constants are part of the format
SCORE_THRESHOLD = 0.5  # the minimum score of a detection that is drawn or counted
BIN_COUNT = 20  # for a confidence or an IoU from 0 to 1
SIZE_EDGES = (0, *(round(2 ** (half / 2)) for half in range(6, 25)))  # 8 to 4096 px; the last bin is open
RECALL_POINTS = tuple(step / 50 for step in range(51))
STAGE_NAMES = ("proposals", "after τ_IoU", "after τ_bg", "after τ_lc")

Histogram2d = list[list[int]]  # [x bin][y bin]


class Box(NamedTuple):
    """In pixels of the original image."""

    x1: float
    y1: float
    x2: float
    y2: float
    name: str
    score: float | None  # None for ground truth


@dataclass(frozen=True)
class FunnelStage:
    """The boxes that remain at one of STAGE_NAMES. Without labels, only `boxes` is set."""

    boxes: int
    agreeing: int | None  # boxes with the class of the object that they overlap most
    recovered: int | None  # objects that one of the boxes matches, but no HPL
    unlabelled: int = 0  # in a partly labelled split, the boxes on images without labels

    @property
    def agreement(self) -> float | None:
        """The percentage of agreeing boxes on labelled images."""
        count = self.boxes - self.unlabelled
        return None if self.agreeing is None or not count else 100 * self.agreeing / count


@dataclass(frozen=True)
class MiningFunnel:
    images: int
    hpl: int
    missed: int | None  # objects that no HPL matches; None without labels
    stages: list[FunnelStage]  # the last one holds the LPL

    @property
    def lpl_per_image(self) -> float:
        return self.stages[-1].boxes / self.images

    @property
    def lpl_agreement(self) -> float | None:
        return self.stages[-1].agreement

    @property
    def lpl_recovery(self) -> float | None:
        """The percentage of the missed objects that an LPL matches."""
        return 100 * (self.stages[-1].recovered or 0) / self.missed if self.missed else None


@dataclass(frozen=True)
class AccuracyStatistics:
    proposals: Histogram2d  # by IoU and confidence
    true_positives: Histogram2d  # by width and height
    false_negatives: Histogram2d
    precision: dict[str, list[float]]  # per scored class, at RECALL_POINTS


@dataclass(frozen=True)
class ModelStatistics:
    scores: list[int]  # histogram of the detections' scores
    confident: dict[str, int]  # per class, the detections that reach SCORE_THRESHOLD
    mining: MiningFunnel
    accuracy: AccuracyStatistics | None  # None without labels


@dataclass(frozen=True)
class ExampleImage:
    name: str
    size: tuple[int, int]  # width and height of the original
    jpeg: str  # a thumbnail, in base64
    boxes: dict[str, list[Box]]  # by model, or by mining stage
    labels: list[Box] | None


@dataclass(frozen=True)
class Analysis:
    images: int
    models: dict[str, ModelStatistics]  # the delivered model is last
    evenly_spaced: list[ExampleImage]  # the same images in all runs on a split
    most_changed: list[ExampleImage]
    most_lpl: list[ExampleImage]

    @property
    def delivered_model(self) -> str:
        return list(self.models)[-1]

    @property
    def classes(self) -> list[str]:
        """By descending count of the delivered model's detections."""
        counts = self.models[self.delivered_model].confident
        return sorted(counts, key=counts.__getitem__, reverse=True)


def write_analysis(path: Path, analysis: Analysis) -> None:
    path.parent.mkdir(exist_ok=True)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(analysis)}), "utf-8")


def read_analysis(path: Path) -> Analysis:
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        return TypeAdapter(Analysis).validate_python(content)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LpldError(
            f"{path}: is damaged. Restore it, or delete it to report on this run without its analyses."
        ) from error
