"""`Detector` over a transformers `...ForObjectDetection` model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, Self

import torch
import torch.nn.functional as F
import transformers
from torch import Generator, Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.ops import box_convert

from lpld.box_ops import clip_boxes
from lpld.models.adapters.transformers.architectures import ARCHITECTURES
from lpld.models.adapters.transformers.backbone import get_feature_maps, is_batch_norm, trace_backbone
from lpld.models.adapters.transformers.library import build_library_model
from lpld.models.adapters.transformers.losses import (
    apply_ignored_regions,
    compute_excluded_classes_loss,
    convert_to_labels,
    match_queries,
    split_loss,
)
from lpld.models.adapters.transformers.preprocessing import (
    ProcessorResize,
    get_pad_size,
    get_size_dict,
    normalize_and_pad,
    scale_size,
)
from lpld.models.base import Detector, FeatureMapSpec, LossOptions
from lpld.structures import Candidates, Detections, DetectorOutput, ImageSize, Targets, get_image_size
from lpld.utils.errors import LpldError

MIN_SCORE = 0.05
FEATURE_MAP_STRIDE = 16
FROZEN_STRIDE = 4  # the stem and the first stage, as in DETR's training
BACKBONE_PREFIX = "model.model.backbone."
DROPOUT_KEYS = (
    "dropout",
    "attention_dropout",
    "activation_dropout",
    "encoder_layerdrop",
    "decoder_layerdrop",
)
FIXED_SIZE_KEYS = ("anchor_image_size", "eval_size")  # they only cache tensors that depend on the input size


def _group_by_size(images: Sequence[Tensor]) -> list[list[int]]:
    """Indices of equally sized images. Padding to a common size would change an image's predictions."""
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[get_image_size(image)].append(index)
    return list(groups.values())


def _make_gradient_contiguous(module: nn.Module, inputs: object, output: Tensor) -> None:
    """On a CPU at batch size 1, BatchNorm's backward misreads a gradient that was flattened to tokens."""
    if output.requires_grad:
        output.register_hook(Tensor.contiguous)


class TransformersDetector(Detector):
    """`config` holds the library's `model` and `processor` configs as JSON objects, and `tied_parameters`."""

    family = "transformers"
    resize: ProcessorResize

    def __init__(self, config: dict[str, Any], classes: Sequence[str]) -> None:
        architecture = ARCHITECTURES[config["model"]["model_type"]]
        overrides = dict.fromkeys(DROPOUT_KEYS, 0.0) | dict.fromkeys(FIXED_SIZE_KEYS)
        model_config = {key: overrides.get(key, value) for key, value in config["model"].items()}
        model = build_library_model(model_config, config["tied_parameters"])
        processor = getattr(transformers, architecture.processor_class).from_dict(
            deepcopy(config["processor"])
        )
        layout = trace_backbone(model.model.backbone, model.config.backbone_config)
        resize = ProcessorResize(processor, size_multiple=1, min_short_side=layout.size_multiple)
        if architecture.requires_size_multiple:
            min_side = math.sqrt(model.config.num_queries) * min(layout.output_strides)
            min_side = math.ceil(min_side / layout.size_multiple) * layout.size_multiple
            resize = ProcessorResize(processor, layout.size_multiple, min_side)

        super().__init__(architecture.name, classes, resize)
        self.config = config
        self.architecture = architecture
        self.model = model
        self.processor = processor
        self.layer_strides = {BACKBONE_PREFIX + name: stride for name, stride in layout.layer_strides.items()}
        self.norm_names = [name for name in self.layer_strides if is_batch_norm(self.get_submodule(name))]
        distances = [abs(stride - FEATURE_MAP_STRIDE) for stride in layout.output_strides]
        self.feature_map_index = distances.index(min(distances))
        self.feature_map_spec = FeatureMapSpec(
            layout.output_channels[self.feature_map_index], layout.output_strides[self.feature_map_index]
        )
        self._select_trainable_parameters()
        for name in ("encoder_input_proj", "decoder_input_proj"):  # RT-DETR's and D-FINE's end in BatchNorm
            for projection in getattr(model.model, name, ()):
                projection.register_forward_hook(_make_gradient_contiguous)

    def _select_trainable_parameters(self) -> None:
        # The library freezes ResNet stages by name, which freezes all of a ResNet that is not timm's.
        for name, parameter in self.model.model.backbone.named_parameters():
            parameter.requires_grad_(not name.endswith("mask_token"))  # DINOv2's, unused in detection
        for name, stride in self.layer_strides.items():
            if stride <= FROZEN_STRIDE and self.model.config.model_type != "rf_detr":
                self.get_submodule(name).requires_grad_(False)

    @classmethod
    def from_config(cls, config: dict[str, Any], classes: Sequence[str]) -> Self:
        return cls(config, classes)

    def get_config(self) -> dict[str, Any]:
        return deepcopy(self.config)

    def with_short_side(self, short_side: int) -> Self:
        if short_side < self.resize.min_short_side:
            raise LpldError(
                f"data.short_side={short_side} is too small for this {self.name}. "
                f"Use at least {self.resize.min_short_side}."
            )
        config = self.get_config()
        factor = short_side / self.resize.short_side
        for key in ("size", "pad_size"):
            if size := get_size_dict(getattr(self.processor, key)):
                config["processor"][key] = scale_size(size, factor, self.resize.size_multiple)
        config["model"] |= {key: None for key in FIXED_SIZE_KEYS if key in config["model"]}
        return self.clone(config)

    def get_norm_layers(self, max_stride: int | None = None) -> dict[str, nn.Module]:
        return {
            name: self.get_submodule(name)
            for name in self.norm_names
            if max_stride is None or self.layer_strides[name] <= max_stride
        }

    def run_backbone(self, images: Sequence[Tensor]) -> None:
        for image in images:
            self.model.model.backbone(*normalize_and_pad(image[None].to(self.device), self.processor))

    @contextmanager
    def _wrap_backbone(self) -> Iterator[list[Tensor]]:
        """Run the backbone alone in `compute_dtype`, and collect its feature maps.

        The transformer stays in fp32, since the library decodes boxes inside it.
        """
        backbone = self.model.model.backbone
        original_forward = backbone.forward
        feature_maps: list[Tensor] = []

        def forward(*arguments: Any) -> Any:
            with self.autocast():
                output = original_forward(*arguments)
            output = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, output)
            feature_maps.extend(get_feature_maps(output))
            return output

        backbone.forward = forward
        try:
            yield feature_maps
        finally:
            del backbone.forward

    def _get_box_scale(self, image: Tensor) -> Tensor:
        """(4,): pixels per unit of the library's normalized boxes, which refer to the padded input."""
        pad_size = get_pad_size(self.processor)
        height, width = (pad_size["height"], pad_size["width"]) if pad_size else get_image_size(image)
        return torch.tensor([width, height, width, height]).float().to(self.device, non_blocking=True)

    def _run_model(
        self, images: Sequence[Tensor], labels: list[dict[str, Tensor]] | None = None
    ) -> tuple[Any, list[Candidates], Tensor]:
        """The library's output, the candidates and the feature maps (B, C, H, W) of equally sized images."""
        batch = torch.stack([image.to(self.device, non_blocking=True).float() for image in images])
        pixel_values, pixel_mask = normalize_and_pad(batch, self.processor)
        with self._wrap_backbone() as feature_maps:
            output = self.model(pixel_values=pixel_values, pixel_mask=pixel_mask, labels=labels)

        # Training adds denoising queries or query groups, which are not candidates.
        query_count = output.logits.shape[1]
        if self.architecture.requires_size_multiple:
            query_count = self.model.config.num_queries
        queries = slice(query_count) if self.architecture.queries_first else slice(-query_count, None)
        logits = output.logits[:, queries]
        if not self.architecture.has_background_logit:
            logits = F.pad(logits, (0, 1))
        boxes = box_convert(output.pred_boxes[:, queries], "cxcywh", "xyxy") * self._get_box_scale(images[0])
        embeddings = output.last_hidden_state[:, queries]
        candidates = [
            Candidates(boxes[index, :, None], logits[index], boxes[index].detach(), embeddings[index])
            for index in range(len(images))
        ]
        return output, candidates, feature_maps[self.feature_map_index]

    def _predict(self, images: Sequence[Tensor], min_score: float | None) -> list[DetectorOutput]:
        outputs = {}
        for indices in _group_by_size(images):
            _, candidates, feature_maps = self._run_model([images[index] for index in indices])
            for index, queries, feature_map in zip(indices, candidates, feature_maps, strict=True):
                detections = self.postprocess_detections(queries, get_image_size(images[index]), min_score)
                outputs[index] = DetectorOutput(queries, detections, feature_map)
        return [outputs[index] for index in range(len(images))]

    def postprocess_detections(
        self, candidates: Candidates, image_size: ImageSize, min_score: float | None = None
    ) -> Detections:
        """As the processor's `post_process_object_detection`, which has no NMS, but sorted and clipped."""
        if self.architecture.has_background_logit:
            scores, classes = candidates.logits.softmax(1)[:, :-1].max(1)
            scores, rows = scores.sort(descending=True, stable=True)
            classes = classes[rows]
        else:
            all_scores = candidates.logits[:, :-1].sigmoid().flatten()
            limit = self.architecture.max_detections or self.model.config.num_queries
            scores, indices = all_scores.topk(min(limit, len(all_scores)))
            rows, classes = indices // len(self.classes), indices % len(self.classes)
        detections = Detections(clip_boxes(candidates.boxes[rows, 0], image_size), scores, classes)
        return detections.filter(scores > (MIN_SCORE if min_score is None else min_score))

    def _run_with_targets(
        self, images: Sequence[Tensor], targets: Sequence[Targets]
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        """The losses and candidates of equally sized images."""
        scale = self._get_box_scale(images[0])
        normalized = [
            Targets(boxes / scale, classes, None if ignored is None else ignored / scale)
            for boxes, classes, ignored in targets
        ]
        loss_function = self.model.loss_function
        if any(image_targets.ignored is not None for image_targets in targets):
            layers_first = self.architecture.layers_first
            self.model.loss_function = apply_ignored_regions(loss_function, normalized, layers_first)
        try:
            output, candidates, _ = self._run_model(images, list(map(convert_to_labels, normalized)))
        finally:
            self.model.loss_function = loss_function
        return split_loss(output.loss, output.loss_dict, self.model.config), candidates

    def _compute_losses(
        self,
        images: Sequence[Tensor],
        targets: Sequence[Targets],
        teacher_candidates: Sequence[Candidates] | None,
        generator: Generator,
        options: LossOptions,
    ) -> tuple[dict[str, Tensor], list[Candidates]]:
        total_box_count = max(1, sum(len(image_targets.boxes) for image_targets in targets))
        losses: dict[str, Tensor] = {}
        candidates: dict[int, Candidates] = {}
        for indices in _group_by_size(images):
            group_losses, group_candidates = self._run_with_targets(
                [images[index] for index in indices], [targets[index] for index in indices]
            )
            candidates.update(zip(indices, group_candidates, strict=True))
            # The library divides by the group's box count, except that DETR's cross-entropy is a mean.
            box_count = max(1, sum(len(targets[index].boxes) for index in indices))
            for name, loss in group_losses.items():
                is_mean = name == "classification" and self.architecture.has_background_logit
                weight = len(indices) / len(images) if is_mean else box_count / total_box_count
                losses[name] = losses.get(name, 0) + weight * loss
        if not options.classification:
            del losses["classification"]
            if self.architecture.has_background_logit and self.kept_classes is not None:
                logits = torch.cat([queries.logits for queries in candidates.values()])
                losses["excluded_classes"] = compute_excluded_classes_loss(logits, self.get_class_mask())
        aligned = []
        for index, teacher in enumerate(teacher_candidates or ()):
            student = candidates[index]
            aligned.append(student[match_queries(teacher, student, self._get_box_scale(images[index]))])
        return losses, aligned
