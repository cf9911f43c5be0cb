import math
from copy import deepcopy
from types import SimpleNamespace

import pytest
from torch import nn
from torch.testing import assert_close

from lpld.config.method import Ema
from lpld.data.sampler import ResumableBatchSampler
from lpld.engine.callbacks.ema import EmaCallback, get_ema_decay
from lpld.engine.callbacks.metrics import TimerReset
from lpld.engine.module import TrainingProgress
from tests.helpers import STORED_MODEL, read_weights


@pytest.mark.parametrize(
    ("overrides", "expected_steps"),
    [
        ([], [6, 12]),
        (["trainer.max_steps=8"], [6, 8]),
        (["ema.every_n_steps=5"], [5, 10, 12]),
        (["data.batch_size=4"], [2, 4]),
    ],
)
def test_teacher_changes_only_by_ema(
    run_cli, short_run_arguments, tmp_path, monkeypatch, overrides, expected_steps
):
    states = []

    def record_states(callback, module, metrics):
        states.append(deepcopy((module.teacher.state_dict(), module.student.state_dict())))

    monkeypatch.setattr(TimerReset, "on_step_end", record_states)  # the last callback of each step
    assert run_cli("train", *short_run_arguments, *overrides, f"out={tmp_path}") == 0

    source = previous = read_weights(STORED_MODEL)
    update_steps = []
    for step, (teacher, student) in enumerate(states, 1):
        if any(not teacher[name].equal(previous[name]) for name in teacher):
            update_steps.append(step)
            expected = {name: 0.75 * previous[name] + 0.25 * student[name] for name in teacher}
            assert_close(teacher, expected, rtol=1e-6, atol=1e-8)
        previous = teacher
    assert update_steps == expected_steps
    assert_close(read_weights(tmp_path), previous, rtol=0, atol=0)
    for name in source:
        is_frozen = "norm" in name or name.startswith(("backbone.stem", "backbone.stages.res2"))
        assert student[name].equal(source[name]) == is_frozen


@pytest.mark.parametrize(
    ("config", "expected_steps", "expected_decay"),
    [
        (Ema(keep=0.4, updates_per_epoch=4), [2, 3, 5, 6, 8, 9, 11, 12], 0.4**2),
        (Ema(keep=0.4, updates_per_epoch=16), list(range(1, 13)), 0.4**2),
        (Ema(keep=0.4, slowdown=1), [6, 12], 0.4 ** (1 / 2 + 1 / 3)),
    ],
)
def test_decay_over_two_epochs(config, expected_steps, expected_decay):
    sampler = ResumableBatchSampler(6, 1, 1, 0, epochs=2)
    decays = {step: get_ema_decay(config, TrainingProgress(sampler, step)) for step in range(1, 13)}
    assert [step for step, decay in decays.items() if decay] == expected_steps
    assert math.prod(filter(None, decays.values())) == pytest.approx(expected_decay)


def test_ema_covers_buffers_that_training_changes():
    teacher, student = nn.BatchNorm1d(1), nn.BatchNorm1d(1)
    student.running_mean.fill_(4)
    progress = TrainingProgress(ResumableBatchSampler(1, 1, 1, 0, epochs=1), step=1)
    EmaCallback(Ema()).on_step_end(SimpleNamespace(teacher=teacher, student=student, progress=progress), {})
    assert teacher.running_mean.item() == 1
