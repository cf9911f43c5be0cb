"""The teacher's probabilities as the box classifier's targets, instead of the HPL's classes.

A hard label discards the teacher's uncertainty, and makes an object below the threshold background.
"""

import torch
from torch import Tensor

from lpld.config.method import SoftLabelConfig
from lpld.methods.losses.base import DistillationLoss, compute_kl_divergence
from lpld.models.base import Detector
from lpld.structures import Candidates, Detections


class SoftLabelLoss(DistillationLoss):
    replaces_classification_loss = True

    def __init__(self, config: SoftLabelConfig) -> None:
        super().__init__()
        self.config = config

    def select_candidates(self, candidates: Candidates, hpl: Detections) -> Tensor:
        order = candidates.logits.log_softmax(1)[:, -1].argsort(stable=True)
        top, others = order[: self.config.top_count], order[self.config.top_count :]
        stride = max(1, len(others) // self.config.other_count)
        return torch.cat([top, others[::stride][: self.config.other_count]])

    def forward(
        self, student_output: Candidates, teacher_output: Candidates, student: Detector, teacher: Detector
    ) -> dict[str, Tensor]:
        return {"soft_labels": compute_kl_divergence(student_output.logits, teacher_output.logits)}
