"""torchvision's RetinaNet, FCOS and Faster R-CNN behind the `Detector` interface."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import fastrcnn_loss

from lpld.box_ops import clip_boxes, is_larger_than, pairwise_iou
from lpld.config.model import AdaptationRecipe
from lpld.models.adapters import dense
from lpld.models.adapters.torchvision.config import TorchvisionConfig, build_model, get_output_channels
from lpld.models.base import Detector, FeatureMapSpec, LossOptions
from lpld.resizing import ShortestEdgeResize
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets, get_image_size

FEATURE_MAP_STRIDE = 16
MIN_BOX_SIDE = 0.01  # RoIHeads drops smaller detections


class Features(NamedTuple):
    images: ImageList
    levels: dict[str, Tensor]  # the FPN's outputs, (B, C, H, W) each
    feature_map: Tensor  # (B, C, H, W), from the backbone


class TorchvisionDetector(Detector):
    """The preprocessing and backbone that all kinds share. `from_config` returns a subclass."""

    family = "torchvision"

    def __init__(self, config: TorchvisionConfig, classes: Sequence[str]) -> None:
        arguments = config.get_builder_arguments()
        resize = ShortestEdgeResize(arguments["min_size"], arguments["max_size"], "tensor")
        super().__init__(config.name, classes, resize)
        self.config = config
        self.model = build_model(config, len(classes)).eval()
        stages = dense.iterate_stages(self.model.backbone.body)
        self.feature_layer_name = [name for name, _, stride in stages if stride == FEATURE_MAP_STRIDE][-1]
        channels = get_output_channels(self.model.backbone.body[self.feature_layer_name])
        self.feature_map_spec = FeatureMapSpec(channels, FEATURE_MAP_STRIDE)

    @classmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str]) -> Self:
        validated = TorchvisionConfig.model_validate(config)
        detector_type = TwoStageDetector if validated.kind == "fasterrcnn" else DenseDetector
        return cast(Self, detector_type(validated, classes))

    def get_config(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    def with_short_side(self, short_side: int) -> Self:
        arguments = self.config.get_builder_arguments()
        max_size = round(arguments["max_size"] * short_side / arguments["min_size"])
        config = self.get_config()
        config["arguments"] |= {"min_size": short_side, "max_size": max_size}
        return self.clone(config)

    def get_norm_layers(self, max_stride: int | None = None) -> dict[str, nn.Module]:
        return dense.find_norm_layers(self.model.backbone.body, "model.backbone.body", max_stride)

    def run_backbone(self, images: Sequence[Tensor]) -> None:
        self._extract_features(images)

    def _extract_features(self, images: Sequence[Tensor]) -> Features:
        transform = self.model.transform
        normalized = [transform.normalize(image.to(self.device, non_blocking=True) / 255) for image in images]
        batch = transform.batch_images(normalized, transform.size_divisible)
        body = self.model.backbone.body
        outputs = {}
        hidden = batch
        with self.autocast():
            for name, stage in body.items():
                outputs[name] = hidden = stage(hidden)
            levels = self.model.backbone.fpn(
                {level: outputs[name] for name, level in body.return_layers.items()}
            )
        return Features(
            ImageList(batch, [get_image_size(image) for image in images]),
            {name: level.float() for name, level in levels.items()},  # anchors take this dtype
            outputs[self.feature_layer_name],
        )

    def _crop_feature_map(self, features: Features, index: int) -> Tensor:
        rows, columns = (math.ceil(side / FEATURE_MAP_STRIDE) for side in features.images.image_sizes[index])
        return features.feature_map[index, :, :rows, :columns].float()

    def _convert_targets(self, targets: Sequence[Targets]) -> list[dict[str, Tensor]]:
        converted = []
        for target in targets:
            boxes = target.boxes.to(self.device)
            labels = target.classes.to(self.device) + self.config.first_label
            is_valid = is_larger_than(boxes, 0)  # an empty box has infinite regression targets
            converted.append({"boxes": boxes[is_valid], "labels": labels[is_valid]})
        return converted


class DenseDetector(TorchvisionDetector):
    """RetinaNet and FCOS."""

    def _run_head(self, features: Features) -> tuple[dict[str, Tensor], list[dense.AnchorPredictions]]:
        """The library's head outputs in fp32, and the same decoded."""
        levels = list(features.levels.values())
        hidden: list[Tensor] = []
        tower = self.model.head.classification_head.conv
        with tower.register_forward_hook(lambda _, __, output: hidden.append(output)), self.autocast():
            outputs = {name: output.float() for name, output in self.model.head(levels).items()}
        cell_features = torch.cat([level.flatten(2) for level in hidden], 2).transpose(1, 2)

        logits = outputs["cls_logits"][..., self.config.first_label :]
        if self.config.kind == "retinanet":
            decode_boxes = self.model.box_coder.decode_single
        else:
            decode_boxes = self.model.box_coder.decode
            # FCOS's score is the geometric mean of the class probability and the centerness.
            log_scores = ((F.logsigmoid(logits) + F.logsigmoid(outputs["bbox_ctrness"])) / 2).clamp(max=-1e-7)
            logits = log_scores - (-log_scores.expm1()).log()
        predictions = []
        for index, anchors in enumerate(self.model.anchor_generator(features.images, levels)):
            boxes = decode_boxes(outputs["bbox_regression"][index], anchors)
            predictions.append(dense.AnchorPredictions(boxes, logits[index], anchors, cell_features[index]))
        return outputs, predictions

    def _count_anchors_per_level(self, features: Features) -> list[int]:
        anchors_per_cell = self.model.anchor_generator.num_anchors_per_location()[0]
        return [level.shape[2] * level.shape[3] * anchors_per_cell for level in features.levels.values()]

    def _detect_objects(
        self, features: Features, outputs: dict[str, Tensor], anchors: Tensor, min_score: float | None
    ) -> list[Detections]:
        counts = self._count_anchors_per_level(features)
        image_sizes = features.images.image_sizes
        default_min_score = self.model.score_thresh
        self.model.score_thresh = default_min_score if min_score is None else min_score
        try:
            results = self.model.postprocess_detections(
                {name: output.split(counts, 1) for name, output in outputs.items()},
                [anchors.split(counts)] * len(image_sizes),
                image_sizes,
            )
        finally:
            self.model.score_thresh = default_min_score
        detections = [
            Detections(result["boxes"], result["scores"], result["labels"] - self.config.first_label)
            for result in results
        ]
        return [per_image.filter(per_image.classes >= 0) for per_image in detections]

    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        features = self._extract_features(images)
        outputs, predictions = self._run_head(features)
        detections = self._detect_objects(features, outputs, predictions[0].anchors, min_score)
        class_mask = self.get_class_mask()
        return [
            DetectorOutput(
                prediction.select_best_candidates(class_mask),
                detections[index],
                self._crop_feature_map(features, index),
            )
            for index, prediction in enumerate(predictions)
        ]

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        return dense.select_detections(
            clip_boxes(candidates.boxes, image_size),
            candidates.logits[:, :-1].sigmoid(),
            image_size,
            min_score=self.model.score_thresh if min_score is None else min_score,
            nms_iou=self.model.nms_thresh,
            max_detections=self.model.detections_per_img,
        )

    def _compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        teacher_candidates: Sequence[Candidates] | None,
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        features = self._extract_features(images)
        outputs, predictions = self._run_head(features)
        candidates, has_class_loss = dense.align_with_teacher(
            predictions, targets, teacher_candidates, options
        )
        label_mask = F.pad(self.get_class_mask(), (self.config.first_label, 0), value=True)
        outputs["cls_logits"] = dense.mask_gradient(
            outputs["cls_logits"], has_class_loss[..., None] & label_mask
        )
        arguments: list[Any] = [
            self._convert_targets(targets),
            outputs,
            [prediction.anchors for prediction in predictions],
        ]
        if self.config.kind == "fcos":
            arguments.append(self._count_anchors_per_level(features))
        return self.model.compute_loss(*arguments), candidates


class TwoStageDetector(TorchvisionDetector):
    """Faster R-CNN. The library samples anchors and RoIs with the global RNG."""

    def create_student(self, recipe: AdaptationRecipe) -> Self:
        config = self.get_config()
        overrides = {"box_batch_size_per_image": recipe.samples, "rpn_post_nms_top_n_train": recipe.proposals}
        config["arguments"] |= {name: value for name, value in overrides.items() if value}
        return self.clone(config)

    def _run_box_head(self, features: Features, boxes: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings, logits and box deltas of all images' `boxes`, background first."""
        heads = self.model.roi_heads
        pooled = heads.box_roi_pool(features.levels, boxes, features.images.image_sizes)
        with self.autocast():
            embeddings = heads.box_head(pooled).float()
        return embeddings, *heads.box_predictor(embeddings)

    def _predict_rois(self, features: Features, boxes: list[Tensor]) -> list[Candidates]:
        embeddings, logits, deltas = self._run_box_head(features, boxes)
        references = torch.cat(boxes)
        decoded = self.model.roi_heads.box_coder.decode_single(deltas, references)
        decoded = decoded.unflatten(1, (len(self.classes) + 1, 4))
        candidates = Candidates(
            torch.cat([decoded[:, 1:], references[:, None]], 1), logits.roll(-1, 1), references, embeddings
        )
        row_counts = [per_image.shape[0] for per_image in boxes]  # ONNX tracing turns `len` into a constant
        return [candidates[start:end] for start, end in pairwise(accumulate(row_counts, initial=0))]

    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        features = self._extract_features(images)
        proposals, _ = self.model.rpn.eval()(features.images, features.levels)
        return [
            DetectorOutput(
                candidates,
                self.postprocess_detections(candidates, get_image_size(images[index]), min_score),
                self._crop_feature_map(features, index),
            )
            for index, candidates in enumerate(self._predict_rois(features, proposals))
        ]

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        heads = self.model.roi_heads
        boxes = clip_boxes(candidates.boxes[:, :-1], image_size)
        return dense.select_detections(
            boxes,
            candidates.logits.softmax(1)[:, :-1] * is_larger_than(boxes, MIN_BOX_SIDE),
            image_size,
            min_score=heads.score_thresh if min_score is None else min_score,
            nms_iou=heads.nms_thresh,
            max_detections=heads.detections_per_img,
        )

    def _sample_proposals(
        self, proposals: Tensor, target: dict[str, Tensor], ignored: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One image's sampled RoIs, their labels and their regression targets."""
        heads = self.model.roi_heads
        if not len(proposals):  # rpn_score_thresh can reject all, and the matcher then raises
            return proposals, target["labels"][:0], proposals
        (matches,), (labels,) = heads.assign_targets_to_proposals(
            [proposals], [target["boxes"]], [target["labels"]]
        )
        if ignored is not None:
            overlaps = (
                pairwise_iou(ignored.to(self.device), proposals) >= heads.proposal_matcher.low_threshold
            )
            labels = labels.masked_fill(overlaps.any(0) & (labels == 0), -1)
        (sampled,) = heads.subsample([labels])
        rois = proposals[sampled]
        matched_boxes = target["boxes"][matches[sampled]] if len(target["boxes"]) else rois
        return rois, labels[sampled], heads.box_coder.encode_single(matched_boxes, rois)

    def _compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        teacher_candidates: Sequence[Candidates] | None,
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        features = self._extract_features(images)
        library_targets = self._convert_targets(targets)
        proposals, losses = self.model.rpn.train()(features.images, features.levels, library_targets)
        if options.append_targets:
            target_boxes = [target["boxes"] for target in library_targets]
            proposals = self.model.roi_heads.add_gt_proposals(proposals, target_boxes)
        samples = map(
            self._sample_proposals, proposals, library_targets, [target.ignored for target in targets]
        )
        rois, labels, regression_targets = (list(column) for column in zip(*samples, strict=True))
        _, logits, deltas = self._run_box_head(features, rois)
        if len(logits):
            class_loss, losses["loss_box_reg"] = fastrcnn_loss(logits, deltas, labels, regression_targets)
        else:  # the library's mean over no rows is NaN
            class_loss = losses["loss_box_reg"] = logits.sum() + deltas.sum()
        if options.classification:
            losses["loss_classifier"] = class_loss
        if teacher_candidates is None:
            return losses, []
        return losses, self._predict_rois(features, [rows.reference_boxes for rows in teacher_candidates])
