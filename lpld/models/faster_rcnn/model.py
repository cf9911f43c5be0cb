"""Faster R-CNN (Ren et al., 2015). No result depends on `self.training`."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from lpld.box_ops import clip_boxes, decode_boxes, is_larger_than
from lpld.config.architecture import FasterRcnnConfig
from lpld.config.model import AdaptationRecipe
from lpld.models.base import Detector, FeatureMapSpec, LossOptions
from lpld.models.faster_rcnn.backbones import ResNet, Vgg, get_stage_channels
from lpld.models.faster_rcnn.fpn import FeaturePyramid
from lpld.models.faster_rcnn.heads import FcHead, Res5Head
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.pooling import RoiPooler
from lpld.models.faster_rcnn.rpn import RegionProposalNetwork
from lpld.models.faster_rcnn.sampling import SampledBoxes, sample_boxes
from lpld.models.faster_rcnn.structures import Features, ImageBatch, RoiPredictions
from lpld.resizing import ShortestEdgeResize
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets, get_image_size

# `fast_mode` reduces the number of RoIs in the box head, which dominates the cost of a step.
FAST_PROPOSAL_FRACTION = 1 / 3
FAST_MIN_PROPOSALS = 100
FAST_MAX_SAMPLES = 48


class FasterRcnn(Detector):
    """The weights are uninitialized: load a state dict, or use `initialize_detector`."""

    family = "faster_rcnn"
    supports_fast_mode = True
    uses_all_parameters = True
    mean: Tensor
    std: Tensor

    def __init__(self, architecture: FasterRcnnConfig, classes: Sequence[str]) -> None:
        pixels = architecture.pixels
        backbone = architecture.backbone
        head = architecture.head
        resize = ShortestEdgeResize(pixels.short_side, pixels.max_side, pixels.resize)
        super().__init__(architecture.name, classes, resize)
        self.architecture = architecture
        self.register_buffer("mean", torch.tensor(pixels.mean), persistent=False)
        self.register_buffer("std", torch.tensor(pixels.std), persistent=False)

        self.backbone = Vgg(backbone) if backbone.name == "vgg16" else ResNet(backbone)
        middle_channels = get_stage_channels(backbone, backbone.middle_stage)
        self.feature_map_spec = FeatureMapSpec(middle_channels, stride=2**backbone.middle_stage)
        channels = get_stage_channels(backbone, backbone.last_stage)
        self.pyramid: FeaturePyramid | None = None
        if architecture.pyramid:
            stages = range(architecture.pyramid.first_stage, backbone.last_stage + 1)
            stage_channels = [get_stage_channels(backbone, stage) for stage in stages]
            self.pyramid = FeaturePyramid(architecture.pyramid, stage_channels, backbone.norm_eps)
            channels = architecture.pyramid.channels

        strides = architecture.strides
        self.rpn = RegionProposalNetwork(architecture.rpn, channels, strides)
        roi_strides = strides[:-1] or strides  # a pyramid's extra level serves only the RPN
        pooler = RoiPooler(roi_strides, head.pool_size, head.sampling_ratio, head.aligned)
        self.head: Res5Head | FcHead
        if head.kind == "res5":
            self.head = Res5Head(head, backbone, pooler)
        else:
            self.head = FcHead(head, channels, backbone.norm_eps, pooler)
        self.classifier = nn.Linear(self.head.embedding_width, len(classes) + 1)
        self.regressor = nn.Linear(self.head.embedding_width, 4 * len(classes))
        self.nms = NonMaxSuppression(head.nms_iou)

    @classmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str]) -> Self:
        # Not `cls`, which is a subclass after `apply_optimizations`.
        return FasterRcnn(FasterRcnnConfig.model_validate(config), classes)  # type: ignore[return-value]

    def get_config(self) -> dict[str, Any]:
        return self.architecture.model_dump(mode="json")

    def with_short_side(self, short_side: int) -> Self:
        return self.clone(self.architecture.with_short_side(short_side).model_dump(mode="json"))

    def create_student(self, recipe: AdaptationRecipe) -> Self:
        config = self.get_config()
        config["head"]["samples"] = recipe.samples or config["head"]["samples"]
        config["rpn"]["train_post_nms"] = recipe.proposals or config["rpn"]["train_post_nms"]
        return self.clone(config)

    def get_classifier(self) -> nn.Linear:
        return self.classifier

    def get_norm_layers(self, max_stride: int | None = None) -> dict[str, nn.Module]:
        """Each norm has the name of its convolution."""
        if not isinstance(self.backbone, ResNet):
            return {}
        stages: dict[str, nn.Module] = {"backbone.stem": self.backbone.stem}
        stages |= {f"backbone.stages.{name}": stage for name, stage in self.backbone.stages.items()}
        layers = {}
        for stage_number, (prefix, stage) in enumerate(stages.items(), start=1):
            if max_stride is None or 2**stage_number <= max_stride:
                for name, module in stage.named_modules(prefix=prefix):
                    if name.endswith(".norm"):
                        layers[name.removesuffix(".norm")] = module
        return layers

    def run_backbone(self, images: Sequence[Tensor]) -> None:
        self.backbone(self.preprocess_images(images).pixels)

    def preprocess_images(self, images: Sequence[Tensor]) -> ImageBatch:
        """Normalize, pad and stack resized RGB images (3, H, W) on 0–255."""
        sizes = [get_image_size(image) for image in images]
        divisor = self.architecture.pixels.pad_to
        padded_height = (max(height for height, _ in sizes) + divisor - 1) // divisor * divisor
        padded_width = (max(width for _, width in sizes) + divisor - 1) // divisor * divisor
        padded_images = []
        for image, (height, width) in zip(images, sizes, strict=True):
            pixels = image.to(self.device, non_blocking=True).permute(1, 2, 0).float()
            if self.architecture.pixels.bgr:
                pixels = pixels.flip(2)
            pixels = (pixels - self.mean) / self.std
            padded_images.append(F.pad(pixels, (0, 0, 0, padded_width - width, 0, padded_height - height)))
        return ImageBatch(torch.stack(padded_images).to(self.compute_dtype).permute(0, 3, 1, 2), sizes)

    def extract_features(self, batch: ImageBatch) -> Features:
        config = self.architecture.backbone
        stage_outputs = self.backbone(batch.pixels)
        feature_maps = self.pyramid(stage_outputs) if self.pyramid else stage_outputs[-1:]
        return Features(
            rpn_maps=feature_maps,
            roi_maps=feature_maps[: len(self.head.pooler.strides)],
            middle_map=stage_outputs[config.middle_stage - config.last_stage - 1],
            image_sizes=batch.image_sizes,
            padded_size=(batch.pixels.shape[2], batch.pixels.shape[3]),
        )

    def predict_rois(self, features: Features, boxes: Sequence[Tensor]) -> list[RoiPredictions]:
        """Run the box head on each image's boxes (R, 4)."""
        embeddings = self.head(features.roi_maps, boxes)
        deltas = self.regressor(embeddings).reshape(-1, len(self.classes), 4)
        rois = RoiPredictions(torch.cat(list(boxes)), embeddings, self.classifier(embeddings), deltas)
        offsets = accumulate((image_boxes.shape[0] for image_boxes in boxes), initial=0)
        return [rois.select(slice(start, end)) for start, end in pairwise(offsets)]

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        return self._select_detections(candidates, image_size, min_score)

    def _select_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None
    ) -> Detections:
        config = self.architecture.head
        scores = candidates.logits.softmax(1)[:, :-1]
        classes = torch.arange(len(self.classes), device=scores.device).expand_as(scores).flatten()
        scores = scores.flatten()
        boxes = clip_boxes(candidates.boxes[:, :-1].flatten(0, 1), image_size)
        threshold = config.min_score if min_score is None else min_score
        is_valid = (scores > threshold) & is_larger_than(boxes, 0)
        indices = self.nms(boxes, scores, classes, is_valid, config.max_detections)
        return Detections(boxes, scores, classes).map(lambda column: self.nms.gather(column, indices))

    def _decode_candidates(self, rois: RoiPredictions) -> Candidates:
        proposals = rois.boxes[:, None]
        boxes = decode_boxes(proposals, rois.deltas.detach(), self.architecture.head.box_weights)
        return Candidates(torch.cat([boxes, proposals], 1), rois.logits, rois.boxes, rois.embeddings)

    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        return self._predict_batch(self.preprocess_images(images), min_score)

    def _predict_batch(self, batch: ImageBatch, min_score: float | None) -> list[DetectorOutput]:
        count = self.architecture.rpn.test_post_nms
        if self.fast_mode:
            count = min(count, max(FAST_MIN_PROPOSALS, math.ceil(count * FAST_PROPOSAL_FRACTION)))
        features = self.extract_features(batch)
        proposals = self.rpn.predict_proposals(features, count)
        outputs = []
        for index, rois in enumerate(self.predict_rois(features, proposals)):
            candidates = self._decode_candidates(rois)
            detections = self._select_detections(candidates, batch.image_sizes[index], min_score)
            outputs.append(DetectorOutput(candidates, detections, features.middle_map[index]))
        return outputs

    def _compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        teacher_candidates: Sequence[Candidates] | None,
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        extra_boxes = [candidates.reference_boxes for candidates in teacher_candidates or []]
        batch = self.preprocess_images(images)
        return self._compute_batch_losses(batch, targets, extra_boxes, generator, options)

    def _compute_batch_losses(
        self,
        batch: ImageBatch,
        targets: Sequence[Targets],
        extra_boxes: Sequence[Tensor],
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        """The losses, and the candidates at `extra_boxes`, which has one tensor per image or is empty."""
        config = self.architecture.head
        features = self.extract_features(batch)
        losses, proposals = self.rpn.compute_losses(features, targets, generator)

        max_rows = FAST_MAX_SAMPLES if self.fast_mode and config.samples > FAST_MAX_SAMPLES else None
        samples = []
        for boxes, image_targets in zip(proposals, targets, strict=True):
            if options.append_targets:
                boxes = torch.cat([boxes, image_targets.boxes])
            samples.append(sample_boxes(boxes, image_targets, config, generator, max_rows))
        sample_count = torch.cat([sample.weights for sample in samples]).sum().clamp(min=1)
        if not options.classification:  # the box loss needs only the positives, which come first
            max_positives = max(1, int(config.samples * config.positive_share))
            samples = [sample.select(slice(max_positives)) for sample in samples]

        loss_sums, extra_rois = self._run_box_head(
            features, samples, extra_boxes or [sample.boxes[:0] for sample in samples], options
        )
        names = ["roi_class", "roi_box"] if options.classification else ["roi_box"]
        losses.update(zip(names, loss_sums / sample_count, strict=True))
        return losses, [self._decode_candidates(rois) for rois in extra_rois if extra_boxes]

    def _run_box_head(
        self,
        features: Features,
        samples: Sequence[SampledBoxes],
        extra_boxes: Sequence[Tensor],
        options: LossOptions,
    ) -> tuple[Tensor, list[RoiPredictions]]:
        """The loss sums over all images' samples, and the predictions for each image's `extra_boxes`."""
        boxes = [torch.cat([sample.boxes, extra]) for sample, extra in zip(samples, extra_boxes, strict=True)]
        loss_sums = []
        extra_rois = []
        for rois, sample in zip(self.predict_rois(features, boxes), samples, strict=True):
            count = len(sample.boxes)
            loss_sums.append(self._sum_roi_losses(rois.select(slice(count)), sample, options))
            extra_rois.append(rois.select(slice(count, None)))
        return torch.stack(loss_sums).sum(0), extra_rois

    def _sum_roi_losses(self, rois: RoiPredictions, sample: SampledBoxes, options: LossOptions) -> Tensor:
        """The weighted sums of the classification loss, if enabled, and of the box regression loss."""
        deltas = rois.deltas.gather(1, sample.classes[:, None, None].expand(-1, 1, 4))[:, 0]
        box_regression_loss = sample.compute_box_regression_loss(
            deltas, self.architecture.head.smooth_l1_beta
        )
        if not options.classification:
            return box_regression_loss[None] @ sample.weights
        labels = sample.classes.where(sample.is_positive, len(self.classes))
        classification_loss = F.cross_entropy(rois.logits, labels, reduction="none")
        return torch.stack([classification_loss, box_regression_loss]) @ sample.weights
