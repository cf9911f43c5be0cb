"""The profile of an adaptation step: by operation on a CPU, and by kernel on a GPU.

    python benchmarks/step_profile.py dataset=custom dataset.target=IMAGES weights=FILE trainer.max_steps=4

The arguments are train.py's. The first half of the steps warms up.
"""

import sys
import tempfile
from collections import Counter
from unittest.mock import patch

import torch
from measuring import print_header, print_row
from torch.profiler import ProfilerActivity, profile

from lpld.cli.main import run_command
from lpld.engine.mean_teacher import MeanTeacherModule

ROW_COUNT = 20


def profile_training(overrides: list[str]) -> Counter[str]:
    """Each operation's mean time per step, in microseconds."""
    microseconds: Counter[str] = Counter()
    training_step = MeanTeacherModule.training_step

    def profile_step(module: MeanTeacherModule, batch: list) -> dict:
        step_count = module.progress.sampler.step_count
        warmup_count = step_count // 2
        if module.progress.step < warmup_count:
            return training_step(module, batch)
        is_gpu = module.device.type == "cuda"
        with profile(activities=[ProfilerActivity.CUDA if is_gpu else ProfilerActivity.CPU]) as profiler:
            metrics = training_step(module, batch)
            if is_gpu:
                torch.cuda.synchronize()
        for event in profiler.key_averages():
            duration = event.self_device_time_total if is_gpu else event.self_cpu_time_total
            microseconds[event.key] += duration / (step_count - warmup_count)
        return metrics

    with tempfile.TemporaryDirectory() as out, patch.object(MeanTeacherModule, "training_step", profile_step):
        try:
            run_command(
                "train", [*overrides, "logger=csv", "report=false", "guard.enabled=false", f"out={out}"]
            )
        except SystemExit as system_exit:
            if system_exit.code:
                raise
    return microseconds


def main() -> None:
    microseconds = profile_training(sys.argv[1:])
    total = microseconds.total()
    print_header("Operation", "ms per step", "Fraction")
    for name, duration in [("All", total), *microseconds.most_common(ROW_COUNT)]:
        print_row(name[:100], f"{duration / 1000:.2f}", f"{duration / total:.1%}")


if __name__ == "__main__":
    main()
