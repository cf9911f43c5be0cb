"""YOLOv8, YOLO11 and YOLO26 behind the `Detector` interface."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn
from torchvision.ops import box_convert, roi_align

from lpld.models.adapters import dense
from lpld.models.adapters.ultralytics.config import YoloConfig, build_model
from lpld.models.adapters.ultralytics.letterbox import LetterboxResize, pad_images
from lpld.models.adapters.ultralytics.library import dist2bbox, make_anchors
from lpld.models.base import Detector, FeatureMapSpec, LossOptions
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets, get_image_size

FEATURE_MAP_STRIDE = 8


class Features(NamedTuple):
    levels: list[Tensor]  # the head's inputs, (B, C, H, W) each
    feature_map: Tensor  # (B, C, H, W), from the backbone
    offsets: Tensor  # (B, 4): added to a box, they map it from the image into the padded batch
    padded_size: ImageSize


class YoloDetector(Detector):
    """Predicts with the one-to-many head and NMS, as `YOLO.predict` does, unless fusion removed that head."""

    family = "ultralytics"

    def __init__(self, config: YoloConfig, classes: Sequence[str]) -> None:
        if len(classes) != config.yaml.nc:
            raise ValueError(f"nc={config.yaml.nc}, but there are {len(classes)} class names")
        model = build_model(config)
        strides = [int(stride) for stride in model.stride]
        image_size = math.ceil(config.arguments.imgsz / max(strides)) * max(strides)
        super().__init__(config.name, classes, LetterboxResize(image_size))
        self.config = config
        self.model = model
        self.strides = strides
        stages = dense.iterate_stages(self._get_backbone())
        self.feature_layer_index = max(
            int(name) for name, _, stride in stages if stride <= FEATURE_MAP_STRIDE
        )
        with torch.no_grad():
            channels = self._extract_features([torch.zeros(3, 1, 1)]).feature_map.shape[1]
        self.feature_map_spec = FeatureMapSpec(channels, FEATURE_MAP_STRIDE)

    @classmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str]) -> Self:
        return cls(YoloConfig.model_validate(config), classes)

    def get_config(self) -> dict[str, Any]:
        return self.config.model_dump(mode="json")

    def with_short_side(self, short_side: int) -> Self:
        config = self.get_config()
        config["arguments"]["imgsz"] = short_side
        return self.clone(config)

    def get_norm_layers(self, max_stride: int | None = None) -> dict[str, nn.Module]:
        return dense.find_norm_layers(self._get_backbone(), "model.model", max_stride)

    def run_backbone(self, images: Sequence[Tensor]) -> None:
        self._extract_features(images)

    def _get_backbone(self) -> nn.Sequential:
        return self.model.model[: len(self.config.yaml.backbone)]

    def _extract_features(self, images: Sequence[Tensor]) -> Features:
        on_device = [image.to(self.device, non_blocking=True) for image in images]
        batch, offsets = pad_images(on_device, max(self.strides))
        *layers, head = self.model.model
        outputs: list[Tensor] = []
        with self.autocast():
            for layer in layers:
                if isinstance(layer.f, list):
                    outputs.append(layer([outputs[index] for index in layer.f]))
                else:
                    outputs.append(layer(outputs[layer.f] if outputs else batch))
        # Under ONNX tracing the offsets are tensors, which `torch.tensor` would turn into constants.
        box_offsets = torch.stack([torch.as_tensor(value) for offset in offsets for value in offset * 2])
        return Features(
            levels=[outputs[index] for index in head.f],
            feature_map=outputs[self.feature_layer_index],
            offsets=box_offsets.view(-1, 4).to(batch, non_blocking=True),
            padded_size=get_image_size(batch[0]),
        )

    def _run_head(self, levels: list[Tensor], one_to_one: bool) -> dict[str, Any]:
        """The input of the library's loss, in fp32, and the class branch's `cell_features` (B, D, A)."""
        head = self.model.model[-1]
        branches = head.one2one if one_to_one else head.one2many
        boxes = []
        scores = []
        cell_features = []
        with self.autocast():
            for level, box_branch, class_branch in zip(levels, *branches.values(), strict=True):
                hidden = class_branch[:-1](level)
                boxes.append(box_branch(level).flatten(2))
                scores.append(class_branch[-1](hidden).flatten(2))
                cell_features.append(hidden.flatten(2))
        return {
            "boxes": torch.cat(boxes, 2).float(),
            "scores": torch.cat(scores, 2).float(),
            "feats": [level[:, :1].float() for level in levels],  # read for their size and dtype only
            "cell_features": torch.cat(cell_features, 2),
        }

    def _decode(self, outputs: dict[str, Any], offsets: Tensor) -> list[dense.AnchorPredictions]:
        points, strides = make_anchors(outputs["feats"], self.strides)
        distances = self.model.model[-1].dfl(outputs["boxes"]).transpose(1, 2)
        boxes = dist2bbox(distances, points, xywh=False) * strides
        cells = torch.cat([points - 0.5, points + 0.5], 1) * strides
        return [
            dense.AnchorPredictions(
                boxes=boxes[index] - offsets[index],
                logits=outputs["scores"][index].T,
                anchors=cells - offsets[index],
                cell_features=outputs["cell_features"][index].T,
            )
            for index in range(len(offsets))
        ]

    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        features = self._extract_features(images)
        predictions = self._decode(self._run_head(features.levels, self.config.nms_free), features.offsets)
        class_mask = self.get_class_mask()
        outputs = []
        for index, prediction in enumerate(predictions):
            image_size = get_image_size(images[index])
            outputs.append(
                DetectorOutput(
                    prediction.select_best_candidates(class_mask),
                    self._select_detections(prediction.boxes, prediction.logits, image_size, min_score),
                    _crop_feature_map(features.feature_map[index], features.offsets[index], image_size),
                )
            )
        return outputs

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        return self._select_detections(
            candidates.boxes[:, 0], candidates.logits[:, :-1], image_size, min_score
        )

    def _select_detections(
        self, boxes: Tensor, logits: Tensor, image_size: ImageSize, min_score: float | None
    ) -> Detections:
        arguments = self.config.arguments
        scores = logits.sigmoid()
        if not self.config.nms_free:  # the library's NMS considers only the best class of an anchor
            scores = scores * F.one_hot(logits.argmax(1), len(self.classes))
        return dense.select_detections(
            boxes[:, None],
            scores,
            image_size,
            min_score=arguments.conf if min_score is None else min_score,
            nms_iou=1.0 if self.config.nms_free else arguments.iou,
            max_detections=arguments.max_det,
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
        outputs = self._run_head(features.levels, self.config.nms_free)
        predictions = self._decode(outputs, features.offsets)
        candidates, has_class_loss = dense.align_with_teacher(
            predictions, targets, teacher_candidates, options
        )
        class_mask = self.get_class_mask()[:, None]
        outputs["scores"] = dense.mask_gradient(outputs["scores"], has_class_loss[:, None] & class_mask)

        batch = _convert_targets(targets, features)
        criterion = self.model.init_criterion()
        if self.config.nms_free:
            criterion = criterion.one2one
        elif hasattr(criterion, "one2one"):
            # As in the library, the one-to-one head does not train the backbone. It has no soft labels.
            one_to_one = self._run_head([level.detach() for level in features.levels], one_to_one=True)
            _, has_class_loss = dense.align_with_teacher(predictions, targets, None, options)
            one_to_one["scores"] = dense.mask_gradient(
                one_to_one["scores"], has_class_loss[:, None] & class_mask
            )
            outputs = {"one2many": outputs, "one2one": one_to_one}
        loss_sums, named_losses = criterion(outputs, batch)
        return dict(zip(named_losses, loss_sums / len(images), strict=True)), candidates


def _convert_targets(targets: Sequence[Targets], features: Features) -> dict[str, Tensor]:
    """The library's label format: centre and size, as fractions of the padded batch."""
    device = features.offsets.device
    image_indices = torch.cat(
        [torch.full_like(target.classes, index) for index, target in enumerate(targets)]
    )
    image_indices = image_indices.to(device)
    boxes = torch.cat([target.boxes for target in targets]).to(device) + features.offsets[image_indices]
    height, width = features.padded_size
    return {
        "batch_idx": image_indices,
        "cls": torch.cat([target.classes for target in targets]).to(device),
        "bboxes": box_convert(boxes, "xyxy", "cxcywh") / boxes.new_tensor([width, height, width, height]),
    }


def _crop_feature_map(feature_map: Tensor, offset: Tensor, image_size: ImageSize) -> Tensor:
    """Resample `feature_map` (C, H, W) without the padding, which need not be a multiple of the stride."""
    rows, columns = (math.ceil(side / FEATURE_MAP_STRIDE) for side in image_size)
    region = offset / FEATURE_MAP_STRIDE + offset.new_tensor([0, 0, columns, rows])
    return roi_align(feature_map[None].float(), [region[None]], (rows, columns), 1, 1, aligned=True)[0]
