"""Interrupted runs of earlier releases. fixtures/run-v2.json was written by commit b8bdba4."""

import json
import shutil

import pytest
import torch

from lpld.pipelines.protocol import compute_listing_fingerprint
from tests.helpers import ROOT, STORED_MODEL, have_identical_weights, read_metric


def rename_to_trunk(tensors):
    return {name.replace("backbone.", "trunk."): tensor for name, tensor in tensors.items()}


def convert_checkpoint_to_version_1(path):
    state = torch.load(path)
    guard = state["callbacks"]["CollapseGuard"]
    checkups = [
        {"images": item["image_count"], "per_class": item["hpl"], "kept": sum(item["retained"])}
        for item in guard["history"]
    ]
    old_guard = {name: guard[name] for name in ("source_hpl", "healthy_step", "doubt", "stop_reason")}
    old_guard |= {"checkups": checkups, "healthy_teacher": rename_to_trunk(guard["healthy_teacher"])}
    old_state = {name: state[name] for name in ("run_id", "step", "optimizer")} | {
        "format_version": 1,
        "module": rename_to_trunk(state["module"]),
        "callbacks": {"StepLog": state["callbacks"]["MetricsLogger"], "CollapseGuard": old_guard},
    }
    torch.save(old_state, path)


@pytest.mark.parametrize("version", [1, 2])
def test_old_interrupted_run_resumes_exactly(
    run_cli, run_until_signal, short_run_arguments, foggy, tmp_path, capsys, version
):
    arguments = [*short_run_arguments, "method.append_hpl=true"]  # as every method did then
    directory = tmp_path / "old"
    assert run_cli("train", *arguments, f"out={tmp_path / 'whole'}") == 0
    run_until_signal(8, *arguments, f"out={directory}")

    convert_checkpoint_to_version_1(directory / "checkpoints/step-000000008.ckpt")
    shutil.copy(STORED_MODEL, directory / "source.safetensors")
    (directory / "images.json").unlink()
    run = json.loads((ROOT / "tests/fixtures/run-v2.json").read_text())
    run["id"] = json.loads((directory / "run.json").read_text())["id"]
    run["data"] = compute_listing_fingerprint(sorted(foggy.glob("JPEGImages/train*")))
    settings = run["settings"]
    settings["dataset"]["target"] = str(foggy)
    settings["precision"] = "fp32"
    if version == 1:
        run["format_version"] = 1
        settings["method"] = {"name": "lpld", "terms": {"distillation": 0.1}, "ignore_above": 0.3}
        settings["ema"] = {"keep": 0.75, "every_n_steps": None}
    (directory / "run.json").write_text(json.dumps(run))

    assert run_cli("train", f"resume={directory}", "trainer.accelerator=cpu") == 0
    assert have_identical_weights(directory, tmp_path / "whole")
    assert read_metric(directory, "health/hpl") == read_metric(tmp_path / "whole", "health/hpl")
    assert ("method.ignore_above=0.3" in capsys.readouterr().out) == (version == 1)
    assert run_cli("report", f"runs={directory}", f"out={tmp_path / 'report'}") == 0
