"""Tiny transformers detectors with random weights."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from lpld.models.adapters.transformers import import_weights
from lpld.models.adapters.transformers.architectures import ARCHITECTURES
from lpld.models.adapters.transformers.library import silence_library
from lpld.models.model_file import Model
from lpld.models.registry import ImportRequest

KINDS = tuple(ARCHITECTURES)
CLASSES = ("car", "person", "sign")
QUERY_COUNT = 12
CHANNELS = [8, 8, 16, 16]
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": CHANNELS, "out_indices": [2, 3, 4]}


def build_config(kind, classes=CLASSES, **overrides):
    options = {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: index for index, name in enumerate(classes)},
        "d_model": 32,
        "num_queries": QUERY_COUNT,
        "decoder_layers": 2,
        "decoder_ffn_dim": 16,
    }
    if kind == "rf_detr":
        backbone = transformers.RfDetrDinov2Config(
            hidden_size=16,
            num_hidden_layers=2,
            num_attention_heads=2,
            image_size=64,
            patch_size=8,
            num_windows=2,
            out_indices=[1, 2],
        )
        options |= {"group_detr": 2, "c2f_num_blocks": 1}
        options |= {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    else:
        backbone = transformers.ResNetConfig(embedding_size=8, layer_type="basic", **STAGES)
        options |= {"encoder_layers": 1, "encoder_ffn_dim": 16}
        options |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    if kind in ("rt_detr", "rt_detr_v2", "d_fine"):
        backbone = transformers.RTDetrResNetConfig(embedding_size=8, layer_type="basic", **STAGES)
        options |= {"encoder_in_channels": CHANNELS[1:], "encoder_hidden_dim": 16, "num_denoising": 4}
        options |= {"decoder_in_channels": [16] * 3, "freeze_backbone_batch_norms": False}
    return transformers.CONFIG_MAPPING[kind](**{"backbone_config": backbone, **options, **overrides})


def build_processor(kind, **overrides):
    size = {"shortest_edge": 64, "longest_edge": 112}
    if ARCHITECTURES[kind].requires_size_multiple:
        size = {"height": 64, "width": 64 if kind == "rf_detr" else 96}
    return getattr(transformers, ARCHITECTURES[kind].processor_class)(**{"size": size, **overrides})


@torch.no_grad()
def randomize_weights(model):
    """The library's initial weights give all queries nearly the same box and a score near zero."""
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            fan_in = 1 if "query" in name and "embed" in name else parameter[0].numel()
            parameter.normal_(std=fan_in**-0.5)
        elif "class" in name or "score_head" in name:
            parameter.zero_()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.fill_(1)
            module.num_batches_tracked.fill_(1)


def save_tiny_checkpoint(kind, directory, processor=None, **config_overrides):
    """Write a checkpoint with the library alone."""
    with silence_library(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForObjectDetection.from_config(build_config(kind, **config_overrides))
        randomize_weights(model)
        model.save_pretrained(directory)
        (processor or build_processor(kind)).save_pretrained(directory)
    return Path(directory)


@cache
def _import_tiny_model(kind, classes):
    with TemporaryDirectory() as directory:
        return import_weights(ImportRequest(save_tiny_checkpoint(kind, directory, classes=classes)))


def build_tiny_model(kind, classes=CLASSES):
    """A new `Model` of one of `KINDS`, with the same weights at every call."""
    model = _import_tiny_model(kind, tuple(classes))
    return Model(model.detector.clone(), model.adaptation, model.history, model.moments)
