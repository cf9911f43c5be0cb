"""Runs every method on pairs of real domains with `model=r18`, and prints the tables of docs/results.md.

    python benchmarks/methods.py --out DIR --pair NAME SOURCE TARGET [--pair …] [--seeds 3] [--jobs 2]

Each run has one thread and a directory under DIR. Repeating the command keeps the finished runs and resumes
the others. `--jobs 0` only prints the existing results.
"""

import argparse
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import ROOT, print_row

from lpld.evaluation.results import RESULTS_FILE, Results, SplitScores, read_results

METHODS = {
    "Mean teacher": "method=mean_teacher",
    "Mean teacher, HPL appended": "method=mean_teacher method.append_hpl=true",
    "IRG": "method=irg",
    "LPLD": "method=lpld",
    "LPLD, HPL appended": "method=lpld method.append_hpl=true",
    "LPLD+": "method=lpld_plus",
    "Oracle": "method=oracle",
}
ABLATIONS = {
    "Without alignment": "method.align=false",
    "Without prototypes": "method.prototypes=false",
    "With HPL and LPL for soft labels": "method.terms.soft_labels=0 method.terms.distillation=0.1",
    "Without flips and scales": "method.vary_geometry=false",
    "With erasing": "method.erase=true",
    "With the paper's EMA": "ema.keep=0.75 ema.updates_per_epoch=1 ema.slowdown=0",
}
SHORT_RUNS = {
    "LPLD+ 1 epoch": "method=lpld_plus trainer.max_epochs=1",
    "LPLD+ 2 epochs": "method=lpld_plus trainer.max_epochs=2",
}
MANY_SAMPLES = "method=lpld method.append_hpl=true model.adaptation.samples=512"
FAST_MODE = {
    "With 512 samples": MANY_SAMPLES,
    "With 512 samples at speed=fast": f"{MANY_SAMPLES} speed=fast",
}
ROWS = (
    METHODS
    | {name: f"method=lpld_plus {change}" for name, change in ABLATIONS.items()}
    | SHORT_RUNS
    | FAST_MODE
)
SINGLE_SEED_ROWS = ("IRG", "Oracle", *ABLATIONS, *SHORT_RUNS)


def run_training(directory: Path, source: str, target: str, row: str, seed: int) -> None:
    command = [
        sys.executable,
        ROOT / "train.py",
        f"dataset.source={source}",
        f"dataset.target={target}",
        "model=r18",
    ]
    command += ["logger=csv", "report=false", "trainer.check_val_every_n_epoch=null", "data.workers=0"]
    command += [*ROWS[row].split(), f"seed={seed}", f"out={directory}"]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".log").open("a") as log:
        process = subprocess.run(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})
    print(f"{directory}: exit status {process.returncode}", file=sys.stderr)


def read_row_results(row_directory: Path, seed_count: int) -> list[Results]:
    directories = (row_directory / str(seed) for seed in range(seed_count))
    return [read_results(directory) for directory in directories if (directory / RESULTS_FILE).exists()]


def format_scores(runs: list[SplitScores]) -> str:
    """11-point / all-point AP50. Over several seeds: the mean ± the standard deviation."""
    if not runs:
        return "not run"
    parts = []
    for values in ([run.ap50 for run in runs], [run.ap50_all_points for run in runs]):
        deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        parts.append(f"{statistics.mean(values):.1f}{deviation}")
    text = " / ".join(parts)
    if len(runs) > 1:
        text += f" ({len(runs)} seeds)"
    if stopped_count := sum(getattr(run, "status", None) == "stopped" for run in runs):
        text += f" ({stopped_count} stopped by the guard)"
    return text


def format_duration(directory: Path) -> str:
    """From the stored source model to the results, interruptions included."""
    if not (directory / RESULTS_FILE).exists():
        return ""
    seconds = (directory / RESULTS_FILE).stat().st_mtime - (directory / "source.safetensors").stat().st_mtime
    return f" in {seconds:.0f} s"


def print_tables(pairs: list[Path], seed_count: int) -> None:
    header = f"\n| | {' | '.join(pair.name for pair in pairs)} |\n{'|---' * (len(pairs) + 1)}|"
    print(header)
    first_runs = [read_row_results(pair / "LPLD+", 1) for pair in pairs]
    print_row(
        "Source model, on the source",
        *(format_scores([run.source_domain for run in runs]) for runs in first_runs),
    )
    print_row("Source model", *(format_scores([run.source for run in runs]) for runs in first_runs))
    for rows, count in ((METHODS, seed_count), (("LPLD+", *ABLATIONS), 1), (FAST_MODE, seed_count)):
        for row in rows:
            print_row(row, *(format_scores(read_row_results(pair / row, count)) for pair in pairs))
        print(header)
    for row in ("LPLD", *SHORT_RUNS):
        cells = [
            format_scores(read_row_results(pair / row, 1)) + format_duration(pair / row / "0")
            for pair in pairs
        ]
        print_row(row, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--pair", nargs=3, action="append", required=True, metavar=("NAME", "SOURCE", "TARGET")
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    pending = []
    for seed in range(options.seeds):
        for row in options.rows:
            for name, source, target in options.pair:
                directory = options.out / name / row / str(seed)
                if (seed == 0 or row not in SINGLE_SEED_ROWS) and not (directory / RESULTS_FILE).exists():
                    pending.append((directory, source, target, row, seed))
    if options.jobs:
        with ThreadPoolExecutor(options.jobs) as pool:
            list(pool.map(lambda arguments: run_training(*arguments), pending))
    print_tables([options.out / name for name, _, _ in options.pair], options.seeds)


if __name__ == "__main__":
    main()
