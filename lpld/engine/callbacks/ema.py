"""The teacher's update."""

import torch

from lpld.config.method import Ema
from lpld.engine.callbacks.base import StepCallback
from lpld.engine.mean_teacher import MeanTeacherModule
from lpld.engine.module import Metrics, TrainingProgress


def get_ema_decay(config: Ema, progress: TrainingProgress) -> float | None:
    """The decay of the update after the current step, or None if none is due. The last step has one."""
    exponent = 1 / (1 + config.slowdown * progress.epoch)
    is_due = progress.is_due(config.every_n_steps)
    if not config.every_n_steps:
        steps_per_epoch = progress.sampler.steps_per_epoch
        update_count = min(config.updates_per_epoch, steps_per_epoch)
        is_due |= progress.step * update_count % steps_per_epoch < update_count
        exponent /= update_count
    return config.keep**exponent if is_due else None


class EmaCallback(StepCallback[MeanTeacherModule]):
    """teacher ← decay · teacher + (1 − decay) · student, for every tensor that training changes."""

    def __init__(self, config: Ema) -> None:
        self.config = config

    @torch.no_grad()
    def on_step_end(self, module: MeanTeacherModule, metrics: Metrics) -> None:
        decay = get_ema_decay(self.config, module.progress)
        if decay is None:
            return
        teacher, student = module.teacher, module.student
        for target, parameter in zip(teacher.parameters(), student.parameters(), strict=True):
            if parameter.requires_grad:
                target.lerp_(parameter, 1 - decay)
        persistent_names = student.state_dict().keys()
        for name, buffer in student.named_buffers():
            is_live = name in persistent_names and student.get_submodule(name.rpartition(".")[0]).training
            if is_live and buffer.is_floating_point():
                teacher.get_buffer(name).lerp_(buffer, 1 - decay)
