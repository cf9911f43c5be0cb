"""Endurance checks: resuming after random kills, and memory over many steps.

python benchmarks/endurance.py kills weights=FILE [key=value …]
python benchmarks/endurance.py memory weights=FILE [key=value …]

The overrides go to train.py, so the data is the demo's unless they say otherwise. `memory` needs Linux.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import ROOT, measure_command, print_row, read_metric_values


def start_training(*overrides: str) -> subprocess.Popen:
    command = [sys.executable, ROOT / "train.py", *overrides]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def get_latest_step(run: Path) -> int:
    return max((int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/*.ckpt")), default=0)


def check_kills(overrides: list[str], directory: Path, count: int) -> None:
    """Each kill falls at a random moment of the steps and saves that follow the first new checkpoint."""
    steps_per_epoch = 4
    run = directory / "killed"
    rng = random.Random(0)
    overrides = [
        *overrides,
        f"trainer.max_steps={5 * count}",
        f"trainer.limit_train_batches={steps_per_epoch}",
    ]
    overrides += ["checkpoint.every_n_steps=1", "trainer.check_val_every_n_epoch=null", "guard.images=8"]
    measure_command(sys.executable, ROOT / "train.py", *overrides, f"out={directory / 'uninterrupted'}")
    arguments = [*overrides, f"out={run}"]
    while_saving = on_last_batch = 0
    for _ in range(count):
        reached = get_latest_step(run)
        process = start_training(*arguments)
        while get_latest_step(run) == reached:
            if process.poll() is not None:
                sys.exit(f"The run ended with status {process.returncode} before it could be killed.")
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.3))
        process.kill()
        process.wait()
        while_saving += any(run.glob("checkpoints/.*.partial"))
        on_last_batch += get_latest_step(run) % steps_per_epoch == steps_per_epoch - 1
        arguments = [f"resume={run}"]
    measure_command(sys.executable, ROOT / "train.py", *arguments)
    is_identical = (
        len({(path / "model.safetensors").read_bytes() for path in (run, directory / "uninterrupted")}) == 1
    )
    print(f"{count} kills, {while_saving} while saving and {on_last_batch} on an epoch's last batch.")
    print("The model files are identical." if is_identical else "The model files DIFFER.")
    sys.exit(not is_identical)


def print_memory(overrides: list[str], directory: Path, steps: int) -> None:
    process = start_training(*overrides, f"trainer.max_steps={steps}", f"out={directory}")
    due = steps // 10
    print("| Step | Resident memory |\n|---|---|")
    while process.poll() is None:
        step = (
            max(read_metric_values(directory, "step"), default=0)
            if (directory / "metrics.csv").exists()
            else 0
        )
        if step >= due:
            resident = Path(f"/proc/{process.pid}/status").read_text().partition("VmRSS:")[2].split()[0]
            print_row(int(step), f"{int(resident) >> 10} MB")
            due += steps // 10
        time.sleep(1)
    sys.exit(process.returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["kills", "memory"])
    parser.add_argument("overrides", nargs="+")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=5000)
    options = parser.parse_args()
    overrides = [*options.overrides, "logger=csv"]
    with tempfile.TemporaryDirectory() as directory:
        if options.check == "kills":
            check_kills(overrides, Path(directory), options.kills)
        else:
            print_memory(overrides, Path(directory), options.steps)


if __name__ == "__main__":
    main()
