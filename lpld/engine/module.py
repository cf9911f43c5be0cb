"""The base LightningModule: manual optimization, with one optimizer step per item of the loader."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Generator, Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lpld.config import components
from lpld.data.sampler import RandomStream, ResumableBatchSampler, create_rng
from lpld.engine.optimizers import build_optimizer, build_scheduler
from lpld.models.base import Detector

Metrics = dict[str, Tensor | float]


@dataclass
class TrainingProgress:
    """The position in the whole run. Lightning's counters restart at zero when a run is resumed."""

    sampler: ResumableBatchSampler
    step: int = 0  # the number of completed optimizer steps

    @property
    def epoch(self) -> float:
        return self.step / self.sampler.steps_per_epoch

    @property
    def is_finished(self) -> bool:
        return self.step >= self.sampler.step_count

    def is_due(self, interval: int | None = None) -> bool:
        """Whether the step count is a multiple of `interval` (by default one epoch), or the run is over."""
        return self.is_finished or self.step % (interval or self.sampler.steps_per_epoch) == 0


def set_training_mode(detector: Detector) -> None:
    """Train mode with fixed BatchNorm statistics, which batches this small could not estimate."""
    detector.train()
    for layer in detector.modules():
        if hasattr(layer, "running_mean"):
            layer.eval()


class DetectorModule(LightningModule):
    uses_all_parameters: bool  # whether each step gives every trained parameter a gradient

    def __init__(
        self,
        sampler: ResumableBatchSampler,
        optimizer: components.Optimizer,
        scheduler: components.SchedulerConfig,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.progress = TrainingProgress(sampler)
        self.optimizer_config = optimizer
        self.scheduler_config = scheduler
        self.scheduler: LRScheduler | None = None
        self.restored_state: dict[str, Any] = {}  # a checkpoint's optimizer and scheduler, until they exist

    def compute_losses(
        self, batch: list[Any], generator: Generator
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        """The weighted losses of one batch, and further metrics to log."""
        raise NotImplementedError

    def get_parameter_groups(self) -> Iterable[nn.Parameter] | list[dict[str, Any]]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def configure_optimizers(self) -> Optimizer:
        # A fused optimizer unscales fp16 gradients inside its step, which is too late for clipping.
        is_scaled = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        fused = not (is_scaled and self.optimizer_config.clip)
        optimizer = build_optimizer(self.optimizer_config, self.get_parameter_groups(), fused)
        self.scheduler = build_scheduler(self.scheduler_config, optimizer, self.progress.sampler.step_count)
        if self.restored_state:
            optimizer.load_state_dict(self.restored_state["optimizer"])
            if self.scheduler:
                self.scheduler.load_state_dict(self.restored_state["scheduler"])
            self.restored_state = {}
        return optimizer

    def training_step(self, batch: list[Any]) -> Metrics:
        generator = self._seed_step()
        batch_count = self.progress.sampler.accumulated_batches
        metrics: Metrics = {}
        for index in range(batch_count):
            # In an epoch's last step a part may be empty. It runs with weight 0 to keep the ranks in sync.
            part = batch[index::batch_count]
            losses, counts = self.compute_losses(part or batch[:1], generator)
            total = torch.stack(list(losses.values())).sum()
            values: Metrics = {
                f"loss/{name}": loss.detach() for name, loss in {"total": total, **losses}.items()
            }
            if batch_count == 1:
                self.manual_backward(total)
                metrics = values | counts
            else:
                weight = len(part) / len(batch)
                self.manual_backward(weight * total)
                metrics = {
                    name: metrics.get(name, 0) + weight * value for name, value in (values | counts).items()
                }
        return metrics | self.step_optimizer()

    def _seed_step(self) -> Generator:
        """Seed the global RNG, which dropout and denoising queries use, and return one for sampling."""
        rng = create_rng(
            self.progress.sampler.seed, RandomStream.SAMPLING, self.progress.step, self.global_rank
        )
        generator = Generator(self.device).manual_seed(int(rng.integers(2**63)))
        global_seed = int(rng.integers(2**63))
        torch.default_generator.manual_seed(global_seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(global_seed)
        return generator

    def step_optimizer(self) -> Metrics:
        optimizer: Any = self.optimizers()
        learning_rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()
        self.progress.step += 1
        return {"optimizer/lr": learning_rate}

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if max_norm := self.optimizer_config.clip:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, float(max_norm), foreach=True)

    def on_train_end(self) -> None:
        self.eval()
