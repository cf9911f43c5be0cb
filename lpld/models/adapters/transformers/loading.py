"""Import of a directory that transformers' `save_pretrained` wrote."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from lpld.models.adapters.transformers.architectures import ARCHITECTURES
from lpld.models.adapters.transformers.detector import TransformersDetector
from lpld.models.adapters.transformers.library import (
    build_library_config,
    find_tied_parameters,
    silence_library,
)
from lpld.models.adapters.transformers.preprocessing import get_pad_size, get_size_dict
from lpld.models.class_names import COCO_ID_COUNT, UNUSED_COCO_IDS
from lpld.models.model_file import Model
from lpld.models.norm_statistics import Moments, get_stored_moments
from lpld.models.registry import ImportRequest
from lpld.utils.errors import LpldError

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"


def get_class_names(id2label: Mapping[str, str]) -> tuple[str, ...]:
    """A unique name for each logit. Logits that were never trained are named `unused INDEX`."""
    labels = [id2label[key] for key in sorted(id2label, key=int)]
    # Some checkpoints name COCO's ids without annotations nevertheless, e.g. 26 is "hat".
    is_coco = len(labels) == COCO_ID_COUNT + 1 and (labels[1], labels[-1]) == ("person", "toothbrush")
    counts = Counter(labels)
    names = []
    for index, label in enumerate(labels):
        if label == "N/A" or (is_coco and index in (0, *UNUSED_COCO_IDS)):
            names.append(f"unused {index}")
        else:
            names.append(label if counts[label] == 1 else f"{label} {index}")
    return tuple(names)


def _read_config(directory: Path) -> dict[str, Any]:
    path = directory / CONFIG_FILE
    try:
        config = json.loads(path.read_bytes())
        model_type = config["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LpldError(
            f"{path}: cannot read model_type ({error!r}). Give a directory that save_pretrained wrote."
        ) from error
    if model_type not in ARCHITECTURES:
        raise LpldError(
            f"{path}: model_type={model_type} is not supported, and lpld runs no remote code. "
            f"Use a detector of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return config


def _load_library_model(directory: Path) -> Any:
    config = _read_config(directory)
    try:
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            directory,
            config=build_library_config(config),
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below, by name
        )
    except Exception as error:  # the library passes on the errors of json, safetensors, pickle and timm
        raise LpldError(
            f"{directory}: transformers cannot load this model ({error}). "
            "If a file is missing or truncated, save or download it again."
        ) from error
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    if invalid := sorted({*report["missing_keys"], *mismatched}):
        raise LpldError(
            f"{directory}: {len(invalid)} tensors that {CONFIG_FILE} requires are missing or have another "
            f"shape, such as {invalid[0]}. Give a trained object detection model with its original config."
        )
    return model


def _load_processor(directory: Path, model_config: Any) -> tuple[Any, list[str]]:
    """The image processor, and what had to be assumed about it."""
    processor_class = getattr(transformers, ARCHITECTURES[model_config.model_type].processor_class)
    if (directory / PROCESSOR_FILE).exists() or (directory / "processor_config.json").exists():
        try:
            return processor_class.from_pretrained(directory, local_files_only=True), []
        except (OSError, ValueError, TypeError) as error:
            raise LpldError(
                f"{directory / PROCESSOR_FILE}: cannot be read ({error}). Save the image processor again."
            ) from error
    processor = processor_class()
    if model_config.model_type == "rf_detr":  # its processor's default size does not fit the backbone
        side = model_config.backbone_config.image_size
        processor = processor_class(size={"height": side, "width": side})
    size = get_size_dict(processor.size)
    return processor, [f"{PROCESSOR_FILE} is missing: {processor_class.__name__}'s defaults, size {size}"]


def _check_input_size(detector: TransformersDetector, directory: Path) -> None:
    if not detector.processor.do_resize:
        raise LpldError(
            f"{directory / PROCESSOR_FILE}: do_resize is false, so the input size is unknown. "
            "Set do_resize to true and size to the size used in training."
        )
    size = get_pad_size(detector.processor) or get_size_dict(detector.processor.size)
    multiple = detector.resize.size_multiple
    if multiple > 1 and ("height" not in size or size["height"] % multiple or size["width"] % multiple):
        raise LpldError(
            f"{directory / PROCESSOR_FILE}: this {detector.name} needs a height and a width that are "
            f"multiples of {multiple}, but the size is {size}. Set size or pad_size accordingly."
        )


def _get_source_moments(detector: TransformersDetector) -> Moments:
    """Only BatchNorm that was live in training has the source's statistics. Frozen layers have ImageNet's."""
    layers = detector.get_norm_layers().values()
    is_live = all(getattr(layer, "num_batches_tracked", 0) > 0 for layer in layers)
    return get_stored_moments(detector) if is_live else {}


def import_weights(request: ImportRequest) -> Model:
    directory = request.path
    for key, value in (("weights_config", request.config_path), ("weights_key", request.weights_key)):
        if value is not None:
            raise LpldError(f"{directory}: holds one transformers model with its config. Remove {key}=.")
    with silence_library():
        model = _load_library_model(directory)
        processor, assumed = _load_processor(directory, model.config)
    model_config = json.loads(model.config.to_json_string(use_diff=False))
    model_config.pop("_name_or_path", None)
    classes = request.classes or get_class_names(model_config["id2label"])
    if len(classes) != model.config.num_labels:
        raise LpldError(
            f"{directory}: has {model.config.num_labels} labels, but classes= names {len(classes)}. Name all "
            "of them in the order of id2label, or use keep_classes= to select some."
        )

    config = {
        "model": model_config,
        "processor": json.loads(processor.to_json_string()),
        "tied_parameters": find_tied_parameters(model),
    }
    detector = TransformersDetector(config, classes).eval()
    _check_input_size(detector, directory)
    detector.model.load_state_dict(model.state_dict())
    history = ({"event": "imported", "assumed": assumed},)
    return Model(detector, detector.architecture.recipe, history, _get_source_moments(detector))
