"""Target-domain class prototypes, which correct the teacher's class probabilities.

The box head is fitted to the source and confuses classes in other domains. The backbone's mid-level features
are less specific, and the HPL show where each class lies among them in the target.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import roi_align

from lpld.config.method import PrototypeConfig
from lpld.methods.pseudo_labels import filter_by_score
from lpld.models.base import Detector, FeatureMapSpec
from lpld.structures import DetectorOutput, ImageSize


class PrototypeFit(NamedTuple):
    class_count: int  # classes with at least `min_examples` HPL
    agreement: float  # leave-one-out accuracy of the nearest prototype, averaged over those classes
    is_reliable: bool


class Prototypes(nn.Module):
    """`correct_output` is the identity unless `fit` reached `min_agreement`."""

    center: Tensor  # (D,)
    directions: Tensor  # (K, D), scaled so that a dot product with a unit vector is a logit
    has_prototype: Tensor  # (K,)

    def __init__(self, config: PrototypeConfig, feature_map: FeatureMapSpec, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.stride = feature_map.stride
        width = feature_map.channels * config.grid_size**2
        self.register_buffer("center", torch.zeros(width))
        self.register_buffer("directions", torch.zeros(class_count, width))
        self.register_buffer("has_prototype", torch.zeros(class_count, dtype=torch.bool))

    def _pool_features(self, output: DetectorOutput, boxes: Tensor) -> Tensor:
        assert output.feature_map is not None
        feature_map = output.feature_map[None].float()
        pooled = roi_align(feature_map, [boxes], self.config.grid_size, 1 / self.stride, 2, aligned=True)
        return pooled.permute(0, 2, 3, 1).flatten(1)

    def _collect_examples(self, outputs: Iterable[DetectorOutput], threshold: float) -> dict[int, Tensor]:
        """The features (N, D) of each class that has enough detections above `threshold`."""
        examples: dict[int, list[Tensor]] = defaultdict(list)
        for output in outputs:
            hpl = filter_by_score(output.detections, threshold)
            for label, features in zip(
                hpl.classes.tolist(), self._pool_features(output, hpl.boxes), strict=True
            ):
                if len(examples[label]) < self.config.max_examples:
                    examples[label].append(features.to(self.center.device, copy=True))
        return {
            label: torch.stack(rows)
            for label, rows in examples.items()
            if len(rows) >= self.config.min_examples
        }

    def fit(self, outputs: Iterable[DetectorOutput], threshold: float) -> PrototypeFit:
        """Fit to the detections whose score exceeds `threshold`."""
        examples = self._collect_examples(outputs, threshold)
        if len(examples) < 2:
            return PrototypeFit(len(examples), 0, is_reliable=False)

        center = torch.stack([features.mean(0) for features in examples.values()]).mean(0)
        normalized = [F.normalize(features - center) for features in examples.values()]
        sums = torch.stack([features.sum(0) for features in normalized])
        directions = F.normalize(sums)
        accuracies, deviations = [], []
        for index, features in enumerate(normalized):
            cosines = features @ directions.T
            cosines[:, index] = F.cosine_similarity(features, sums[index] - features)  # leave one out
            accuracies.append((cosines.argmax(1) == index).float().mean())
            deviations.append(cosines.std(1))
        agreement = float(torch.stack(accuracies).mean())
        is_reliable = agreement >= self.config.min_agreement
        if is_reliable:
            self.center.copy_(center)
            self.directions[list(examples)] = (
                directions * self.config.logit_std / torch.cat(deviations).mean()
            )
            self.has_prototype[list(examples)] = True
        return PrototypeFit(len(examples), agreement, is_reliable)

    def correct_output(
        self, output: DetectorOutput, teacher: Detector, image_size: ImageSize, epoch: float
    ) -> DetectorOutput:
        """Redistribute probability among the classes that have a prototype. All others keep theirs."""
        if not self.has_prototype.any():
            return output
        candidates = output.candidates
        foreground, background = candidates.logits[:, :-1], candidates.logits[:, -1:]
        features = self._pool_features(output, candidates.select_boxes(foreground.argmax(1)))
        prototype_logits = F.normalize(features - self.center) @ self.directions.T
        weight = self.config.initial_weight * 0.5 ** (epoch / self.config.half_life)
        mixed = foreground.lerp(prototype_logits, weight).where(self.has_prototype, -torch.inf)
        log_total = foreground.where(self.has_prototype, -torch.inf).logsumexp(1, keepdim=True)
        corrected = (mixed.log_softmax(1) + log_total).where(self.has_prototype, foreground)
        candidates = replace(candidates, logits=torch.cat([corrected, background], 1))
        detections = teacher.postprocess_detections(candidates, image_size)
        return output._replace(candidates=candidates, detections=detections)
