"""Algorithm 1: a student learns from its teacher's pseudo labels on unlabelled images."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn

from lpld.config.components import Optimizer, SchedulerConfig
from lpld.config.method import Lpl, Method
from lpld.config.model import AdaptationRecipe
from lpld.data.sampler import ResumableBatchSampler
from lpld.data.views import ViewPair
from lpld.engine.module import DetectorModule, set_training_mode
from lpld.methods.losses import build_losses
from lpld.methods.prototypes import Prototypes
from lpld.methods.pseudo_labels import select_hpl, select_uncertain_boxes
from lpld.models.base import Detector, LossOptions
from lpld.structures import Candidates, Detections, Targets, get_image_size


class PseudoLabels(NamedTuple):
    """The teacher's output for one image, in the weak view's frame."""

    hpl: Detections
    ignored_boxes: Tensor | None  # of uncertain detections, which are not trained as background
    candidates: Candidates  # those of all distillation losses, concatenated; for LPLD, the LPL
    rows: dict[str, slice]  # of each loss in `candidates`


class MeanTeacherModule(DetectorModule):
    """`source` becomes the teacher, which only `EmaCallback` changes."""

    def __init__(
        self,
        source: Detector,
        recipe: AdaptationRecipe,
        method: Method,
        lpl: Lpl,
        sampler: ResumableBatchSampler,
        optimizer: Optimizer,
        scheduler: SchedulerConfig,
        speed: str = "exact",
    ) -> None:
        if scheduler.target is None and recipe.warmup_steps:
            scheduler = SchedulerConfig.create_warmup(recipe.warmup_steps)
        super().__init__(sampler, optimizer.resolve(recipe), scheduler)
        self.recipe = recipe
        self.method = method
        self.speed = speed
        self.uses_all_parameters = source.uses_all_parameters and not method.losses
        self.student = source.create_student(recipe)
        self.teacher = source.requires_grad_(False)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(sampler.seed)
            self.losses = build_losses(method, lpl, source)
        self.loss_weights = method.terms | {
            "soft_labels": method.terms.get("soft_labels", 0) * recipe.soft_label_weight
        }
        self.loss_modules = nn.ModuleDict(self.losses)
        self.loss_options = LossOptions(
            classification=not any(loss.replaces_classification_loss for loss in self.losses.values()),
            append_targets=method.append_hpl,
        )
        self.prototypes = None
        if method.prototypes and source.feature_map_spec is not None:
            self.prototypes = Prototypes(method.prototype, source.feature_map_spec, len(source.classes))

    def on_train_start(self) -> None:
        self.teacher.eval()
        set_training_mode(self.student)

    def compute_losses(
        self, batch: list[ViewPair], generator: Generator
    ) -> tuple[dict[str, Tensor], dict[str, float]]:
        # The teacher labels the weak views: Eq. 2 to 5.
        with self.teacher.use_speed(self.speed):
            pseudo_labels = self.create_pseudo_labels([pair.weak for pair in batch])

        # The student trains on the strong views, with the HPL as ground truth: Eq. 1.
        targets, teacher_candidates = [], []
        for pair, (hpl, ignored_boxes, candidates, _) in zip(batch, pseudo_labels, strict=True):
            ignored = None if ignored_boxes is None else pair.map_to_strong_view(ignored_boxes)
            targets.append(Targets(pair.map_to_strong_view(hpl.boxes, clip=True), hpl.classes, ignored))
            teacher_candidates.append(candidates.transform_boxes(pair.map_to_strong_view))
        with self.student.use_speed(self.speed):
            losses, student_candidates = self.student.compute_losses(
                [pair.strong for pair in batch], targets, generator, teacher_candidates, self.loss_options
            )

        # The distillation losses compare both models on the selected candidates: Eq. 6 to 8.
        counts: dict[str, float] = defaultdict(float)
        for student_output, (hpl, _, teacher_output, rows) in zip(
            student_candidates, pseudo_labels, strict=True
        ):
            for name, loss in self.losses.items():
                values = loss(
                    student_output[rows[name]], teacher_output[rows[name]], self.student, self.teacher
                )
                for key, value in values.items():
                    losses[key] = losses.get(key, 0) + self.loss_weights[name] / len(batch) * value
                if loss.count_name:
                    counts[f"pseudo_labels/{loss.count_name}"] += (rows[name].stop - rows[name].start) / len(
                        batch
                    )
            counts["pseudo_labels/hpl"] += len(hpl) / len(batch)
        return losses, counts

    def create_pseudo_labels(self, views: list[Tensor]) -> list[PseudoLabels]:
        pseudo_labels = []
        for output, view in zip(self.teacher.predict(views), views, strict=True):
            if self.prototypes is not None:
                output = self.prototypes.correct_output(
                    output, self.teacher, get_image_size(view), self.progress.epoch
                )
            hpl = select_hpl(output.detections, self.recipe.hpl_threshold, self.recipe.hpl_nms_iou)
            ignored_boxes = None
            if self.recipe.ignore_threshold is not None:
                ignored_boxes = select_uncertain_boxes(output.detections, hpl, self.recipe.ignore_threshold)
            indices = hpl.classes[:0]
            rows = {}
            for name, loss in self.losses.items():
                selected = loss.select_candidates(output.candidates, hpl)
                rows[name] = slice(len(indices), len(indices) + len(selected))
                indices = torch.cat([indices, selected])
            pseudo_labels.append(PseudoLabels(hpl, ignored_boxes, output.candidates[indices], rows))
        return pseudo_labels
