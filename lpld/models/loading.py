"""What `weights=` accepts. The content of a file decides which family reads it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from lpld.data.classes import resolve_class_names
from lpld.data.text import read_bytes
from lpld.models.checkpoint import list_config_paths, read_checkpoint
from lpld.models.class_names import fit_class_names
from lpld.models.export import read_intensity_range
from lpld.models.hub import HUB_SCHEME, HubLocation
from lpld.models.model_file import Model, is_model_file, read_model
from lpld.models.recognition import get_checkpoint_family
from lpld.models.registry import ImportRequest, get_family
from lpld.models.serialization import detect_file_format, list_pickled_globals
from lpld.utils.console import print_message
from lpld.utils.errors import LpldError
from lpld.utils.files import MODEL_FILE

TRANSFORMERS_CONFIG = "config.json"
TRANSFORMERS_WEIGHTS = (MODEL_FILE, "pytorch_model.bin")
TRANSFORMERS_PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
MAX_CONFIG_BYTES = 16 * 2**20
WEIGHTS_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt", ".safetensors")


def load_model(
    weights: str | Path,
    config: str | Path | None = None,
    classes: str | Sequence[str] | None = None,
    weights_key: str | None = None,
) -> Model:
    """Load a model of lpld, Detectron2, torchvision, transformers or Ultralytics.

    Args:
        weights: A file, a run's or a transformers model's directory, or `hf://OWNER/NAME[@REVISION][/FILE]`.
        config: The settings that another framework's checkpoint does not store.
        classes: The class names, in the order of training. They replace any that the weights store.
        weights_key: Which detector of a checkpoint that holds several; by default the teacher or EMA.
    """
    class_names = None if classes is None else resolve_class_names(classes)
    location = HubLocation.from_url(str(weights)) if str(weights).startswith(HUB_SCHEME) else None
    path = _download_weights(location) if location else _find_weights(Path(weights).expanduser())
    request = ImportRequest(path, Path(config).expanduser() if config else None, class_names, weights_key)
    if is_model_file(path):
        return _load_model_file(request)

    family, request = _route_request(request, location)
    model = get_family(family).import_weights(request)
    detector = model.detector.eval()
    detector.intensity_range = read_intensity_range(request.path)
    assumptions = model.history[-1].get("assumed", []) if model.history else []
    heading = (
        f"{weights if location else request.path.name} is {detector.name}, for {len(model.classes)} classes."
    )
    print_message("\n  ".join([f"{heading} Assumed:", *assumptions]) if assumptions else heading)
    return model


def _find_weights(path: Path) -> Path:
    """The weights file that `path` stands for."""
    if path.name == TRANSFORMERS_CONFIG and path.is_file():
        path = path.parent
    if not path.is_dir():
        return path
    for name in TRANSFORMERS_WEIGHTS:
        if (path / name).exists():
            return path / name
    files = [*path.glob("*"), *path.glob("weights/*")]  # Ultralytics writes weights/best.pt
    choices = [f"weights={file}" for file in sorted(files) if file.suffix in WEIGHTS_SUFFIXES]
    remedy = (
        f"Name a file: {' or '.join(choices[-3:])}" if choices else "Give a weights file or a finished run"
    )
    raise LpldError(f"{path}: has no {MODEL_FILE}. {remedy}.")


def _download_weights(location: HubLocation) -> Path:
    """Download the weights, and for a transformers model its configs, into one directory."""
    filenames = [location.filename] if location.filename else TRANSFORMERS_WEIGHTS
    path = location.download_first(filenames)
    if path is None:
        raise LpldError(
            f"{location.url}: the repository has no {' or '.join(filenames)}. "
            f"Name one of its files: hf://{location.repository}/FILE."
        )
    if path.name in TRANSFORMERS_WEIGHTS and not is_model_file(path):
        directory = PurePosixPath(location.filename or "").parent
        if location.download_first([str(directory / TRANSFORMERS_CONFIG)]):
            location.download_first(str(directory / name) for name in TRANSFORMERS_PROCESSOR_CONFIGS)
    return path


def _load_model_file(request: ImportRequest) -> Model:
    for key, value in (("weights_config", request.config_path), ("weights_key", request.weights_key)):
        if value is not None:
            raise LpldError(
                f"{request.path}: is an lpld model file, with one model and its config. Leave {key}= out."
            )
    model = read_model(request.path)
    if request.classes:
        model.detector.classes = fit_class_names(request.classes, len(model.classes), request.path)
    return model


def _route_request(request: ImportRequest, location: HubLocation | None) -> tuple[str, ImportRequest]:
    """The family that reads another framework's weights, and the request in the form that it expects."""
    path = request.path
    detect_file_format(path)
    if path.name in TRANSFORMERS_WEIGHTS and _is_transformers_config(path.with_name(TRANSFORMERS_CONFIG)):
        return "transformers", replace(request, path=path.parent)
    if any(name.startswith("ultralytics.nn.") for name in list_pickled_globals(path)):
        return "ultralytics", request
    checkpoint = read_checkpoint(path, request.weights_key)
    if location and location.filename and not request.config_path and checkpoint.is_detectron2:
        location.download_first(map(str, list_config_paths(PurePosixPath(location.filename))))
    return get_checkpoint_family(path, checkpoint.tensors), replace(request, checkpoint=checkpoint)


def _is_transformers_config(path: Path) -> bool:
    return path.is_file() and b'"model_type"' in read_bytes(path, MAX_CONFIG_BYTES)
