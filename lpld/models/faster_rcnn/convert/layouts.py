"""The names and shapes of the native tensors in Detectron2 and torchvision, for import and export."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.checkpoint import Checkpoint
from lpld.models.faster_rcnn.layers import FrozenBatchNorm2d
from lpld.models.faster_rcnn.model import FasterRcnn

RenameRule = tuple[str, str | Callable[[re.Match[str]], str]]  # the arguments of `re.sub`

DEFAULT_NORM_EPS = 1e-5  # of BatchNorm, in both frameworks
PREDICTOR = "roi_heads.box_predictor"
PREDICTOR_RULES = (("^classifier", f"{PREDICTOR}.cls_score"), ("^regressor", f"{PREDICTOR}.bbox_pred"))
# An unexpected key under these prefixes affects inference, so it is an error.
INFERENCE_PREFIX = re.compile(
    r"(backbone|rpn\.head|proposal_generator\.rpn_head|roi_heads\.(res5|box_head|box_predictor))\."
)
NON_WEIGHT_BUFFER = re.compile(r"num_batches_tracked$|\.cell_anchors\.|^pixel_(mean|std)$")


@dataclass(frozen=True)
class Layout:
    rename_rules: Sequence[RenameRule]  # applied to a native name, in order
    background_first: bool = False  # class 0 is the background, and has unused box deltas

    def export_name(self, name: str) -> str:
        for pattern, replacement in (*self.rename_rules, *PREDICTOR_RULES):
            name = re.sub(pattern, replacement, name)
        return name

    def export_tensor(self, name: str, tensor: Tensor) -> Tensor:
        if name.startswith("head.fcs.") and tensor.dim() == 4:
            return tensor.flatten(1)
        if self.background_first and name.startswith("classifier."):
            return tensor.roll(1, 0)
        if self.background_first and name.startswith("regressor."):
            return F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (4, 0))
        return tensor

    def import_tensor(self, name: str, tensor: Tensor) -> Tensor:
        if self.background_first and name.startswith("classifier."):
            return tensor.roll(-1, 0)
        if self.background_first and name.startswith("regressor."):
            return tensor[4:]
        return tensor

    def export_state_dict(self, detector: FasterRcnn) -> dict[str, Tensor]:
        tensors = detector.state_dict()
        for name, norm in detector.named_modules():
            if isinstance(norm, FrozenBatchNorm2d) and norm.eps != DEFAULT_NORM_EPS:
                # With the variance folded into the weight, the output hardly depends on eps.
                tensors[f"{name}.weight"] = norm.weight * (norm.running_var + norm.eps).rsqrt()
                tensors[f"{name}.running_var"] = torch.full_like(norm.running_var, 1 - DEFAULT_NORM_EPS)
        return {
            self.export_name(name): self.export_tensor(name, tensor).cpu().contiguous()
            for name, tensor in tensors.items()
        }

    def load_checkpoint(self, detector: FasterRcnn, checkpoint: Checkpoint) -> FasterRcnn:
        """Copy the weights strictly. Only modules that no detection depends on may remain unused."""
        remaining = dict(checkpoint.tensors)
        for name, destination in detector.state_dict().items():
            key = self.export_name(name)
            expected_shape = tuple(self.export_tensor(name, destination).shape)
            tensor = remaining.pop(key, None)
            if tensor is None:
                raise checkpoint.create_tensor_error(key, "is missing")
            if tensor.shape != expected_shape:
                raise checkpoint.create_tensor_error(
                    key, f"has the shape {tuple(tensor.shape)}, not {expected_shape}"
                )
            if not tensor.isfinite().all():
                raise checkpoint.create_tensor_error(key, "holds NaN or infinity")
            destination.copy_(self.import_tensor(name, tensor).reshape(destination.shape))

        unused_keys = [key for key in remaining if not NON_WEIGHT_BUFFER.search(key)]
        if unexpected_key := next(filter(INFERENCE_PREFIX.match, unused_keys), None):
            raise checkpoint.create_tensor_error(unexpected_key, f"is unexpected in {detector.name}")
        if unused_keys:
            modules = dict.fromkeys(re.sub(r"^((roi_heads\.)?[^.]*).*", r"\1", key) for key in unused_keys)
            checkpoint.assumptions.append(
                f"no detection depends on {', '.join(modules)}: {len(unused_keys)} tensors dropped"
            )
        return detector


def get_detectron2_layout(architecture: FasterRcnnConfig) -> Layout:
    fpn = architecture.pyramid
    backbone = "backbone.bottom_up" if fpn else "backbone"
    first_stage = fpn.first_stage if fpn else 0
    rpn = "proposal_generator.rpn_head"
    return Layout(
        (
            (r"^backbone\.stem", f"{backbone}.stem.conv1"),
            (r"^backbone\.stages", backbone),
            (r"^pyramid\.(\w+)\.(\d)", lambda match: f"backbone.fpn_{match[1]}{int(match[2]) + first_stage}"),
            (r"^rpn\.convs\.(\d+)", rf"{rpn}.conv.conv\1" if architecture.rpn.convs > 1 else f"{rpn}.conv"),
            (r"^rpn\.objectness", f"{rpn}.objectness_logits"),
            (r"^rpn\.deltas", f"{rpn}.anchor_deltas"),
            (r"^head\.res5", "roi_heads.res5"),
            (r"^head\.(conv|fc)s\.(\d+)", lambda match: f"roi_heads.box_head.{match[1]}{int(match[2]) + 1}"),
        )
    )


def get_torchvision_layout(architecture: FasterRcnnConfig, legacy_names: bool = False) -> Layout:
    """`legacy_names`: as in the COCO_V1 file, before single convolutions were wrapped in a Sequential."""
    conv_count = architecture.head.convs
    conv_suffix = "" if legacy_names else ".0"
    return Layout(
        (
            (r"^backbone\.stem", "backbone.body.conv1"),
            (r"^backbone\.stages\.res(\d)", lambda match: f"backbone.body.layer{int(match[1]) - 1}"),
            (r"conv(\d)\.norm", r"bn\1"),
            ("shortcut", "downsample.0"),
            (r"^pyramid\.lateral\.(\d)", rf"backbone.fpn.inner_blocks.\1{conv_suffix}"),
            (r"^pyramid\.output\.(\d)", rf"backbone.fpn.layer_blocks.\1{conv_suffix}"),
            (r"^rpn\.convs\.(\d)", "rpn.head.conv" if legacy_names else r"rpn.head.conv.\1.0"),
            (r"^rpn\.objectness", "rpn.head.cls_logits"),
            (r"^rpn\.deltas", "rpn.head.bbox_pred"),
            (r"^head\.convs\.(\d)", r"roi_heads.box_head.\1.0"),
            (
                r"^head\.fcs\.(\d)",
                lambda match: (
                    "roi_heads.box_head." + (f"{conv_count + 1}" if conv_count else f"fc{int(match[1]) + 6}")
                ),
            ),
            (r"\.0\.norm", ".1"),
        ),
        background_first=True,
    )
