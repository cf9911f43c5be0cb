import errno
import json
import shutil
import signal
import time

import pytest
import torch
from PIL import Image

from lpld.engine.callbacks.checkpoint import CheckpointCallback
from lpld.engine.callbacks.metrics import TimerReset
from tests.helpers import have_identical_weights, read_metric, read_results, start_process


@pytest.fixture
def interrupted_run(run_until_signal, short_run_arguments, tmp_path):
    run_until_signal(3, *short_run_arguments, f"out={tmp_path / 'run'}")
    return tmp_path / "run"


def assert_runs_equal(actual, expected):
    assert have_identical_weights(actual, expected)
    assert read_results(actual) == read_results(expected)
    for name in ("loss/total", "ap50/source", "ap50/teacher", "health/hpl"):
        rows = read_metric(actual, name)
        assert len(rows) == len(read_metric(expected, name))
        assert dict(rows) == pytest.approx(dict(read_metric(expected, name)))


@pytest.mark.parametrize(
    ("step", "signal_number"), [(4, signal.SIGTERM), (6, signal.SIGINT), (12, signal.SIGTERM)]
)
def test_resume_after_signal(
    run_cli, run_until_signal, short_run_arguments, finished_run, tmp_path, step, signal_number, capsys
):
    run_until_signal(step, *short_run_arguments, f"out={tmp_path}", signal_number=signal_number)
    assert f"resume={tmp_path}" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [f"step-{step:09d}.ckpt"]
    assert run_cli("train", f"resume={tmp_path}", "data.workers=1") == 0
    assert_runs_equal(tmp_path, finished_run)


def test_resumed_run_keeps_wandb_id(run_cli, run_until_signal, short_run_arguments, tmp_path, capsys):
    run_until_signal(2, *short_run_arguments, "logger=wandb", "trainer.max_steps=3", f"out={tmp_path}")
    assert "Traceback" not in capsys.readouterr().err
    assert run_cli("train", f"resume={tmp_path}") == 0
    first, second = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name


def test_resume_after_repeated_kills(run_cli, short_run_arguments, finished_run, tmp_path):
    arguments = [*short_run_arguments, "checkpoint.every_n_steps=1", f"out={tmp_path}"]
    # Within an epoch, on an epoch's last batch, and while saving.
    for pattern in ("step-000000002.ckpt", "step-000000005.ckpt", ".step-0000000*.partial"):
        for stale in tmp_path.glob("checkpoints/.*"):
            stale.unlink()
        process = start_process(*arguments)
        while not any(tmp_path.glob(f"checkpoints/{pattern}")):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.001)
        process.kill()
        process.communicate()
        arguments = [f"resume={tmp_path}"]
    assert run_cli("train", *arguments) == 0
    assert_runs_equal(tmp_path, finished_run)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2


@pytest.mark.parametrize("method", ["source", "lpld"])
def test_source_training_resumes_exactly(
    run_cli, run_until_signal, clear, tmp_path, monkeypatch, method, capsys
):
    arguments = [f"dataset.source={clear}", f"dataset.target={clear}", "model=demo", f"method={method}"]
    arguments += ["model.backbone.imagenet=null", "source.steps=8", "logger=csv", "report=false"]
    if method == "lpld":
        arguments += ["trainer.max_steps=1", "guard.enabled=false"]
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path / "first"))
    assert run_cli("train", *arguments, f"out={tmp_path / 'whole'}") == 0
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path / "second"))
    run_until_signal(4, *arguments, f"out={tmp_path / 'resumed'}")
    assert run_cli("train", f"resume={tmp_path / 'resumed'}") == 0
    assert "Resuming from step 4 of 8" in capsys.readouterr().out
    assert have_identical_weights(tmp_path / "whole", tmp_path / "resumed")


def test_full_disk_keeps_last_checkpoint(run_cli, interrupted_run, finished_run, monkeypatch, capsys):
    class FullDisk:
        def __init__(self, file):
            self.file = file
            self.flush = file.flush

        def write(self, data):
            if self.file.tell() > 100_000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return self.file.write(data)

    save = torch.save
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", lambda state, file: save(state, FullDisk(file)))
        assert run_cli("train", f"resume={interrupted_run}", "checkpoint.every_n_steps=1") == 1
    assert "No space left on device" in capsys.readouterr().err
    assert [path.name for path in interrupted_run.glob("checkpoints/*")] == ["step-000000003.ckpt"]
    assert run_cli("train", f"resume={interrupted_run}") == 0
    assert have_identical_weights(interrupted_run, finished_run)


def test_finished_run_is_never_overwritten(run_cli, short_run_arguments, finished_run, capsys):
    def read_files():
        return {path: path.read_bytes() for path in finished_run.rglob("*") if path.is_file()}

    expected = read_files()
    assert run_cli("train", *short_run_arguments, "seed=3", f"out={finished_run}") == 1
    assert "holds a finished run" in capsys.readouterr().err
    assert run_cli("evaluate", *short_run_arguments[:3], f"out={finished_run}") == 1
    assert run_cli("train", f"resume={finished_run}") == 0
    assert read_files() == expected


def test_resume_requires_original_settings(
    run_cli, short_run_arguments, interrupted_run, finished_run, capsys
):
    assert run_cli("train", *short_run_arguments, "seed=3", f"out={interrupted_run}") == 1
    assert "unfinished run with other settings" in capsys.readouterr().err
    assert run_cli("train", f"resume={interrupted_run}", "optimizer.lr=0.1") == 1
    assert "with its own settings" in capsys.readouterr().err
    assert run_cli("train", *short_run_arguments, f"out={interrupted_run}") == 0
    assert "Resuming from step 3" in capsys.readouterr().out
    assert have_identical_weights(interrupted_run, finished_run)


@pytest.mark.parametrize("change", ["removed", "added", "same size"])
def test_changed_images_are_refused(
    run_cli, run_until_signal, short_run_arguments, foggy, tmp_path, capsys, change
):
    (tmp_path / "images").mkdir()
    paths = [tmp_path / f"images/{index}.bmp" for index in range(4)]
    for path, original in zip(paths, sorted(foggy.glob("JPEGImages/*")), strict=False):
        Image.open(original).save(path)
    run_until_signal(
        1, *short_run_arguments, f"dataset.target={tmp_path / 'images'}", f"out={tmp_path / 'run'}"
    )
    if change == "removed":
        paths[0].unlink()
    else:
        shutil.copy(paths[1], paths[0] if change == "same size" else tmp_path / "images/new.bmp")
    assert run_cli("train", f"resume={tmp_path / 'run'}") == 1
    assert "data changed" in capsys.readouterr().err


@pytest.mark.parametrize("remedy", ["remove", "replace"])
def test_damaged_image_loses_no_work(
    run_cli, short_run_arguments, foggy, tmp_path, monkeypatch, capsys, remedy
):
    images = shutil.copytree(foggy / "JPEGImages", tmp_path / "images")
    damaged = min(images.iterdir())

    def damage_image(callback, module, metrics):
        if module.progress.step == 2:
            damaged.write_bytes(b"no image")

    with monkeypatch.context() as patch:
        patch.setattr(TimerReset, "on_step_end", damage_image)
        assert (
            run_cli("train", *short_run_arguments, f"dataset.target={images}", f"out={tmp_path / 'run'}") == 1
        )
    assert f"resume={tmp_path / 'run'}" in capsys.readouterr().err
    (checkpoint,) = tmp_path.glob("run/checkpoints/*")
    assert checkpoint.name >= "step-000000002.ckpt"
    damaged.unlink()
    if remedy == "replace":
        shutil.copy(max(images.iterdir()), damaged)
    assert run_cli("train", f"resume={tmp_path / 'run'}") == 0
    assert read_results(tmp_path / "run")["guard"]["last_step"] == 26


def test_locked_directory_is_refused(run_cli, interrupted_run, monkeypatch):
    outputs = []

    def start_second_process(*_):
        outputs.append(start_process(f"resume={interrupted_run}").communicate()[0])

    monkeypatch.setattr(CheckpointCallback, "on_train_start", start_second_process)
    assert run_cli("train", f"resume={interrupted_run}") == 0
    assert "another process is running there" in outputs[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("truncated", "not a complete"),
        ("other run", "another run"),
        ("newer", "Upgrade lpld"),
        ("newer run", "Upgrade lpld"),
    ],
)
def test_invalid_checkpoint_is_named(run_cli, interrupted_run, finished_run, damage, message, capsys):
    (path,) = interrupted_run.glob("checkpoints/*")
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-1000])
    elif damage == "other run":
        shutil.copy(max(finished_run.glob("checkpoints/*")), path)
    elif damage == "newer":
        torch.save(torch.load(path) | {"format_version": 99}, path)
    else:
        path = interrupted_run / "run.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert run_cli("train", f"resume={interrupted_run}") == 1
    error = capsys.readouterr().err
    assert str(path) in error
    assert message in error
