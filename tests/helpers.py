import csv
import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A narrow demo model, trained on the demo's clear scenes and saved in format version 1. Never replace it.
STORED_MODEL = ROOT / "tests/fixtures/model-v1.safetensors"


def read_results(directory):
    return json.loads((directory / "results.json").read_text(encoding="utf-8"))


def read_metric(directory, name):
    """A column of metrics.csv as (step, value) pairs."""
    with (directory / "metrics.csv").open(encoding="utf-8") as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file) if row.get(name)]


def read_weights(path):
    """The state dict of a model file, or of a run directory's model."""
    from lpld.models.model_file import read_model

    return read_model(path / "model.safetensors" if path.is_dir() else path).detector.state_dict()


def have_identical_weights(first_path, second_path):
    first, second = read_weights(first_path), read_weights(second_path)
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def start_process(*arguments, script="train.py"):
    command = [sys.executable, str(ROOT / script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
