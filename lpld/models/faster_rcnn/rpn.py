"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from lpld.box_ops import clip_boxes, decode_boxes, is_larger_than
from lpld.config.architecture import RpnConfig
from lpld.models.faster_rcnn.anchors import AnchorGenerator
from lpld.models.faster_rcnn.layers import Conv2d
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.sampling import sample_boxes
from lpld.models.faster_rcnn.structures import Features
from lpld.structures import ImageSize, Targets


class LevelPredictions(NamedTuple):
    anchors: Tensor  # (A, 4)
    outputs: Tensor  # (N, A, 5): the objectness logit, then the deltas


class RegionProposalNetwork(nn.Module):
    def __init__(self, config: RpnConfig, channels: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.config = config
        self.anchors_per_cell = len(config.anchor_sizes[0]) * len(config.anchor_ratios)
        self.convs = nn.Sequential(*(Conv2d(channels, channels, 3, relu=True) for _ in range(config.convs)))
        self.objectness = Conv2d(channels, self.anchors_per_cell, 1)
        self.deltas = Conv2d(channels, 4 * self.anchors_per_cell, 1)
        self.anchor_generator = AnchorGenerator(config, strides)
        self.nms = NonMaxSuppression(config.nms_iou)

    def predict_proposals(self, features: Features, max_count: int) -> list[Tensor]:
        """Each image's best boxes (R, 4) after NMS, for inference."""
        levels = self._predict_levels(features)
        return self._select_proposals(levels, features.image_sizes, self.config.test_pre_nms, max_count)

    def compute_losses(
        self, features: Features, targets: Sequence[Targets], generator: Generator | None
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The RPN's two losses, and each image's proposals for training the box head."""
        config = self.config
        levels = self._predict_levels(features)
        anchors = torch.cat([level.anchors for level in levels])
        loss_sums = []
        for image_index, image_targets in enumerate(targets):
            sample = sample_boxes(anchors, image_targets, config, generator)
            outputs = self._gather_outputs(features, levels, image_index, sample.indices)
            objectness_loss = F.binary_cross_entropy_with_logits(
                outputs[:, 0], sample.is_positive.float(), reduction="none"
            )
            box_regression_loss = sample.compute_box_regression_loss(outputs[:, 1:], config.smooth_l1_beta)
            loss_sums.append(torch.stack([objectness_loss, box_regression_loss]) @ sample.weights)
        losses = torch.stack(loss_sums).mean(0) / config.samples
        proposals = self._select_proposals(
            levels, features.image_sizes, config.train_pre_nms, config.train_post_nms
        )
        return dict(zip(["rpn_class", "rpn_box"], losses, strict=True)), proposals

    def _predict_levels(self, features: Features) -> list[LevelPredictions]:
        anchors = self.anchor_generator(features.rpn_maps, features.padded_size)
        levels = []
        for feature_map, level_anchors in zip(features.rpn_maps, anchors, strict=True):
            hidden = self.convs(feature_map).permute(0, 2, 3, 1).flatten(0, 2)
            outputs = self._predict_cells(hidden).reshape(len(features.image_sizes), -1, 5)
            levels.append(LevelPredictions(level_anchors, outputs))
        return levels

    def _predict_cells(self, hidden: Tensor) -> Tensor:
        """Apply both 1 × 1 output convolutions in fp32: (cells, C) → (cells, anchors per cell, 5)."""
        hidden = hidden.float()
        logits = F.linear(hidden, self.objectness.weight.flatten(1), self.objectness.bias)
        deltas = F.linear(hidden, self.deltas.weight.flatten(1), self.deltas.bias)
        return torch.cat([logits[:, :, None], deltas.reshape(-1, self.anchors_per_cell, 4)], 2)

    def _gather_outputs(
        self, features: Features, levels: Sequence[LevelPredictions], image_index: int, indices: Tensor
    ) -> Tensor:
        """The outputs (S, 5) of one image's anchors at `indices`, which count through all levels."""
        return torch.cat([level.outputs[image_index] for level in levels]).index_select(0, indices)

    @torch.no_grad()
    def _select_proposals(
        self,
        levels: Sequence[LevelPredictions],
        image_sizes: Sequence[ImageSize],
        pre_nms_count: int,
        post_nms_count: int,
    ) -> list[Tensor]:
        proposals = []
        for image_index, image_size in enumerate(image_sizes):
            boxes, logits, level_indices = self._decode_top_anchors(levels, image_index, pre_nms_count)
            boxes = clip_boxes(boxes, image_size)
            is_valid = is_larger_than(boxes, self.config.min_size) & logits.isfinite()
            groups = level_indices if len(levels) > 1 else None
            indices = self.nms(boxes, logits, groups, is_valid, post_nms_count)
            proposals.append(self.nms.gather(boxes, indices))
        return proposals

    def _decode_top_anchors(
        self, levels: Sequence[LevelPredictions], image_index: int, count: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes, logits and level indices of the `count` best anchors of each level."""
        boxes, logits, level_indices = [], [], []
        for level_index, (anchors, outputs) in enumerate(levels):
            # Slicing, unlike min(), keeps the count dynamic in an ONNX export.
            top_logits, indices = outputs[image_index, :, 0].topk(anchors[:count].shape[0])
            deltas = outputs[image_index, indices, 1:]
            boxes.append(decode_boxes(anchors[indices], deltas, self.config.box_weights))
            logits.append(top_logits)
            level_indices.append(torch.full_like(indices, level_index))
        return torch.cat(boxes), torch.cat(logits), torch.cat(level_indices)
