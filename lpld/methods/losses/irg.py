"""IRG, the instance relation graph of VS, Oza and Patel (CVPR 2023), as its released code behaves."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from lpld.config.method import IrgConfig
from lpld.methods.losses.base import DistillationLoss, compute_kl_divergence
from lpld.models.base import Detector
from lpld.structures import Candidates
from lpld.utils.errors import LpldError


class InstanceRelationGraphLoss(DistillationLoss):
    def __init__(self, config: IrgConfig) -> None:
        super().__init__()
        self.config = config

    def setup(self, detector: Detector) -> None:
        width = _get_classifier(detector).in_features
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        widths = (width, self.config.graph_width, self.config.graph_width, width)
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths)]
        for layer in layers:
            nn.init.xavier_normal_(layer.weight, self.config.xavier_gain)
            nn.init.zeros_(layer.bias)
        self.layers = nn.ModuleList(layers)
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(2)
        )

    def compute_relations(self, embeddings: Tensor) -> Tensor:
        """(R, D) → (R, R)."""
        return self.query(embeddings) @ self.key(embeddings).T

    def propagate_embeddings(self, embeddings: Tensor, relations: Tensor) -> Tensor:
        adjacency = F.normalize(relations.square(), p=1, dim=1)
        for layer in self.layers:
            embeddings = layer(adjacency @ embeddings).relu()
        return embeddings

    def compute_contrastive_loss(self, embeddings: Tensor, relations: Tensor) -> Tensor:
        queries, keys = (F.normalize(projection(embeddings), dim=1) for projection in self.projections)
        log_probabilities = (queries @ keys.T / self.config.temperature).log_softmax(1)
        if not len(embeddings):
            return log_probabilities.sum()
        minimum, maximum = relations.detach().aminmax(dim=1, keepdim=True)
        is_positive = relations - minimum > self.config.positive_threshold * (maximum - minimum)
        is_positive.fill_diagonal_(True)
        return -((log_probabilities * is_positive).sum(1) / is_positive.sum(1)).mean()

    def forward(
        self, student_output: Candidates, teacher_output: Candidates, student: Detector, teacher: Detector
    ) -> dict[str, Tensor]:
        student_relations = self.compute_relations(student_output.embeddings)
        student_graph = self.propagate_embeddings(student_output.embeddings, student_relations)
        teacher_relations = self.compute_relations(teacher_output.embeddings)
        teacher_graph = self.propagate_embeddings(teacher_output.embeddings, teacher_relations)
        student_graph_logits = student.restrict_logits(_get_classifier(student)(student_graph))
        teacher_graph_logits = teacher.restrict_logits(_get_classifier(teacher)(teacher_graph))
        contrastive_loss = self.compute_contrastive_loss(student_output.embeddings, student_relations)
        return {
            "irg_student_teacher": compute_kl_divergence(student_output.logits, teacher_output.logits),
            "irg_student_graph": compute_kl_divergence(student_graph_logits, student_output.logits),
            "irg_teacher_graph": compute_kl_divergence(teacher_graph_logits, teacher_output.logits),
            "irg_contrast": self.config.contrastive_weight * contrastive_loss,
        }


def _get_classifier(detector: Detector) -> nn.Linear:
    classifier = detector.get_classifier()
    if classifier is None:
        raise LpldError(
            f"IRG needs a linear box classifier, which {detector.name} lacks. Choose another method=."
        )
    return classifier
