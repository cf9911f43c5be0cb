"""The commands as typed functions. Each builds a config and calls the command's pipeline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lpld.config.commands import Accelerator, ExportFormat, Precision, RuntimeConfig, Speed
from lpld.config.components import Logger, Optimizer
from lpld.config.dataset import DatasetConfig
from lpld.config.method import Ema, Hpl, Lpl, Method, get_default_method, read_method_preset
from lpld.config.training import Guard, TrainConfig, flatten_config
from lpld.config.validation import validate_config
from lpld.evaluation.predictions import Prediction
from lpld.evaluation.scores import Scores
from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.models.model_file import Model, read_model, save_model
from lpld.pipelines.common import load_detector, resolve_hardware
from lpld.pipelines.evaluate import evaluate_model, load_labelled_test_split
from lpld.pipelines.predict import ImageInput, iterate_predictions
from lpld.pipelines.train import run_train
from lpld.utils.errors import LpldError as LpldError
from lpld.utils.files import MODEL_FILE

PathLike = str | Path
ClassNames = str | Sequence[str]


@dataclass(frozen=True)
class Run:
    """A finished adaptation."""

    model: Model  # the delivered teacher
    results: dict[str, Any]  # as in results.json
    folder: Path


def load(
    weights: PathLike,
    *,
    classes: ClassNames | None = None,
    config: PathLike | None = None,
    weights_key: str | None = None,
) -> Model:
    """Accepts what `weights=`, `classes=`, `weights_config=` and `weights_key=` accept."""
    return load_model(weights, config, classes, weights_key)


def save(model: Model, path: PathLike) -> None:
    save_model(model, Path(path).expanduser())


def export(model: Model, format: ExportFormat, folder: PathLike) -> list[Path]:
    """Returns the files that were written."""
    return export_model(model, format, Path(folder).expanduser())


def predict(
    model: Model,
    images: ImageInput | Iterable[ImageInput],
    *,
    min_score: float = 0.05,
    keep_classes: ClassNames | None = None,
    precision: Precision = "auto",
    accelerator: Accelerator = "auto",
    progress: bool = True,
) -> Iterator[tuple[Any, Prediction]]:
    """Yields each file's path, or each in-memory image's index, with its boxes in original pixels."""
    config = _build_runtime_config(keep_classes, precision, accelerator)
    return iterate_predictions(config, model, images, min_score, progress)


def evaluate(
    model: Model,
    folder: PathLike,
    *,
    class_map: Mapping[str, str] | None = None,
    keep_classes: ClassNames | None = None,
    precision: Precision = "auto",
    accelerator: Accelerator = "auto",
) -> Scores:
    """Score the model on the test split of a labelled dataset in any supported layout."""
    config = _build_runtime_config(keep_classes, precision, accelerator)
    dataset = validate_config(DatasetConfig, {"name": "custom", "target": folder, "class_map": class_map})
    _, split = load_labelled_test_split(dataset)
    hardware = resolve_hardware(config)
    detector = load_detector(config, hardware, [sample.path for sample in split.samples], model)
    return evaluate_model(detector, split, hardware.workers)


def _build_runtime_config(
    keep_classes: ClassNames | None, precision: Precision, accelerator: Accelerator
) -> RuntimeConfig:
    values = {"keep_classes": keep_classes, "precision": precision, "trainer": {"accelerator": accelerator}}
    # A CUDA graph's buffers are not safe to share between a caller's threads.
    return validate_config(RuntimeConfig, values | {"gpu_shortcuts": False})


def adapt(
    model: Model,
    folder: PathLike,
    out: PathLike,
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    batch_size: int | None = None,
    method: str | Method | None = None,
    lpl: Lpl | None = None,
    hpl: Hpl = Hpl(),
    ema: Ema = Ema(),
    optimizer: Optimizer = Optimizer(),
    guard: Guard = Guard(),
    logger: Logger = Logger(wandb=False),
    class_map: Mapping[str, str] | None = None,
    keep_classes: ClassNames | None = None,
    seed: int = 0,
    report: bool = True,
    speed: Speed = "exact",
    precision: Precision = "auto",
    accelerator: Accelerator = "auto",
) -> Run:
    """Adapt a copy of the model to the images in `folder`. `out` becomes a run directory, as with `train`.

    `method` defaults to "lpld_plus", or to "lpld" if `lpl` is given.
    """
    method = method or get_default_method("custom", sets_lpl=lpl is not None)
    values: dict[str, Any] = {"method": method} if isinstance(method, Method) else read_method_preset(method)
    sections = {"lpl": lpl or Lpl(), "hpl": hpl, "ema": ema}
    explicit = {name: section.model_dump(exclude_unset=True) for name, section in sections.items()}
    values |= {name: values.get(name, {}) | fields for name, fields in explicit.items()}
    values |= {
        "out": out,
        "dataset": {"name": "custom", "target": folder, "class_map": class_map},
        "trainer": {
            "max_epochs": "auto" if epochs is None else epochs,
            "max_steps": max_steps,
            "accelerator": accelerator,
        },
        "data": {"batch_size": "auto" if batch_size is None else batch_size},
        "optimizer": optimizer,
        "guard": guard,
        "logger": logger,
        "keep_classes": keep_classes,
        "seed": seed,
        "report": report,
        "speed": speed,
        "precision": precision,
    }
    config = validate_config(TrainConfig, values)
    config.check_no_ignored_settings(flatten_config(explicit))
    results = run_train(config, model)
    return Run(read_model(config.out / MODEL_FILE), results.to_dict(), config.out)
