"""Box arithmetic, in fp32 whatever the network's precision."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lpld.structures import ImageSize

MAX_LOG_SCALE = math.log(1000 / 16)  # Detectron2's and torchvision's bound on a predicted size


def _get_centers_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    sizes = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sizes, sizes


def _scale_axes(values: Tensor, x: float, y: float) -> Tensor:
    # Python scalars, since a tensor of the two would need a blocking copy to the device.
    return values * x if x == y else torch.stack([values[..., 0] * x, values[..., 1] * y], -1)


def encode_boxes(boxes: Tensor, targets: Tensor, weights: Sequence[float]) -> Tensor:
    """The deltas (..., 4) that move `boxes` onto `targets`."""
    centers, sizes = _get_centers_and_sizes(boxes)
    target_centers, target_sizes = _get_centers_and_sizes(targets)
    offset = (target_centers - centers) / sizes
    log_scale = (target_sizes / sizes).log()
    return torch.cat([_scale_axes(offset, *weights[:2]), _scale_axes(log_scale, *weights[2:])], -1)


def decode_boxes(boxes: Tensor, deltas: Tensor, weights: Sequence[float]) -> Tensor:
    """`boxes` moved by `deltas`, unclipped. The two broadcast."""
    centers, sizes = _get_centers_and_sizes(boxes)
    offset = _scale_axes(deltas[..., :2], 1 / weights[0], 1 / weights[1])
    log_scale = _scale_axes(deltas[..., 2:], 1 / weights[2], 1 / weights[3])
    centers = centers + offset * sizes
    half_sizes = 0.5 * sizes * log_scale.clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def clip_boxes(boxes: Tensor, size: ImageSize) -> Tensor:
    height, width = size
    x1, y1, x2, y2 = boxes.clamp(min=0).unbind(-1)
    return torch.stack(
        [x1.clamp(max=width), y1.clamp(max=height), x2.clamp(max=width), y2.clamp(max=height)], -1
    )


def scale_boxes(boxes: Tensor, size: ImageSize, new_size: ImageSize) -> Tensor:
    """Map boxes from an image of `size` to the same image resized to `new_size`."""
    scale_y = new_size[0] / size[0]
    scale_x = new_size[1] / size[1]
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([x1 * scale_x, y1 * scale_y, x2 * scale_x, y2 * scale_y], -1)


def rescale_boxes(boxes: Tensor, size: ImageSize, new_size: ImageSize) -> Tensor:
    """`scale_boxes`, clipped to `new_size`."""
    return clip_boxes(scale_boxes(boxes, size, new_size), new_size)


def flip_boxes(boxes: Tensor, width: int) -> Tensor:
    """Boxes of an image of `width`, in its mirror image."""
    x1, y1, x2, y2 = boxes.unbind(-1)
    return torch.stack([width - x2, y1, width - x1, y2], -1)


def is_larger_than(boxes: Tensor, side: float) -> Tensor:
    """Mask of the boxes whose width and height both exceed `side`. A box with a NaN fails."""
    return (boxes[..., 2] - boxes[..., 0] > side) & (boxes[..., 3] - boxes[..., 1] > side)


def box_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def pairwise_intersection(first: Tensor, second: Tensor) -> Tensor:
    """(M, 4), (N, 4) → (M, N) areas. Fastest with the longer list second."""
    x1, y1, x2, y2 = second.T.contiguous()
    width = torch.minimum(first[:, 2:3], x2).sub_(torch.maximum(first[:, 0:1], x1)).clamp_(min=0)
    height = torch.minimum(first[:, 3:4], y2).sub_(torch.maximum(first[:, 1:2], y1)).clamp_(min=0)
    return width.mul_(height)


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """(M, 4), (N, 4) → (M, N); zero between empty boxes."""
    intersection = pairwise_intersection(first, second)
    return intersection.div_(
        (box_area(first)[:, None] + box_area(second)).sub_(intersection).clamp_(min=1e-12)
    )
