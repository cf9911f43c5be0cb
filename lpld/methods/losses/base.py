"""The base class of distillation losses."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpld.models.base import Detector
from lpld.structures import Candidates, Detections


class DistillationLoss(nn.Module, ABC):
    """Compares the student with the teacher on some of the teacher's candidates.

    Its parameters are optimized and checkpointed. They are not part of the EMA or the model file.
    """

    count_name: ClassVar[str | None] = None  # logs the number of selected rows as pseudo_labels/NAME
    replaces_classification_loss: ClassVar[bool] = False  # of the box classifier on the HPL

    def setup(self, detector: Detector) -> None:
        """Check the detector's capabilities, and create the parameters whose shapes depend on it."""

    def select_candidates(self, candidates: Candidates, hpl: Detections) -> Tensor:
        """The indices of the teacher's candidates in one image on which to compare. By default all."""
        return torch.arange(len(candidates), device=candidates.logits.device)

    @abstractmethod
    def forward(
        self, student_output: Candidates, teacher_output: Candidates, student: Detector, teacher: Detector
    ) -> dict[str, Tensor]:
        """Named scalar losses for one image. The two outputs are aligned row by row, and may be empty."""


def compute_kl_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """The mean over the rows of KL(softmax(target_logits) ‖ softmax(logits)). The target has no gradient."""
    target = target_logits.detach().log_softmax(1)
    return F.kl_div(logits.log_softmax(1), target, reduction="sum", log_target=True) / max(1, len(logits))
