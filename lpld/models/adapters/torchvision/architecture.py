"""Infers a torchvision detector's architecture from the names and shapes of its tensors."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

BODY = "backbone.body"
# (blocks in layer3, convolutions per block, the first two dimensions of layer1.0.conv2.weight)
RESNETS = {
    (2, 2, 64, 64): "resnet18",
    (6, 2, 64, 64): "resnet34",
    (6, 3, 64, 64): "resnet50",
    (23, 3, 64, 64): "resnet101",
    (36, 3, 64, 64): "resnet152",
    (6, 3, 128, 4): "resnext50_32x4d",
    (23, 3, 256, 8): "resnext101_32x8d",
    (23, 3, 256, 4): "resnext101_64x4d",
    (6, 3, 128, 128): "wide_resnet50_2",
    (23, 3, 128, 128): "wide_resnet101_2",
}
MOBILENETS = {17: "mobilenet_v3_large", 13: "mobilenet_v3_small"}  # by the number of blocks
DEFAULT_ASPECT_RATIOS = [0.5, 1.0, 2.0]
DEFAULT_SIZES = (32, 64, 128, 256, 512)


def _count_indices(tensors: Mapping[str, Tensor], prefix: str) -> int:
    """The number of distinct integers that follow `prefix` in a tensor name."""
    return len({match[1] for name in tensors if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", name))})


def _find_backbone(tensors: Mapping[str, Tensor]) -> str | None:
    convolution = tensors.get(f"{BODY}.layer1.0.conv2.weight")
    if convolution is None:
        return MOBILENETS.get(_count_indices(tensors, f"{BODY}."))
    block_count = _count_indices(tensors, f"{BODY}.layer3.")
    convolution_count = _count_indices(tensors, f"{BODY}.layer1.0.conv")
    return RESNETS.get((block_count, convolution_count, *convolution.shape[:2]))  # type: ignore[arg-type]


def get_default_anchors(kind: str, backbone: str) -> dict[str, Any]:
    """The anchors of the library's builders."""
    if kind == "fcos":
        return {"anchor_sizes": [[size // 4] for size in DEFAULT_SIZES], "aspect_ratios": [1.0]}
    if kind == "retinanet":
        sizes = [[int(size * 2 ** (step / 3)) for step in range(3)] for size in DEFAULT_SIZES]
    elif backbone.startswith("mobilenet"):
        sizes = [list(DEFAULT_SIZES)] * 3
    else:
        sizes = [[size] for size in DEFAULT_SIZES]
    return {"anchor_sizes": sizes, "aspect_ratios": DEFAULT_ASPECT_RATIOS}


def infer_architecture(tensors: Mapping[str, Tensor]) -> dict[str, Any] | None:
    """The fields of `TorchvisionConfig`, with default anchors; None if the backbone is not supported."""
    backbone = _find_backbone(tensors)
    lateral = tensors.get(
        "backbone.fpn.inner_blocks.0.0.weight", tensors.get("backbone.fpn.inner_blocks.0.weight")
    )
    if backbone is None or lateral is None:
        return None
    if any(name.startswith("rpn.") for name in tensors):
        kind = "fasterrcnn"
    else:
        kind = "fcos" if "head.regression_head.bbox_ctrness.weight" in tensors else "retinanet"
    p6 = tensors.get("backbone.fpn.extra_blocks.p6.weight")
    return {
        "kind": kind,
        "backbone": backbone,
        "v2": "head.classification_head.conv.0.1.weight" in tensors
        or "roi_heads.box_head.0.1.weight" in tensors,
        "fpn_channels": len(lateral),
        "fpn_stage_count": _count_indices(tensors, "backbone.fpn.inner_blocks."),
        "p6_channels": None if p6 is None else p6.shape[1],
        **get_default_anchors(kind, backbone),
    }
