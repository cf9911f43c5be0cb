"""Low-confidence pseudo label distillation."""

import torch.nn.functional as F
from torch import Tensor

from lpld.config.method import Lpl
from lpld.methods.losses.base import DistillationLoss
from lpld.methods.pseudo_labels import compute_mining_statistics, mine_low_confidence_labels
from lpld.models.base import Detector
from lpld.structures import Candidates, Detections


def compute_lpld_loss(student_output: Candidates, teacher_output: Candidates) -> Tensor:
    """Eq. 8 without its weight, over the LPL of one image; zero if there are none."""
    log_q = teacher_output.logits[:, :-1].log_softmax(1)  # the target's background probability is zero
    log_p = student_output.logits.log_softmax(1)[:, :-1]
    divergence = (log_q.exp() * (log_q - log_p)).sum(1)  # Eq. 6
    distance = 1 - F.cosine_similarity(student_output.embeddings.detach(), teacher_output.embeddings)  # Eq. 7
    return (distance * divergence).sum() / max(1, len(teacher_output))


class LplDistillationLoss(DistillationLoss):
    count_name = "lpl"

    def __init__(self, thresholds: Lpl) -> None:
        super().__init__()
        self.thresholds = thresholds

    def select_candidates(self, candidates: Candidates, hpl: Detections) -> Tensor:
        statistics = compute_mining_statistics(candidates, hpl.boxes)
        return mine_low_confidence_labels(statistics, self.thresholds).after_lc.nonzero()[:, 0]

    def forward(
        self, student_output: Candidates, teacher_output: Candidates, student: Detector, teacher: Detector
    ) -> dict[str, Tensor]:
        return {"lpld": compute_lpld_loss(student_output, teacher_output)}
