"""Periodic, atomic checkpoints from which a run resumes exactly."""

import pickle
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lpld.config.training import CheckpointConfig
from lpld.engine.callbacks.base import StepCallback
from lpld.engine.module import DetectorModule, Metrics
from lpld.utils import distributed
from lpld.utils.console import print_message
from lpld.utils.errors import ImageReadError, Interrupted, LpldError
from lpld.utils.files import check_format_version, write_atomically
from lpld.utils.signals import forward_requeue_signal, handle_stop_signals

FORMAT_VERSION = 2
VERSION_1_TENSOR_NAMES = {
    r"\btrunk\.": "backbone.",
    r"^term_modules\.": "loss_modules.",
    r"^prototypes\.centre$": "prototypes.center",
    r"^prototypes\.known$": "prototypes.has_prototype",
}


class CheckpointCallback(StepCallback[DetectorModule]):
    """Saves the module, the optimizer and `callbacks`: periodically, after the last step, and on a signal."""

    def __init__(
        self, run_directory: Path, run_id: str, config: CheckpointConfig, callbacks: Sequence[Callback]
    ) -> None:
        self.directory = run_directory / "checkpoints"
        self.run_id = run_id
        self.config = config
        self.callbacks = callbacks
        self.last_save_time = time.monotonic()
        self.signal_handlers = ExitStack()
        self.received_signals: list[int] = []

    def list_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.directory.glob("step-*.ckpt"))

    def restore_latest(self, module: DetectorModule) -> bool:
        """Load the latest checkpoint, and return whether there was one."""
        if not (paths := self.list_checkpoints()):
            return False
        state = _read_checkpoint(paths[-1])
        if state["run_id"] != self.run_id:
            raise LpldError(
                f"{paths[-1]}: is a checkpoint of another run. Move it out of this run's directory."
            )
        module.load_state_dict(state["module"])
        module.progress.step = state["step"]
        module.restored_state = {"optimizer": state["optimizer"], "scheduler": state["scheduler"]}
        for callback in self.callbacks:
            callback.load_state_dict(state["callbacks"][callback.state_key])
        print_message(f"Resuming from step {state['step']:,} of {module.progress.sampler.step_count:,}.")
        return True

    def on_step_end(self, module: DetectorModule, metrics: Metrics) -> None:
        progress = module.progress
        signal_number = distributed.all_reduce_max(max(self.received_signals, default=0))
        is_last_step = progress.is_finished or module.trainer.should_stop
        is_step_due = self.config.every_n_steps and progress.is_due(self.config.every_n_steps)
        is_time_due = time.monotonic() - self.last_save_time >= 60 * self.config.every_n_minutes
        if signal_number or is_last_step or is_step_due or distributed.all_reduce_max(is_time_due):
            distributed.run_on_main_process(lambda: self._save_checkpoint(module))
            self.last_save_time = time.monotonic()
        if signal_number:
            self.signal_handlers.close()
            forward_requeue_signal(signal_number)
            raise Interrupted(f"Stopped at step {progress.step:,}, which is saved.", signal_number)

    def _save_checkpoint(self, module: DetectorModule) -> None:
        state = {
            "format_version": FORMAT_VERSION,
            "run_id": self.run_id,
            "step": module.progress.step,
            "module": module.state_dict(),
            "optimizer": module.trainer.optimizers[0].state_dict(),
            "scheduler": module.scheduler and module.scheduler.state_dict(),
            "callbacks": {callback.state_key: callback.state_dict() for callback in self.callbacks},
        }
        self.directory.mkdir(exist_ok=True)
        for abandoned in self.directory.glob(".*.partial"):
            abandoned.unlink()
        path = self.directory / f"step-{module.progress.step:09d}.ckpt"
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:  # torch wraps the OSError of a failed write
                raise error.__context__ or error from None
        for outdated in self.list_checkpoints()[: -self.config.keep]:
            outdated.unlink()

    def on_train_start(self, *_: Any) -> None:
        self.signal_handlers.enter_context(handle_stop_signals(self.received_signals.append))

    def on_train_end(self, *_: Any) -> None:
        self.signal_handlers.close()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.signal_handlers.close()
        # Images are read between optimizer steps, so the state is consistent.
        if isinstance(exception, ImageReadError) and distributed.is_main_process():
            self._save_checkpoint(pl_module)


def _read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        check_format_version(path, state["format_version"], FORMAT_VERSION)
        return _migrate_from_version_1(state) if state["format_version"] == 1 else state
    except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
        raise LpldError(
            f"{path}: is not a complete lpld checkpoint. Delete it to resume from the previous one."
        ) from error


def _migrate_from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    def rename_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
        for pattern, replacement in VERSION_1_TENSOR_NAMES.items():
            tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
        return tensors

    callbacks = state["callbacks"]
    callbacks["MetricsLogger"] = callbacks.pop("StepLog")
    if guard := callbacks.get("CollapseGuard"):
        guard["healthy_teacher"] = guard["healthy_teacher"] and rename_tensors(guard["healthy_teacher"])
        # Version 1 has no retained counts or top scores per class. A top score of zero is never judged.
        guard["history"] = [
            {
                "image_count": checkup["images"],
                "hpl": checkup["per_class"],
                "retained": [],
                "top_score": [0.0] * len(checkup["per_class"]),
            }
            for checkup in guard.pop("checkups")
        ]
    return state | {"module": rename_tensors(state["module"]), "scheduler": None}
