"""The schema of results.json. This module does not import PyTorch."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from lpld.evaluation.scores import Scores
from lpld.utils.errors import LpldError
from lpld.utils.files import check_format_version, write_json

RESULTS_FILE = "results.json"
FORMAT_VERSION = 1


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Optional fields that were never set are omitted."""
        return self.model_dump(exclude_unset=True)


class SplitScores(_Record):
    """The fields of `Scores`. The default value stands for a split without labels."""

    ap50: float | None = None
    per_class: dict[str, float] = {}
    ap50_all_points: float | None = None
    per_class_all_points: dict[str, float] = {}
    coco: dict[str, float | None] | None = None
    instances: dict[str, int] = {}
    unscored: dict[str, str] = {}

    def model_post_init(self, context: Any) -> None:
        self.model_fields_set.update(("ap50", "per_class"))  # written for unlabelled splits too

    @classmethod
    def from_scores(cls, scores: Scores, **other_fields: Any) -> Self:
        return cls(**asdict(scores), **other_fields)


class SourceDomainScores(SplitScores):
    """The source model's scores on the source domain."""

    images: int
    held_out: bool  # False if the scored images are training images


class GuardSummary(_Record):
    """The outcome of the collapse guard."""

    stop_reason: str | None = None
    doubt: str | None = None  # a warning that did not stop the run
    last_step: int
    delivered_step: int
    classes_without_pseudo_labels: list[str] = []


class Protocol(_Record):
    """What was scored, on which data, and by which rule."""

    scored: str | None = None
    checkpoint: str
    split: str
    images: int
    fingerprint: str | None = None  # equal for equal images and labels; None without labels
    rule: str | None = None
    data: dict[str, Any] = {}
    source_data: dict[str, Any] | None = None  # `data` of the domain that lpld trained the source model on
    notes: list[str] = []
    hardware: str | None = None
    lpld: str | None = None  # the package's version
    adapted_on_images: int | None = None
    speed: str | None = None


class Results(SplitScores):
    """The inherited fields score the delivered model. `lpld evaluate` sets only those and `protocol`."""

    method: str | None = None
    status: Literal["finished", "stopped"] = "finished"
    gain_interval: list[float] | None = None  # the 95% bootstrap interval of `gain`: lower and upper bound
    source: SplitScores | None = None
    student: SplitScores | None = None
    source_domain: SourceDomainScores | None = None
    guard: GuardSummary | None = None
    protocol: Protocol

    @classmethod
    def create(cls, scores: SplitScores, **other_fields: Any) -> Self:
        return cls(**scores.to_dict(), **other_fields)

    @property
    def gain(self) -> float | None:
        """AP50 minus the source model's AP50, if both were scored."""
        if self.ap50 is None or self.source is None or self.source.ap50 is None:
            return None
        return self.ap50 - self.source.ap50


def write_results(directory: Path, results: Results) -> None:
    """Write results.json, whose presence marks a run as finished."""
    write_json(directory / RESULTS_FILE, {"format_version": FORMAT_VERSION, **results.to_dict()})


def read_results(directory: Path) -> Results:
    path = directory / RESULTS_FILE
    try:
        content = json.loads(path.read_bytes())
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        return Results.model_validate(content)
    except FileNotFoundError:
        raise LpldError(
            f"{directory}: has no {RESULTS_FILE}. Pass the out= directory of a finished run."
        ) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LpldError(f"{path}: is damaged, or was not written by lpld. Restore it from a copy.") from error
