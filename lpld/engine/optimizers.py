"""The optimizer and the learning rate scheduler that a config names."""

import inspect
from typing import Any

from hydra.utils import get_object
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lpld.config import components
from lpld.utils.errors import LpldError
from lpld.utils.instantiate import instantiate_target


def build_optimizer(config: components.Optimizer, parameters: Any, fused: bool) -> Optimizer:
    """`config` has no `auto` left. Of the shared settings, the class gets those that it accepts."""
    try:
        accepted = inspect.signature(get_object(config.target)).parameters
    except (ImportError, ValueError) as error:
        raise LpldError(
            f"optimizer._target_={config.target}: cannot be imported ({error}). Check the name."
        ) from error
    shared = {"lr": config.lr, "momentum": config.momentum, "weight_decay": config.weight_decay}
    if "betas" in accepted and isinstance(accepted["betas"].default, tuple):
        shared["betas"] = (config.momentum, *accepted["betas"].default[1:])  # type: ignore[assignment]
    if config.target in config.builtin_targets:
        shared["fused"] = fused
    arguments = {name: value for name, value in shared.items() if name in accepted} | config.arguments
    return instantiate_target("optimizer", config.target, arguments, parameters)


def build_scheduler(
    config: components.SchedulerConfig, optimizer: Optimizer, step_count: int
) -> LRScheduler | None:
    if config.target is None:
        return None
    arguments = {name: step_count if value == "auto" else value for name, value in config.arguments.items()}
    return instantiate_target("scheduler", config.target, arguments, optimizer)
