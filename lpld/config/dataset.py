"""The schema of the `conf/dataset` files."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from lpld.config.base import BaseConfig, UserPath

DatasetName = Literal[
    "demo",
    "custom",
    "city2foggy",
    "kitti2city",
    "sim2city",
    "voc2clipart",
    "voc2watercolor",
    "voc2comic",
    "city2bdd",
]
Side = Literal["source", "target"]
DatasetFormat = Literal["coco", "yolo", "voc"]  # of `lpld predict format=`
Groups = Literal["object", "crowd", "skip"]


class DatasetConfig(BaseConfig):
    name: DatasetName = "demo"
    source: UserPath | None = None
    target: UserPath | None = None
    source_labels: UserPath | None = None
    target_labels: UserPath | None = None
    source_splits: tuple[str, str] | None = None  # the names of the training split and the test split
    target_splits: tuple[str, str] | None = None
    # The files say null, because Hydra refuses new keys in an empty mapping.
    class_map: Annotated[dict[str, str], BeforeValidator(lambda value: value or {})] = Field(
        default_factory=dict
    )
    fog: Annotated[Literal["0.005", "0.01", "0.02", "all"], BeforeValidator(str)] = "0.02"
    groups: Groups = "object"
    split: Literal["official", "all"] = "official"
    time_of_day: Literal["daytime", "night", "dawn/dusk", "all"] = "daytime"

    @model_validator(mode="after")
    def _reject_paths_for_demo(self) -> Self:
        if self.name == "demo" and any((self.source, self.target, self.source_labels, self.target_labels)):
            raise ValueError("dataset=demo generates its images and takes no paths; use dataset=custom")
        return self

    def get_path(self, side: Side) -> UserPath | None:
        return self.source if side == "source" else self.target

    def get_labels(self, side: Side) -> UserPath | None:
        return self.source_labels if side == "source" else self.target_labels

    def get_splits(self, side: Side) -> tuple[str, str] | None:
        return self.source_splits if side == "source" else self.target_splits
