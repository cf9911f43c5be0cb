"""Greedy NMS as one Triton kernel. Its output has a fixed size, so the host need not synchronize."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK_SIZE = 128  # boxes per iteration


@triton.jit
def _load_boxes(table: tl.tensor, indices: tl.tensor, mask: tl.tensor, box_count: tl.tensor) -> tl.tuple:
    """x1, y1, x2, y2 and group, from a table (5, box_count). A masked box is empty and overlaps nothing."""
    return (
        tl.load(table + indices, mask, 0),
        tl.load(table + indices + box_count, mask, 0),
        tl.load(table + indices + 2 * box_count, mask, 0),
        tl.load(table + indices + 3 * box_count, mask, 0),
        tl.load(table + indices + 4 * box_count, mask, 0),
    )


@triton.jit
def _find_overlaps(first: tl.tuple, second: tl.tuple, iou_threshold: tl.tensor) -> tl.tensor:
    """For each pair of boxes, whether they are in one group and their IoU exceeds the threshold."""
    x1, y1, x2, y2, group = first
    u1, v1, u2, v2, other_group = second
    width = tl.minimum(x2[:, None], u2[None, :]) - tl.maximum(x1[:, None], u1[None, :])
    height = tl.minimum(y2[:, None], v2[None, :]) - tl.maximum(y1[:, None], v1[None, :])
    intersection = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
    union = ((x2 - x1) * (y2 - y1))[:, None] + ((u2 - u1) * (v2 - v1))[None, :] - intersection
    return (intersection > iou_threshold * union) & (group[:, None] == other_group[None, :])


@triton.jit(do_not_specialize=["box_count", "max_count"])
def _suppress_boxes(
    table: tl.tensor,
    valid_count: tl.tensor,
    kept_table: tl.tensor,
    kept_indices: tl.tensor,
    box_count: tl.tensor,
    max_count: tl.tensor,
    iou_threshold: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    end = tl.load(valid_count)
    start = 0
    kept_count = 0
    while (start < end) & (kept_count < max_count):
        indices = start + offsets
        boxes = _load_boxes(table, indices, indices < end, box_count)
        overlaps_kept = tl.zeros([BLOCK, BLOCK], tl.int1)
        kept_start = 0
        while kept_start < kept_count:
            kept_rows = kept_start + offsets
            kept_boxes = _load_boxes(kept_table, kept_rows, kept_rows < kept_count, max_count)
            overlaps_kept |= _find_overlaps(boxes, kept_boxes, iou_threshold)
            kept_start += BLOCK
        is_eligible = (indices < end) & (tl.max(overlaps_kept.to(tl.int32), 1) == 0)

        # Within the block, a box is kept if no better kept box overlaps it: a fixed-point iteration.
        overlaps_better = _find_overlaps(boxes, boxes, iou_threshold) & (offsets[None, :] < offsets[:, None])
        is_kept = is_eligible
        change_count = 1
        while change_count > 0:
            updated = is_eligible & (tl.max((overlaps_better & is_kept[None, :]).to(tl.int32), 1) == 0)
            change_count = tl.sum((updated != is_kept).to(tl.int32))
            is_kept = updated

        positions = kept_count + tl.cumsum(is_kept.to(tl.int32), 0) - 1
        is_stored = is_kept & (positions < max_count)
        tl.store(kept_indices + positions, indices, is_stored)
        for column in tl.static_range(5):
            tl.store(kept_table + positions + column * max_count, boxes[column], is_stored)
        tl.debug_barrier()  # the next iteration reads what other threads have just stored
        start += BLOCK
        kept_count += tl.sum(is_kept.to(tl.int32))


def compute_greedy_nms(
    boxes: Tensor, groups: Tensor, valid_count: Tensor, iou_threshold: float, max_count: int
) -> Tensor:
    """NMS of the first `valid_count` of `boxes`, which are sorted by score: `max_count` indices, or -1."""
    table = torch.cat([boxes.T, groups[None].float()]).contiguous()
    kept_table = table.new_empty(5, max_count)
    kept_indices = torch.full((max_count,), -1, device=boxes.device)
    arguments = (table, valid_count, kept_table, kept_indices, len(boxes), max_count, iou_threshold)
    with torch.cuda.device_of(boxes):
        _suppress_boxes[(1,)](*arguments, BLOCK_SIZE, num_warps=16)
    return kept_indices
