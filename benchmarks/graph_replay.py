"""The fraction of adaptation steps that replay CUDA graphs, from the image sizes alone. Needs no GPU.

    python benchmarks/graph_replay.py --target DATASET

A step counts if both the teacher and the student replay a graph that an earlier step has captured. LPLD's
number of LPL is also part of the student's key. It is drawn uniformly from 0 to --max-lpl.
"""

import argparse
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
from measuring import print_header, print_row

from lpld.config.model import AdaptationRecipe
from lpld.data.images import read_header
from lpld.models.optimizations.cuda.faster_rcnn import (
    COARSE_PADDING,
    ROI_COUNT_DIVISOR,
    select_capture_policy,
)
from lpld.models.optimizations.cuda.graphs import CapturePolicy
from lpld.resizing import ShortestEdgeResize


def simulate_cache(keys: Sequence[Hashable], policy: CapturePolicy) -> tuple[np.ndarray, int]:
    """The mask of the calls that replay an existing graph, and the final number of graphs."""
    call_counts: Counter[Hashable] = Counter()
    captured = set()
    is_replay = []
    for key in keys:
        is_replay.append(key in captured)
        call_counts[key] += 1
        if call_counts[key] >= policy.capture_at_call and len(captured) < policy.max_graphs:
            captured.add(key)
    return np.array(is_replay), len(captured)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--target", type=Path, required=True, help="a dataset in the VOC layout")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--max-lpl", type=int, default=96)
    options = parser.parse_args()
    image_ids = (options.target / "ImageSets/Main/train.txt").read_text(encoding="utf-8").split()
    sizes = [read_header(options.target / f"JPEGImages/{name}.jpg").upright_size for name in image_ids]
    resize = ShortestEdgeResize(600, 1333)

    def compute_padded_size(index: int, scale: float, divisor: int) -> tuple[int, ...]:
        width, height = sizes[index]
        return tuple(math.ceil(side / divisor) for side in resize.compute_size(height, width, scale))

    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(len(sizes)) for _ in range(options.epochs)])
    ones = np.ones(len(order))
    roi_buckets = np.ceil(rng.integers(options.max_lpl + 1, size=len(order)).clip(min=1) / ROI_COUNT_DIVISOR)
    scales = np.exp(rng.uniform(*np.log(AdaptationRecipe().scale_range), size=len(order)))

    print_header("Method", "`pixels.pad_to`", "Teacher graphs", "Student graphs", "Steps that replay")
    for method, student_scales, buckets in (("lpld", ones, roi_buckets), ("lpld_plus", scales, ones)):
        for divisor in (1, COARSE_PADDING):
            policy = select_capture_policy(divisor)
            teacher_keys = [compute_padded_size(index, 1, divisor) for index in order]
            teacher_replays, teacher_count = simulate_cache(teacher_keys, policy)
            steps = zip(order, student_scales, buckets, strict=True)
            student_keys = [
                (compute_padded_size(index, scale, divisor), bucket) for index, scale, bucket in steps
            ]
            student_replays, student_count = simulate_cache(student_keys, policy)
            fraction = (teacher_replays & student_replays).mean()
            print_row(f"`{method}`", divisor, teacher_count, student_count, f"{fraction:.1%}")


if __name__ == "__main__":
    main()
