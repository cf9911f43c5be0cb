"""Train a small RetinaNet with torchvision's model and losses, as a source model to adapt.

    python benchmarks/train_torchvision_retinanet.py SOURCE retinanet.pth

SOURCE is a labelled directory in any layout that lpld reads. The backbone is an ImageNet ResNet-18 with
frozen BatchNorm. The file for `weights_config=` is written beside the weights, with the suffix .json.
"""

import argparse
import json
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision.models import resnet18
from torchvision.models.detection import RetinaNet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import FrozenBatchNorm2d
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from torchvision.transforms.v2.functional import pil_to_tensor
from tqdm import trange

from lpld.box_ops import flip_boxes
from lpld.config.dataset import DatasetConfig
from lpld.data.datasets import open_source
from lpld.data.sample import Sample

FPN_CHANNELS = 64
BATCH_SIZE = 2
SIZE_ARGUMENTS = {"min_size": 128, "max_size": 256}
ANCHOR_SIZES = [[size, round(size * 1.26), round(size * 1.59)] for size in (14, 28, 56, 112, 224)]


def build_model(class_count: int) -> RetinaNet:
    body = resnet18(norm_layer=FrozenBatchNorm2d)
    body.load_state_dict(timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict())
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    layers = {"layer2": "0", "layer3": "1", "layer4": "2"}
    extra_levels = LastLevelP6P7(FPN_CHANNELS, FPN_CHANNELS)
    backbone = BackboneWithFPN(body, layers, [128, 256, 512], FPN_CHANNELS, extra_levels)
    anchors = AnchorGenerator(ANCHOR_SIZES, [[0.5, 1, 2]] * len(ANCHOR_SIZES))
    return RetinaNet(backbone, class_count + 1, anchor_generator=anchors, **SIZE_ARGUMENTS)


def load_example(sample: Sample) -> tuple[Tensor, dict[str, Tensor]]:
    """The image on 0–1 and its target, flipped half of the time."""
    assert sample.labels is not None
    image = pil_to_tensor(Image.open(sample.path).convert("RGB")) / 255
    boxes = torch.tensor(sample.labels.boxes)
    if torch.rand(()) < 0.5:
        image = image.flip(2)
        boxes = flip_boxes(boxes, image.shape[2])
    return image, {"boxes": boxes, "labels": torch.tensor(sample.labels.classes) + 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()

    torch.manual_seed(0)
    split = open_source(DatasetConfig(name="custom", source=options.source), None).train()
    model = build_model(len(split.classes)).train()
    body_parameters = [parameter for parameter in model.backbone.body.parameters() if parameter.requires_grad]
    head_parameters = [*model.backbone.fpn.parameters(), *model.head.parameters()]
    groups = [{"params": body_parameters}, {"params": head_parameters}]
    optimizer = torch.optim.AdamW(groups, weight_decay=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [2e-4, 1.5e-3], total_steps=options.steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in trange(options.steps):
        indices = torch.randint(len(split.samples), (BATCH_SIZE,)).tolist()
        images, targets = zip(*(load_example(split.samples[index]) for index in indices), strict=True)
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        torch.nn.utils.clip_grad_norm_(body_parameters + head_parameters, 5)
        optimizer.step()
        scheduler.step()
    torch.save({"model": model.state_dict(), "classes": list(split.classes)}, options.output)
    options.output.with_suffix(".json").write_text(
        json.dumps(SIZE_ARGUMENTS | {"anchor_sizes": ANCHOR_SIZES})
    )


if __name__ == "__main__":
    main()
