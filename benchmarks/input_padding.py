"""AP50 of a Faster R-CNN without and with `pixels.pad_to=64`. Needs no GPU.

    python benchmarks/input_padding.py --weights FILE --target DATASET [--seeds 3] [KEY=VALUE ...]

With --seeds, both variants are also adapted by LPLD.
"""

import argparse
import json
import math
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from measuring import LPLD, measure_command, print_header, print_row

from lpld.models.loading import load_model
from lpld.models.model_file import save_model
from lpld.models.optimizations.cuda.faster_rcnn import COARSE_PADDING


def compute_ap50(command: str, out: Path, *overrides: str) -> tuple[float, float]:
    """The 11-point and the all-point AP50."""
    measure_command(*LPLD, command, *overrides, f"out={out}")
    results = json.loads((out / "results.json").read_text(encoding="utf-8"))
    return results["ap50"], results["ap50_all_points"]


def format_scores(scores: list[tuple[float, float]]) -> str:
    return " / ".join(f"{statistics.fmean(column):.1f}" for column in zip(*scores, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--weights", required=True)
    parser.add_argument("--target", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=0)
    options = parser.parse_args()
    model = load_model(options.weights)
    print_header("11-point / all-point AP50", "Source model", f"LPLD, mean of {options.seeds} seed(s)")
    for divisor in (1, COARSE_PADDING):
        config = model.detector.get_config()
        config["pixels"]["pad_to"] = math.lcm(config["pixels"]["pad_to"], divisor)
        with tempfile.TemporaryDirectory() as directory:
            weights = Path(directory, "padded.safetensors")
            save_model(replace(model, detector=model.detector.clone(config)), weights)
            overrides = [f"weights={weights}", "dataset=custom", f"dataset.target={options.target}"]
            overrides += options.overrides
            source_scores = compute_ap50("evaluate", Path(directory, "source"), *overrides)
            overrides += ["method=lpld", "logger=csv", "report=false", "trainer.check_val_every_n_epoch=null"]
            adapted_scores = [
                compute_ap50("train", Path(directory, str(seed)), *overrides, f"seed={seed}")
                for seed in range(options.seeds)
            ]
        print_row(
            f"Padded to multiples of {divisor}", format_scores([source_scores]), format_scores(adapted_scores)
        )


if __name__ == "__main__":
    main()
