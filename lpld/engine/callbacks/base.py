"""The hook that all of lpld's callbacks use."""

from typing import Any, Generic, TypeVar

from lightning.pytorch import Callback, Trainer

from lpld.engine.module import DetectorModule, Metrics

Module = TypeVar("Module", bound=DetectorModule)


class StepCallback(Callback, Generic[Module]):
    """Lightning's epoch hooks are unsuitable: all epochs are one pass, and a resume can skip those hooks."""

    def on_step_end(self, module: Module, metrics: Metrics) -> None:
        raise NotImplementedError

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.on_step_end(pl_module, outputs)
