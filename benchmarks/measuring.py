"""Runs commands, and measures their duration, memory and time per step."""

import csv
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
LPLD = [sys.executable, "-c", "from lpld.cli.main import main; main()"]
GPU_MEMORY_QUERY = "nvidia-smi --id=0 --query-gpu=memory.used --format=csv,noheader,nounits -lms 100"


@dataclass(frozen=True)
class CommandMeasurement:
    seconds: float
    peak_mb: float  # the resident memory of the largest process
    output: str


@dataclass(frozen=True)
class StepTiming:
    seconds: float  # per step
    data_seconds: float  # the part of it that is spent waiting for the loader
    peak_mb: float


def get_environment() -> dict[str, str]:
    """For a subprocess: this checkout is importable, and W&B is offline."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"WANDB_MODE": "offline", "PYTHONPATH": search_path}


def measure_command(*command: object, expected_status: int = 0) -> CommandMeasurement:
    arguments = [str(argument) for argument in command]
    with tempfile.TemporaryFile("w+") as log:
        start_time = time.perf_counter()
        process = subprocess.Popen(arguments, stdout=log, stderr=log, env=get_environment())
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        log.seek(0)
        output = log.read()
    if os.waitstatus_to_exitcode(status) != expected_status:
        sys.exit(f"{' '.join(arguments)} failed:\n{output}")
    return CommandMeasurement(seconds, usage.ru_maxrss / 1024, output)


def read_metric_values(run_directory: Path, name: str) -> list[float]:
    with (run_directory / "metrics.csv").open(encoding="utf-8") as file:
        return [float(row[name]) for row in csv.DictReader(file) if row.get(name)]


@contextmanager
def sample_gpu_memory() -> Iterator[list[float]]:
    """On exit, the list holds the GPU's memory use in MB above its initial value, ten times per second."""
    samples: list[float] = []
    with subprocess.Popen(GPU_MEMORY_QUERY.split(), stdout=subprocess.PIPE, text=True) as process:
        initial_mb = float(process.stdout.readline())
        try:
            yield samples
        finally:
            process.terminate()
        samples.extend(float(line) - initial_mb for line in process.stdout)


def time_steps(
    round_count: int,
    *overrides: object,
    steps_per_round: int = 1,
    warmup_rounds: int = 1,
    out: Path | None = None,
) -> StepTiming:
    """Run train.py and return the median round. A GPU needs long rounds, since each ends with a sync."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_directory = out or Path(temporary_directory)
        measurement = measure_command(
            sys.executable,
            ROOT / "train.py",
            *overrides,
            f"trainer.max_steps={(warmup_rounds + round_count) * steps_per_round}",
            f"trainer.log_every_n_steps={steps_per_round}",
            "logger=csv",
            "report=false",
            f"out={run_directory}",
        )
        return StepTiming(
            statistics.median(read_metric_values(run_directory, "time/step")[warmup_rounds:]),
            statistics.median(read_metric_values(run_directory, "time/data")[warmup_rounds:]),
            measurement.peak_mb,
        )


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
