"""The interface that every detector family implements. `lpld.structures` defines shapes and frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Generator, Tensor, nn

from lpld.config.model import AdaptationRecipe
from lpld.resizing import Resize
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets

EXCLUDED_LOGIT = -1e4  # finite, so that a KL divergence stays finite


@dataclass(frozen=True)
class LossOptions:
    classification: bool = True  # if False, a distillation loss replaces the box classifier's loss
    append_targets: bool = True  # whether a two-stage detector adds the target boxes to its proposals


class FeatureMapSpec(NamedTuple):
    """A mid-level feature map whose cell (0, 0) covers the image's top-left `stride` × `stride` pixels."""

    channels: int
    stride: int


class Detector(nn.Module, ABC):
    """Images are resized RGB tensors (3, H, W) on 0–255, on any device, and may differ in size.

    After construction, exactly the parameters that adaptation trains have `requires_grad`. The engine sets
    the train or eval mode, `compute_dtype` and the global RNG's seed. Outputs are fp32.
    """

    family: ClassVar[str]  # the key in `lpld.models.registry`, stored in the model file
    supports_fast_mode: ClassVar[bool] = False  # `speed=fast`
    uses_all_parameters: ClassVar[bool] = False  # in every step; otherwise DDP searches for unused ones
    feature_map_spec: FeatureMapSpec | None = None  # required by prototypes

    def __init__(self, name: str, classes: Sequence[str], resize: Resize) -> None:
        super().__init__()
        self.name = name  # of the architecture, for messages
        self.classes = tuple(classes)
        self.resize = resize
        self.kept_classes: tuple[int, ...] | None = None  # `keep_classes=`, as indices; None keeps all
        self.intensity_range: tuple[float, float] | None = None  # raw 16-bit values that map to 0 and 255
        self.compute_dtype = torch.float32
        self.fast_mode = False

    @classmethod
    @abstractmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str]) -> Self:
        """Build the detector without network access. `load_state_dict` then supplies the weights."""

    @abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The JSON-serializable argument of `from_config`."""

    @abstractmethod
    def with_short_side(self, short_side: int) -> Self:
        """A copy with another input size, as set by `data.short_side`."""

    @abstractmethod
    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        """`predict` over all classes."""

    @abstractmethod
    def _compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        teacher_candidates: Sequence[Candidates] | None,
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        """`compute_losses` over all classes."""

    @abstractmethod
    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        """The family's score threshold, NMS and limit, applied to candidates whose logits may be edited."""

    def get_norm_layers(self, max_stride: int | None = None) -> dict[str, nn.Module]:
        """The backbone's BatchNorm layers up to `max_stride`, by name. Alignment requires them."""
        return {}

    def run_backbone(self, images: Sequence[Tensor]) -> None:
        """Run at least every layer of `get_norm_layers`, so that its forward hooks fire."""
        self.predict(images)

    def get_classifier(self) -> nn.Linear | None:
        """The layer that maps `Candidates.embeddings` to `Candidates.logits`. IRG requires it."""
        return None

    def create_student(self, recipe: AdaptationRecipe) -> Self:
        return self.clone()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @torch.no_grad()
    def predict(self, images: Sequence[Tensor], min_score: float | None = None) -> list[DetectorOutput]:
        """Detections and candidates of each image. `min_score` defaults to the family's threshold."""
        outputs = self._predict(images, min_score)
        if self.kept_classes is None:
            return outputs
        is_kept = self.get_class_mask()
        return [
            DetectorOutput(
                replace(candidates, logits=self.restrict_logits(candidates.logits)),
                detections.filter(is_kept[detections.classes]),
                feature_map,
            )
            for candidates, detections, feature_map in outputs
        ]

    def compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        generator: Generator,
        teacher_candidates: Sequence[Candidates] | None = None,
        options: LossOptions = LossOptions(),
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        """The weighted losses, and this detector's candidates aligned row by row with `teacher_candidates`.

        `teacher_candidates` are in the frame of `images`. They may be empty and may repeat a row. Without
        them, the second result is empty. `generator` is on the detector's device and drives the sampling.
        """
        losses, candidates = self._compute_losses(images, targets, teacher_candidates, generator, options)
        return losses, [replace(item, logits=self.restrict_logits(item.logits)) for item in candidates]

    def restrict_logits(self, logits: Tensor) -> Tensor:
        """Move the probability of the classes outside `kept_classes` to the background. (R, K + 1)."""
        if self.kept_classes is None:
            return logits
        is_kept = self.get_class_mask()
        foreground, background = logits[:, :-1], logits[:, -1:]
        excluded = torch.cat([foreground.masked_fill(is_kept, EXCLUDED_LOGIT), background], 1)
        return torch.cat([foreground.where(is_kept, EXCLUDED_LOGIT), excluded.logsumexp(1, keepdim=True)], 1)

    def get_class_mask(self) -> Tensor:
        """(K,) bool on the detector's device: the classes that `keep_classes=` retains."""
        kept = self.kept_classes
        mask = [kept is None or index in kept for index in range(len(self.classes))]
        return torch.tensor(mask).to(self.device, non_blocking=True)

    def clone(self, config: dict[str, Any] | None = None) -> Self:
        """A copy on the CPU, in eval mode and without optimizations. `config` replaces `get_config()`."""
        copy = self.from_config(config or self.get_config(), self.classes)
        copy.load_state_dict(self.state_dict())
        copy.kept_classes = self.kept_classes
        copy.intensity_range = self.intensity_range
        return copy.eval()

    @contextmanager
    def use_speed(self, speed: str) -> Iterator[None]:
        previous = self.fast_mode
        self.fast_mode = speed == "fast"
        try:
            yield
        finally:
            self.fast_mode = previous

    def autocast(self) -> torch.autocast:
        """The context for a family's network. Box decoding, softmax and losses stay outside it."""
        return torch.autocast(self.device.type, self.compute_dtype, self.compute_dtype != torch.float32)
