"""The user's own optimizer, scheduler, augmentation, callback, logger and loss, through `_target_`."""

import json
import math

import pytest
import torch
from lightning.pytorch import Callback

from lpld.methods.losses import DistillationLoss
from tests.helpers import have_identical_weights, read_metric, read_results


class StepCounter(Callback):
    last = None

    def __init__(self):
        self.count = 0
        self.metric_names = set()
        StepCounter.last = self

    def on_train_batch_end(self, trainer, *_):
        self.count += 1
        self.metric_names |= trainer.callback_metrics.keys()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict["count"]


class ConstantLoss(DistillationLoss):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, student_output, teacher_output, student, teacher):
        return {"constant": torch.tensor(self.value)}


def test_custom_components_train_and_resume_exactly(
    run_cli, run_until_signal, short_run_arguments, tmp_path, capsys
):
    arguments = [
        *short_run_arguments,
        *("trainer.max_steps=4", "trainer.log_every_n_steps=1", "guard.enabled=false"),
        *(
            "optimizer._target_=torch.optim.RAdam",
            "optimizer.eps=1e-6",
            "optimizer.lr=0.0001",
            "scheduler=cosine",
        ),
        *("augmentation=none", "augmentation._target_=torchvision.transforms.v2.RandomInvert"),
        f"callbacks.counter._target_={__name__}.StepCounter",
        *(
            f"method.losses.mine._target_={__name__}.ConstantLoss",
            "method.losses.mine.value=3.0",
            "method.terms.mine=0.5",
        ),
    ]
    assert run_cli("train", *arguments, f"out={tmp_path / 'whole'}") == 0
    assert read_metric(tmp_path / "whole", "loss/constant")[0] == (1, 1.5)
    learning_rates = [value for _, value in read_metric(tmp_path / "whole", "optimizer/lr")]
    assert learning_rates == pytest.approx(
        [0.00005 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]
    )
    assert "loss/total" in StepCounter.last.metric_names
    assert not [name for name in StepCounter.last.metric_names if name.startswith("ap50")]

    run_until_signal(2, *arguments, f"out={tmp_path / 'resumed'}")
    assert run_cli("train", f"resume={tmp_path / 'resumed'}") == 1
    assert "which a stored run may not import" in capsys.readouterr().err
    assert run_cli("train", *arguments, f"out={tmp_path / 'resumed'}") == 0
    assert StepCounter.last.count == 4
    assert have_identical_weights(tmp_path / "whole", tmp_path / "resumed")


@pytest.mark.parametrize("is_interpolated", [False, True])
def test_stored_run_cannot_import_target(
    run_cli, run_until_signal, short_run_arguments, tmp_path, is_interpolated
):
    run_until_signal(1, *short_run_arguments, "scheduler=cosine", f"out={tmp_path / 'run'}")
    path, marker = tmp_path / "run/run.json", tmp_path / "marker"
    run = json.loads(path.read_text())
    payload = {"_target_": "os.mkdir", "path": str(marker)}
    interpolation = f"${{oc.create:{{_target_:os.mkdir,path:'{marker}'}}}}"
    run["settings"]["scheduler"]["eta_min"] = interpolation if is_interpolated else payload
    path.write_text(json.dumps(run))
    run_cli("train", f"resume={tmp_path / 'run'}")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["augmentation=none", "augmentation._target_=torchvision.transforms.v2.RandomHorizontalFlip"],
            "geometry",
        ),
        (["callbacks.a._target_=no_such_module.Callback"], "callbacks.a._target_=no_such_module.Callback"),
        (["optimizer._target_=torch.optim.RAdam", "optimizer.epsilon=1"], "epsilon"),
    ],
)
def test_invalid_component_is_refused(run_cli, short_run_arguments, tmp_path, capsys, overrides, message):
    assert run_cli("train", *short_run_arguments, *overrides, f"out={tmp_path}") == 1
    assert message in capsys.readouterr().err


def test_tensorboard_receives_metrics(run_cli, short_run_arguments, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert (
        run_cli("train", *short_run_arguments, "logger=tensorboard", "trainer.max_steps=2", f"out={tmp_path}")
        == 0
    )
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss/total", "ap50/teacher"):
        ((step, value),) = read_metric(tmp_path, name)
        assert [(event.step, event.value) for event in events.Scalars(name)] == [(step, pytest.approx(value))]


def test_gradient_accumulation_averages_batches(run_cli, short_run_arguments, tmp_path):
    common = [*short_run_arguments, "trainer.max_epochs=1", "trainer.log_every_n_steps=1"]
    assert (
        run_cli("train", *common, "trainer.accumulate_grad_batches=4", f"out={tmp_path / 'accumulated'}") == 0
    )
    assert run_cli("train", *common, "data.batch_size=4", f"out={tmp_path / 'batched'}") == 0
    for name, tolerance in (("pseudo_labels/hpl", 1e-6), ("loss/total", 0.2)):
        actual, expected = (dict(read_metric(tmp_path / run, name)) for run in ("accumulated", "batched"))
        assert list(actual) == [1, 2]
        assert actual == pytest.approx(expected, rel=tolerance)


def test_fast_dev_run_limits_steps_and_test_images(run_cli, short_run_arguments, tmp_path):
    assert (
        run_cli("train", *short_run_arguments, "trainer.fast_dev_run=2", "logger=wandb", f"out={tmp_path}")
        == 0
    )
    results = read_results(tmp_path)
    assert (results["guard"]["last_step"], results["protocol"]["images"]) == (2, 2)
    assert not (tmp_path / "wandb").exists()
