import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image

from lpld.config.training import TrainConfig
from lpld.data.sampler import ResumableBatchSampler
from lpld.engine.launch import launch
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.pipelines.adapt import run_adaptation
from lpld.utils import distributed
from tests.helpers import ROOT, STORED_MODEL, have_identical_weights, read_results, read_weights


def adapt_and_gather(config):
    """Runs on each rank, and returns every rank's teacher and HPL counts."""
    training_step, modules, counts = MeanTeacherModule.training_step, [], []

    def record_step(module, batch):
        metrics = training_step(module, batch)
        modules.append(module)
        counts.append(metrics["pseudo_labels/hpl"])
        return metrics

    MeanTeacherModule.training_step = record_step
    run_adaptation(config)
    teacher = {name: value.numpy() for name, value in modules[0].teacher.state_dict().items()}
    return distributed.all_gather((teacher, counts))


def test_two_ranks_stay_in_sync_and_score_like_one(run_cli, foggy, tmp_path, capfd):
    target = shutil.copytree(foggy, tmp_path / "target")
    names = sorted((target / "ImageSets/Main/train.txt").read_text().split())
    for (index,) in ResumableBatchSampler(len(names), 1, 2, seed=0, epochs=1).iterate_steps(0, rank=1):
        Image.new("RGB", (256, 128), "gray").save(target / "JPEGImages" / f"{names[index.image]}.jpg")
    config = TrainConfig(
        out=tmp_path / "run",
        weights=str(STORED_MODEL),
        dataset={"name": "custom", "target": target},
        trainer={"accelerator": "cpu", "devices": 2, "max_epochs": 1},
        logger={"wandb": False},
        precision="fp32",
        report=False,
    )

    (first_teacher, first_counts), (second_teacher, second_counts) = launch(adapt_and_gather, config)

    assert sum(first_counts) > 0
    assert second_counts == [0, 0, 0]
    assert "Warning" not in capfd.readouterr().err
    for name, delivered in read_weights(tmp_path / "run").items():
        assert delivered.equal(torch.tensor(first_teacher[name]))
        assert delivered.equal(torch.tensor(second_teacher[name]))
    assert not have_identical_weights(tmp_path / "run", STORED_MODEL)

    arguments = [
        f"dataset.target={target}",
        f"weights={tmp_path / 'run'}",
        "trainer.accelerator=cpu",
        "precision=fp32",
    ]
    assert run_cli("evaluate", *arguments, f"out={tmp_path / 'single'}") == 0
    expected, actual = read_results(tmp_path / "single"), read_results(tmp_path / "run")
    assert (actual["per_class"], actual["coco"]) == (expected["per_class"], expected["coco"])
    assert actual["protocol"]["images"] == 7
    predictions = [
        json.loads((tmp_path / name / "predictions.json").read_text()) for name in ("single", "run")
    ]
    assert predictions[0] == predictions[1]


def test_torchrun_trains_source_model_on_two_ranks(clear, tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [f"dataset.source={clear}", "model=demo", "model.backbone.imagenet=null", "method=source"]
    arguments += [
        "trainer.max_epochs=1",
        "trainer.accelerator=cpu",
        "logger=csv",
        "report=false",
        f"out={tmp_path}",
    ]
    process = subprocess.run([*launcher, ROOT / "train.py", *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("for 3 steps") == process.stdout.count("Model:") == 1
    assert read_results(tmp_path)["protocol"]["images"] == 3


def get_is_distributed(config):
    return distributed.is_distributed()


@pytest.mark.parametrize(("strategy", "expected"), [("auto", False), ("ddp", True)])
def test_strategy_on_one_device(strategy, expected, tmp_path):
    config = TrainConfig(out=tmp_path, dataset={}, trainer={"accelerator": "cpu", "strategy": strategy})
    assert launch(get_is_distributed, config) is expected
