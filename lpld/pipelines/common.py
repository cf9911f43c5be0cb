"""Loading the configured model onto the configured hardware."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lpld.config.base import resolve_auto
from lpld.config.commands import RuntimeConfig
from lpld.data.classes import canonicalize_class_name, is_placeholder, match_classes, resolve_class_names
from lpld.data.images import estimate_intensity_range
from lpld.engine.hardware import Hardware, select_hardware
from lpld.models.base import Detector
from lpld.models.loading import load_model
from lpld.models.model_file import Model
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError


def resolve_hardware(config: RuntimeConfig) -> Hardware:
    hardware = select_hardware(config.trainer.accelerator, config.precision, config.data.workers)
    gpu_shortcuts = resolve_auto(config.gpu_shortcuts, False)  # see "What has run on a GPU" in docs/speed.md
    return replace(hardware, compile=config.compile, gpu_shortcuts=gpu_shortcuts)


def load_configured_model(config: RuntimeConfig, model: Model | None = None) -> Model:
    """The model of `weights=`, or `model`, with `data.short_side` and `keep_classes` applied to a copy."""
    if model is None:
        assert config.weights is not None
        model = load_model(config.weights, config.weights_config, config.classes, config.weights_key)
    detector = model.detector
    if config.speed == "fast" and not detector.supports_fast_mode:
        raise LpldError(f"speed=fast: has no effect on {detector.name}. Omit it.")
    if config.data.short_side != "auto":
        detector = detector.with_short_side(config.data.short_side)
    if config.keep_classes is not None:
        detector = detector.clone()
        detector.kept_classes = _find_class_indices(
            resolve_class_names(config.keep_classes), detector.classes
        )
    return replace(model, detector=detector)


def _find_class_indices(names: Sequence[str], classes: Sequence[str]) -> tuple[int, ...]:
    known = set(map(canonicalize_class_name, classes))
    if unknown := [name for name in names if canonicalize_class_name(name) not in known]:
        choices = ", ".join(name for name in classes if not is_placeholder(name))
        raise LpldError(f"keep_classes: the model has no class {unknown[0]!r}. Choose from: {choices}.")
    return tuple(sorted(index for index in match_classes(names, classes) if index is not None))


def fit_intensity_range(detector: Detector, images: Sequence[Path]) -> Detector:
    """`detector`, or a copy of it with the intensity range of `images` if they have more than 8 bits."""
    intensity_range = estimate_intensity_range(images)
    if intensity_range is None:
        return detector
    print_message("Raw pixel values from {:g} to {:g} are mapped to 0–255.".format(*intensity_range))
    detector = detector.clone()
    detector.intensity_range = intensity_range
    return detector


def load_detector(
    config: RuntimeConfig, hardware: Hardware, images: Sequence[Path], model: Model | None = None
) -> Detector:
    """A detector for inference on `images`. A stored intensity range takes precedence over theirs."""
    detector = load_configured_model(config, model).detector
    if detector.intensity_range is None:
        detector = fit_intensity_range(detector, images)
    return hardware.prepare_detector(detector.eval().requires_grad_(False))
