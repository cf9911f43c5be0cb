"""Runs a module on Lightning's Trainer, from its current step."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from lpld.config.components import CallbackConfig
from lpld.config.training import TrainerConfig
from lpld.data.sampler import SampleIndex
from lpld.data.views import LabelledView, ViewPair
from lpld.engine.datamodule import DetectionDataModule
from lpld.engine.hardware import Hardware
from lpld.engine.loggers import RunLoggers
from lpld.engine.module import DetectorModule
from lpld.utils import distributed
from lpld.utils.instantiate import instantiate_target

__all__ = ["Callback", "build_callbacks", "fit_module"]


class LossScaling(MixedPrecision):
    """fp16's gradient scaler without a global autocast, which would round boxes and scores."""

    def __init__(self, device: torch.device) -> None:
        super().__init__("16-mixed", device.type, torch.amp.GradScaler(device.type))

    def forward_context(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()


def build_callbacks(configs: Mapping[str, CallbackConfig]) -> list[Callback]:
    return [
        instantiate_target(f"callbacks.{name}", config.target, config.arguments)
        for name, config in configs.items()
    ]


def fit_module(
    module: DetectorModule,
    dataset: Callable[[SampleIndex], ViewPair | LabelledView],
    callbacks: Sequence[Callback],
    loggers: RunLoggers,
    hardware: Hardware,
    config: TrainerConfig,
) -> None:
    progress = module.progress
    if progress.is_finished:
        return
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
    cuda_devices = [hardware.device] if hardware.device.type == "cuda" else []
    with warnings.catch_warnings(), torch.random.fork_rng(cuda_devices):  # each step seeds the global RNG
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        # A 1 × 1 kernel's strides differ from its gradient's only along axes of length 1, which is harmless.
        warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, \d+, 1, 1\]")
        trainer = Trainer(
            **_get_device_arguments(hardware, find_unused_parameters=not module.uses_all_parameters),
            callbacks=list(callbacks),
            logger=loggers.loggers,
            log_every_n_steps=config.log_every_n_steps,
            max_epochs=1,  # see DetectionDataModule
            deterministic="warn" if config.deterministic else None,
            use_distributed_sampler=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, DetectionDataModule(dataset, progress.sampler, progress.step, hardware.workers))
    module.to(hardware.device)  # Lightning moves it to the CPU after `fit`


def _get_device_arguments(hardware: Hardware, find_unused_parameters: bool) -> dict[str, Any]:
    device = hardware.device
    plugins: list[Any] = [LossScaling(device)] if hardware.precision == "fp16" else []
    if not distributed.is_distributed():
        devices = 1 if device.type == "cpu" else [device.index]
        return {"accelerator": device.type, "devices": devices, "plugins": [LightningEnvironment(), *plugins]}
    # `launch` has started the processes, so Lightning has none to start.
    return {
        "accelerator": device.type,
        "devices": distributed.get_local_world_size(),
        "num_nodes": distributed.get_world_size() // distributed.get_local_world_size(),
        "strategy": DDPStrategy(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=find_unused_parameters,
        ),
        "plugins": [TorchElasticEnvironment(), *plugins],
    }
