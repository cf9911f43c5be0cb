"""Training on labels, for the source model and the oracle."""

from typing import Any

from torch import Generator, Tensor

from lpld.config.components import Optimizer, SchedulerConfig
from lpld.config.model import SupervisedRecipe
from lpld.data.sampler import ResumableBatchSampler
from lpld.data.views import LabelledView
from lpld.engine.module import DetectorModule, set_training_mode
from lpld.models.base import Detector


def get_lr_multiplier(step: int, step_count: int, recipe: SupervisedRecipe) -> float:
    warmup = (step + 1) / max(1, recipe.warmup_share * step_count)
    decay = (step_count - step) / max(1, recipe.decay_share * step_count)
    return min(1, warmup, decay)


class SupervisedModule(DetectorModule):
    """The recipe's warm-up and decay apply unless `scheduler` names a class."""

    def __init__(
        self,
        detector: Detector,
        recipe: SupervisedRecipe,
        sampler: ResumableBatchSampler,
        optimizer: Optimizer,
        scheduler: SchedulerConfig,
    ) -> None:
        super().__init__(sampler, optimizer.resolve(recipe), scheduler)
        self.detector = detector
        self.recipe = recipe
        self.uses_all_parameters = detector.uses_all_parameters

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        head: list[Tensor] = []
        backbone: list[Tensor] = []
        for name, parameter in self.detector.named_parameters():
            if parameter.requires_grad:
                (backbone if name.startswith("backbone.") else head).append(parameter)
        backbone_lr = self.recipe.lr * self.recipe.backbone_lr_share
        return [
            {"params": head, "lr": self.recipe.lr, "peak_lr": self.recipe.lr},
            {"params": backbone, "lr": backbone_lr, "peak_lr": backbone_lr},
        ]

    def on_train_start(self) -> None:
        set_training_mode(self.detector)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self.scheduler is None:
            multiplier = get_lr_multiplier(self.progress.step, self.progress.sampler.step_count, self.recipe)
            for group in self.trainer.optimizers[0].param_groups:
                group["lr"] = multiplier * group["peak_lr"]

    def compute_losses(
        self, batch: list[LabelledView], generator: Generator
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        images = [view.image for view in batch]
        losses, _ = self.detector.compute_losses(images, [view.targets for view in batch], generator)
        return losses, {}
