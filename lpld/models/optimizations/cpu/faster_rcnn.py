"""Faster R-CNN's stages with less arithmetic and less memory, for a CPU."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpld.models.base import LossOptions
from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.rpn import LevelPredictions, RegionProposalNetwork
from lpld.models.faster_rcnn.sampling import SampledBoxes
from lpld.models.faster_rcnn.structures import Features, ImageBatch, RoiPredictions
from lpld.models.optimizations.base import OptimizedModule
from lpld.models.optimizations.convolution import FoldedConv2d, flatten_channels_last
from lpld.models.optimizations.cpu.chunks import split_range, sum_losses_in_chunks
from lpld.models.optimizations.cpu.patches import unfold_patches
from lpld.models.optimizations.roi_heads import StridedRes5Head

# Larger chunks take more memory. Smaller ones take more time, since each reads or transforms every weight.
ROIS_PER_CHUNK = 300
ROIS_PER_TRAINING_CHUNK = 86
MIN_NMS_BATCH = 256


class EarlyStoppingNms(OptimizedModule, NonMaxSuppression):
    """Only better boxes can suppress a box, so boxes are added in order of score until enough are kept."""

    def forward(
        self, boxes: Tensor, scores: Tensor, groups: Tensor | None, is_valid: Tensor, max_count: int
    ) -> Tensor:
        indices = is_valid.nonzero()[:, 0]
        order = indices[scores[indices].argsort(descending=True, stable=True)]
        kept = order[:0]
        start = 0
        while len(kept) < max_count and start < len(order):
            end = start + max(2 * (max_count - len(kept)), start // 2, MIN_NMS_BATCH)
            kept = self._suppress_among(torch.cat([kept, order[start:end]]), boxes, scores, groups)
            start = end
        return kept[:max_count]


class SparseGradientRpn(OptimizedModule, RegionProposalNetwork):
    """Only sampled anchors have a gradient. On large maps they are recomputed from their receptive fields."""

    def _is_sparse(self, features: Features) -> bool:
        cell_count = sum(feature_map.shape[2:].numel() for feature_map in features.rpn_maps)
        return cell_count > 2 * self.config.samples * self.config.convs**3

    def _predict_levels(self, features: Features) -> list[LevelPredictions]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self._is_sparse(features)):
            return super()._predict_levels(features)

    def _gather_outputs(
        self, features: Features, levels: Sequence[LevelPredictions], image_index: int, indices: Tensor
    ) -> Tensor:
        if not self._is_sparse(features):
            return super()._gather_outputs(features, levels, image_index, indices)
        cell_indices, is_inside = self._locate_receptive_fields(features, indices // self.anchors_per_cell)
        # Permuting before selecting the image keeps the gradient channels-last.
        table = torch.cat([x.permute(0, 2, 3, 1)[image_index].flatten(0, 1) for x in features.rpn_maps])
        hidden = F.embedding(cell_indices * is_inside, table)  # (S, size, size, C)
        conv: Any
        for conv in self.convs:
            patches = unfold_patches(hidden * is_inside[..., None])
            weight = flatten_channels_last(conv.weight).to(hidden.dtype)
            hidden = F.linear(patches, weight, conv.bias.to(hidden.dtype)).relu()
            is_inside = is_inside[:, 1:-1, 1:-1]
        anchor_indices = (indices % self.anchors_per_cell)[:, None, None].expand(-1, 1, 5)
        return self._predict_cells(hidden.flatten(1)).gather(1, anchor_indices)[:, 0]

    def _locate_receptive_fields(self, features: Features, cell_indices: Tensor) -> tuple[Tensor, Tensor]:
        """The indices (S, size, size) of the cells around each cell, and the mask of those inside its map."""
        map_sizes = torch.tensor([feature_map.shape[2:] for feature_map in features.rpn_maps])
        level_ends = map_sizes.prod(1).cumsum(0)
        levels = torch.bucketize(cell_indices, level_ends, right=True)
        height, width = map_sizes[levels].T[:, :, None, None]
        level_start = level_ends[levels][:, None, None] - height * width
        centers = cell_indices[:, None, None] - level_start
        offsets = torch.arange(-len(self.convs), len(self.convs) + 1)
        y = centers // width + offsets[:, None]
        x = centers % width + offsets
        return level_start + y * width + x, (y >= 0) & (y < height) & (x >= 0) & (x < width)


def _as_batch(image_index: int, boxes: Tensor) -> list[Tensor]:
    """Per-image boxes in which only the image at `image_index` has any."""
    return [boxes[:0]] * image_index + [boxes]


class ProjectedRes5Head(StridedRes5Head):
    """res5's two 1 × 1 input convolutions commute with RoIAlign, so they run once on the feature map.

    `forward` takes the two results of `project`.
    """

    def _get_input_convs(self) -> list[FoldedConv2d]:
        block: Any = self.res5[0]
        return [block.conv1, block.shortcut]

    def project(self, feature_map: Tensor) -> list[Tensor]:
        """Without the biases: the weights of a bin that reaches outside the map sum to less than 1."""
        cells = feature_map.permute(0, 2, 3, 1)
        weights = [conv.get_folded_weights(cells.dtype)[0] for conv in self._get_input_convs()]
        return [F.linear(cells, flatten_channels_last(weight)).permute(0, 3, 1, 2) for weight in weights]

    def get_per_roi_parameters(self) -> list[nn.Parameter]:
        """The parameters that `forward` reads, which excludes those of `project`."""
        projected = {conv.weight for conv in self._get_input_convs()}
        return [parameter for parameter in self.parameters() if parameter not in projected]

    def forward(self, feature_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        embeddings = [torch.zeros(0, self.embedding_width)]
        for image_index, image_boxes in enumerate(boxes):
            for rows in split_range(len(image_boxes), ROIS_PER_CHUNK) if len(image_boxes) else []:
                embeddings.append(self._embed(feature_maps, _as_batch(image_index, image_boxes[rows])))
        return torch.cat(embeddings)

    def _embed(self, projected_maps: Sequence[Tensor], boxes: Sequence[Tensor]) -> Tensor:
        block: Any = self.res5[0]
        x = self._pool_and_add_bias(block.conv1, projected_maps[0], boxes)
        shortcut = self._pool_and_add_bias(block.shortcut, projected_maps[1], boxes)
        x = block.conv3(block.conv2(x.relu_()), shortcut)
        return self._average_bins(self.res5[1:](x))

    def _pool_and_add_bias(
        self, conv: FoldedConv2d, projected_map: Tensor, boxes: Sequence[Tensor]
    ) -> Tensor:
        bins = self.pooler([projected_map], boxes, self.bin_stride * conv.stride[0])
        bias = conv.get_norm_affine(bins.dtype)[1][:, None, None]
        # `bins` is a view, and autograd copies a view that is changed in place.
        return bins + bias if bins.requires_grad else bins.add_(bias)


class ChunkedFasterRcnn(OptimizedModule, FasterRcnn):
    """Differentiates a res5 head in chunks of RoIs, since its activations dominate a step's memory."""

    def extract_features(self, batch: ImageBatch) -> Features:
        features = super().extract_features(batch)
        if isinstance(self.head, ProjectedRes5Head):
            return features._replace(roi_maps=self.head.project(features.roi_maps[0]))
        return features

    def _run_box_head(
        self,
        features: Features,
        samples: Sequence[SampledBoxes],
        extra_boxes: Sequence[Tensor],
        options: LossOptions,
    ) -> tuple[Tensor, list[RoiPredictions]]:
        if not isinstance(self.head, ProjectedRes5Head):
            return super()._run_box_head(features, samples, extra_boxes, options)

        def compute_chunk_losses(image_index: int, sample: SampledBoxes) -> Tensor:
            rois = self.predict_rois(features, _as_batch(image_index, sample.boxes))[image_index]
            return self._sum_roi_losses(rois, sample, options)

        chunks = [
            partial(compute_chunk_losses, image_index, sample.select(rows))
            for image_index, sample in enumerate(samples)
            for rows in split_range(len(sample.boxes), ROIS_PER_TRAINING_CHUNK)
        ]
        inputs = [*features.roi_maps, *self.head.get_per_roi_parameters()]
        inputs += [*self.classifier.parameters(), *self.regressor.parameters()]
        return sum_losses_in_chunks(chunks, inputs), self.predict_rois(features, extra_boxes)
