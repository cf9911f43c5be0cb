"""Construction of the library's configs and models from JSON, which may come from an untrusted file."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from lpld.utils.errors import LpldError

# These can name code or kernels on the Hub.
REMOTE_CODE_KEYS = ("auto_map", "attn_implementation", "experts_implementation", "quantization_config")


@contextmanager
def silence_library() -> Iterator[None]:
    """Hide progress bars and load reports. What matters in the latter becomes an `LpldError`."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()


def _remove_remote_code_keys(config: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _remove_remote_code_keys(value) if isinstance(value, dict) else deepcopy(value)
        for key, value in config.items()
        if not any(name in key for name in REMOTE_CODE_KEYS)
    }


def build_library_config(model_config: dict[str, Any]) -> Any:
    """The config object for the contents of a `config.json`, without network access."""
    model_config = _remove_remote_code_keys(model_config)
    backbone_config = model_config.get("backbone_config")
    backbone_name = (backbone_config or model_config).get("backbone") or ""
    if ":" in backbone_name or "/" in backbone_name:
        raise LpldError(
            f"The model's config names the backbone {backbone_name!r}, which would be downloaded. Load the "
            "model with transformers and call save_pretrained, which stores backbone_config instead."
        )
    if backbone_name and not backbone_config and model_config.get("backbone_kwargs"):
        # Given these legacy keys, the library asks the Hub whether the name is a repository or timm's.
        timm_config = {"model_type": "timm_backbone", "backbone": backbone_name}
        model_config["backbone_config"] = timm_config | model_config["backbone_kwargs"]
    return transformers.CONFIG_MAPPING[model_config["model_type"]].from_dict(model_config)


def find_tied_parameters(model: nn.Module) -> dict[str, str]:
    """Maps each further name of a shared parameter to its first name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    all_names = model.named_parameters(remove_duplicate=False)
    return {alias: names[parameter] for alias, parameter in all_names if alias != names[parameter]}


def build_library_model(model_config: dict[str, Any], tied_parameters: dict[str, str]) -> Any:
    """The library's model in eval mode, with uninitialized weights."""
    with silence_library(), no_init_weights():
        config = build_library_config(model_config)
        model = transformers.AutoModelForObjectDetection.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    # The library ties heads only if a checkpoint's tensors are equal, so the config alone does not tell.
    for alias, name in tied_parameters.items():
        module_name, _, attribute = alias.rpartition(".")
        setattr(model.get_submodule(module_name), attribute, model.get_parameter(name))
    return model.eval()
