import os
import signal
import sys

import pytest

from lpld.cli.main import run_command
from lpld.data.demo import write_scenes
from lpld.utils.console import console
from tests.helpers import STORED_MODEL

os.environ["OMP_NUM_THREADS"] = "1"  # before PyTorch is imported; the test processes already use all cores


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """No test sees the user's cache, keys or .env, or reaches the network."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "LPLD_"))]:
            patch.delenv(name)
        for name in ("LPLD_CACHE", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp("cache")))
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("COLUMNS", "200")
        patch.setattr(console, "width", 200)  # pytest-xdist's workers have COLUMNS=80 at import time
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def clear(tmp_path_factory):
    """A VOC directory of clear demo scenes."""
    return write_scenes(tmp_path_factory.mktemp("clear") / "scenes", train=6, test=3, fog=False, seed=11)


@pytest.fixture(scope="session")
def foggy(tmp_path_factory):
    """A VOC directory of foggy demo scenes."""
    return write_scenes(tmp_path_factory.mktemp("foggy") / "scenes", train=6, test=7, fog=True, seed=12)


@pytest.fixture(scope="session")
def short_run_arguments(foggy):
    """The overrides of a two-epoch LPLD run from the stored model."""
    return [
        *("dataset=custom", f"dataset.target={foggy}", f"weights={STORED_MODEL}", "trainer.max_epochs=2"),
        *("method=lpld", "logger=csv", "report=false", "trainer.accelerator=cpu", "precision=fp32"),
    ]


@pytest.fixture(scope="session")
def run_cli():
    """Runs a command in this process and returns its exit status. A key's last value applies."""

    def run(name, *arguments):
        by_key = {str(argument).partition("=")[0]: str(argument) for argument in arguments}
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setattr(sys, "argv", ["lpld"])
            run_command(name, list(by_key.values()))
        return exit_info.value.code

    return run


@pytest.fixture
def run_until_signal(run_cli, monkeypatch):
    """Runs `train`, which receives a signal during the given step."""
    from lpld.engine.callbacks.metrics import MetricsLogger

    def run(step, *arguments, signal_number=signal.SIGTERM):
        on_step_end = MetricsLogger.on_step_end

        def raise_signal_at_step(callback, module, metrics):
            on_step_end(callback, module, metrics)
            if module.progress.step == step:
                signal.raise_signal(signal_number)

        with monkeypatch.context() as patch:
            patch.setattr(MetricsLogger, "on_step_end", raise_signal_at_step)
            assert run_cli("train", *arguments) == 128 + signal_number

    return run


@pytest.fixture(scope="session")
def finished_run(run_cli, short_run_arguments, tmp_path_factory):
    """The directory of an uninterrupted run with `short_run_arguments`."""
    directory = tmp_path_factory.mktemp("finished") / "run"
    assert run_cli("train", *short_run_arguments, f"out={directory}") == 0
    return directory
