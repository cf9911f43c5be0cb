"""Supervised training from ImageNet weights, and the cache of source models that runs share."""

import hashlib
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from filelock import FileLock, Timeout

from lpld.config.base import resolve_auto
from lpld.config.components import Optimizer, SchedulerConfig
from lpld.config.model import ModelConfig
from lpld.config.training import TrainConfig
from lpld.data.datasets import Domain
from lpld.data.images import estimate_intensity_range
from lpld.data.sample import Split
from lpld.data.sampler import ResumableBatchSampler, shuffle_for_probe
from lpld.data.views import LabelledViewDataset
from lpld.engine.callbacks.checkpoint import CheckpointCallback
from lpld.engine.callbacks.guard import FiniteLossCheck
from lpld.engine.callbacks.metrics import MetricsLogger, TimerReset
from lpld.engine.hardware import Hardware
from lpld.engine.loggers import RunLoggers
from lpld.engine.supervised import SupervisedModule
from lpld.engine.trainer import build_callbacks, fit_module
from lpld.evaluation.inference import load_resized_images, run_inference, select_evenly_spaced
from lpld.evaluation.results import SourceDomainScores
from lpld.evaluation.scores import score
from lpld.models.base import Detector
from lpld.models.model_file import Model, read_model, save_model
from lpld.models.norm_statistics import measure_moments
from lpld.models.registry import initialize_detector
from lpld.pipelines.outputs import select_scored_split
from lpld.pipelines.protocol import print_split_summary
from lpld.utils import distributed
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import get_cache_directory

TRAINING_VERSION = 1  # increment it when the same recipe gives other weights, to invalidate the cache
MAX_SCORED_IMAGES = 500  # of the source domain; some sources have no test split and score the training one
MOMENT_IMAGES = 48


@dataclass(frozen=True)
class SupervisedTrainingSpec:
    """Everything that determines a supervised model's weights."""

    model: ModelConfig
    seed: int
    split: Split
    max_batches_per_epoch: int | None = None
    accumulated_batches: int = 1
    optimizer: Optimizer = field(default_factory=Optimizer)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)

    @property
    def sampler(self) -> ResumableBatchSampler:
        return ResumableBatchSampler(
            len(self.split.samples),
            self.model.supervised.batch_size,
            distributed.get_world_size(),
            self.seed,
            max_steps=self.model.supervised.steps,
            max_batches_per_epoch=self.max_batches_per_epoch,
            accumulated_batches=self.accumulated_batches,
        )

    def compute_fingerprint(self) -> str:
        """A hash of the recipe and of the data's content, so that a moved dataset keeps its model."""
        # Stored runs and caches are keyed with the backbone's former name.
        recipe = self.model.model_dump_json(exclude={"adaptation"}).replace('"backbone', '"trunk')
        key = (
            TRAINING_VERSION,
            recipe,
            self.seed,
            self.max_batches_per_epoch,
            distributed.get_world_size(),
            self.split.classes,
        )
        digest = hashlib.sha256(repr(key).encode())
        for sample in self.split.samples:
            assert sample.labels is not None
            digest.update(sample.path.read_bytes() + bytes([sample.upright]))
            for array in (sample.labels.boxes, sample.labels.classes, sample.labels.crowd):
                digest.update(array.tobytes())
        return digest.hexdigest()[:20]

    @property
    def is_cacheable(self) -> bool:
        """Whether the fingerprint covers all of the settings."""
        has_default_optimizer = self.optimizer.target == "auto" and self.scheduler.target is None
        return has_default_optimizer and self.accumulated_batches == 1


def create_training_spec(config: TrainConfig, split: Split) -> SupervisedTrainingSpec:
    """From `model`, `source.*`, `data.short_side` and the data only."""
    model = config.model
    if model is None:
        raise LpldError(
            "There is neither a model to train nor a trained one. Set model=NAME or weights=FILE."
        )
    if config.data.short_side != "auto":
        model = model.with_short_side(config.data.short_side)
    steps = int(config.trainer.fast_dev_run) or resolve_auto(config.source.steps, model.supervised.steps)
    recipe = model.supervised.model_copy(
        update={"steps": steps, "lr": resolve_auto(config.source.lr, model.supervised.lr)}
    )
    labelled = replace(split, samples=tuple(sample for sample in split.samples if sample.labels is not None))
    return SupervisedTrainingSpec(
        model.model_copy(update={"supervised": recipe}), config.source.seed, labelled
    )


def train_supervised(
    spec: SupervisedTrainingSpec,
    config: TrainConfig,
    hardware: Hardware,
    directory: Path,
    run_id: str,
    loggers: RunLoggers,
) -> Detector:
    """Resumes from a checkpoint in `directory`, if there is one."""
    recipe = spec.model.supervised
    detector = initialize_detector(spec.model.architecture, spec.split.classes, spec.seed)
    detector.intensity_range = estimate_intensity_range([sample.path for sample in spec.split.samples])
    hardware.prepare_detector(detector)
    module = SupervisedModule(detector, recipe, spec.sampler, spec.optimizer, spec.scheduler)
    label = f"Training {spec.model.name}"
    metrics = MetricsLogger(
        loggers, config.trainer.log_every_n_steps, label, config.trainer.enable_progress_bar
    )
    user_callbacks = build_callbacks(config.callbacks) if config.is_supervised else []
    checkpoints = CheckpointCallback(directory, run_id, config.checkpoint, [metrics, *user_callbacks])
    checkpoints.restore_latest(module)
    dataset = LabelledViewDataset(
        spec.split.samples, detector.resize, spec.seed, recipe.scale_jitter, detector.intensity_range
    )
    callbacks = [metrics, FiniteLossCheck(), *user_callbacks, checkpoints, TimerReset(metrics)]
    fit_module(module, dataset, callbacks, loggers, hardware, config.trainer)
    if not all(parameter.isfinite().all() for parameter in detector.parameters()):
        raise LpldError("Training diverged in its last step. Lower source.lr.")
    return detector


def build_supervised_model(
    spec: SupervisedTrainingSpec, domain: Domain, detector: Detector, test: Split, workers: int
) -> Model:
    """The model with its recipe, its BatchNorm moments, and its score on the domain it was trained on."""
    train_paths = [sample.path for sample in spec.split.samples]
    scores = None
    if test.labelled:
        test = replace(test, samples=tuple(select_evenly_spaced(test.samples, MAX_SCORED_IMAGES)))
        predictions = run_inference(
            detector, test.samples, "Scoring on the source domain", workers
        ).predictions
        held_out = set(train_paths).isdisjoint(sample.path for sample in test.samples)
        scores = SourceDomainScores.from_scores(
            score(test, predictions, detector.classes), images=len(test.samples), held_out=held_out
        ).to_dict()
    recipe = spec.model.supervised.model_dump(mode="json")
    event = {
        "event": "trained",
        "recipe": recipe,
        "seed": spec.seed,
        "images": len(train_paths),
        "data": domain.protocol,
        "score": scores,
    }
    views = load_resized_images(detector, shuffle_for_probe(train_paths, spec.seed)[:MOMENT_IMAGES], 0)
    return Model(
        detector, spec.model.adaptation, (event,), measure_moments(detector, (view for view, _ in views))
    )


def get_cache_path(fingerprint: str) -> Path:
    return get_cache_directory("source-models") / f"{fingerprint}.safetensors"


def get_cached_source_model(config: TrainConfig, source: Domain, hardware: Hardware) -> Model:
    """Trained once, by the first process that needs it. An interrupted training resumes."""
    spec = create_training_spec(config, print_split_summary(source.train()))
    test = source.test()
    fingerprint = spec.compute_fingerprint()
    path = get_cache_path(fingerprint)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print_message("Waiting for another process, which is training this source model.")
        lock.acquire()
    try:
        if path.exists():
            try:
                model = read_model(path)
                print_message(f"Using the cached source model {path}")
                return replace(model, adaptation=spec.model.adaptation)
            except LpldError:
                print_message(f"The cached source model {path} cannot be read, and is trained again.")
        print_message(
            f"Training the source model for {spec.sampler.step_count:,} steps, to be cached as {path}"
        )
        directory = path.with_suffix("")
        directory.mkdir(exist_ok=True)
        detector = train_supervised(spec, config, hardware, directory, fingerprint, RunLoggers(directory))
        test = select_scored_split(test, detector, config.trainer.fast_dev_run)
        save_model(build_supervised_model(spec, source, detector, test, hardware.workers), path)
        shutil.rmtree(directory / "checkpoints")
    finally:
        lock.release()
    return read_model(path)
