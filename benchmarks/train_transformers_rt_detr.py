"""Train a small RT-DETR on a VOC-layout dataset with transformers alone, as a source model to adapt.

    python benchmarks/train_transformers_rt_detr.py CLEAR_SCENES OUTPUT_DIRECTORY

The input is 128 × 256, as in the demo. The backbone is the first three stages of an ImageNet ResNet-18, of
which only the BatchNorm statistics are updated. Its features are cached, so that one CPU core suffices.
"""

import argparse
from pathlib import Path
from unittest.mock import patch
from xml.etree import ElementTree

import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrImageProcessor, TimmBackboneConfig

CLASSES = ("car", "truck", "bus", "person", "cyclist", "sign")
HEIGHT, WIDTH = 128, 256
HIDDEN_SIZE = 64
BATCH_SIZE = 4
LEARNING_RATE = 1.5e-3
WARMUP_FRACTION, DECAY_FRACTION = 0.05, 0.5

Labels = dict[str, Tensor]


def build_model() -> RTDetrForObjectDetection:
    config = RTDetrConfig(
        backbone_config=TimmBackboneConfig(backbone="resnet18", out_indices=[2, 3]),
        freeze_backbone_batch_norms=False,
        id2label=dict(enumerate(CLASSES)),
        label2id={name: index for index, name in enumerate(CLASSES)},
        encoder_in_channels=[128, 256],
        feat_strides=[8, 16],
        encode_proj_layers=[1],
        encoder_hidden_dim=HIDDEN_SIZE,
        encoder_ffn_dim=256,
        encoder_attention_heads=4,
        hidden_expansion=0.5,
        d_model=HIDDEN_SIZE,
        decoder_in_channels=[HIDDEN_SIZE] * 2,
        num_feature_levels=2,
        decoder_layers=2,
        decoder_ffn_dim=256,
        decoder_attention_heads=4,
        num_queries=50,
        num_denoising=20,
    )
    model = RTDetrForObjectDetection(config)
    backbone = model.model.backbone.model._backbone
    imagenet_state = load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors"))
    backbone.load_state_dict({key: imagenet_state[key] for key in backbone.state_dict()})
    return model


def read_labels(path: Path) -> Labels:
    """Class indices and normalized (center x, center y, width, height) boxes of a VOC annotation."""
    root = ElementTree.parse(path).getroot()
    width, height = (float(root.findtext(f"size/{side}", "")) for side in ("width", "height"))
    classes, boxes = [], []
    for annotation in root.iter("object"):
        x1, y1, x2, y2 = (
            float(annotation.findtext(f"bndbox/{name}", "")) for name in ("xmin", "ymin", "xmax", "ymax")
        )
        classes.append(CLASSES.index(annotation.findtext("name", "")))
        boxes.append([(x1 - 1 + x2) / 2, (y1 - 1 + y2) / 2, x2 - x1 + 1, y2 - y1 + 1])
    return {
        "class_labels": torch.tensor(classes, dtype=torch.long),
        "boxes": torch.tensor(boxes).reshape(-1, 4) / torch.tensor([width, height, width, height]),
    }


def load_dataset(directory: Path, processor: RTDetrImageProcessor) -> tuple[Tensor, list[Labels]]:
    """The training images (N, 3, H, W) and their labels, each image also mirrored."""
    images, labels = [], []
    for name in (directory / "ImageSets/Main/train.txt").read_text().split():
        image = Image.open(directory / "JPEGImages" / f"{name}.jpg")
        pixel_values = processor(images=image, return_tensors="pt")["pixel_values"][0]
        image_labels = read_labels(directory / "Annotations" / f"{name}.xml")
        flipped_boxes = image_labels["boxes"].clone()
        flipped_boxes[:, 0] = 1 - flipped_boxes[:, 0]
        images += [pixel_values, pixel_values.flip(2)]
        labels += [image_labels, {**image_labels, "boxes": flipped_boxes}]
    return torch.stack(images), labels


@torch.no_grad()
def extract_features(backbone: nn.Module, images: Tensor) -> list[Tensor]:
    """Estimate the backbone's BatchNorm statistics on `images`, then return its feature maps by level."""
    for layer in backbone.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None  # a cumulative average
    for batch in images[: 8 * 32].split(32):
        backbone.train()(batch)
    outputs = [backbone.eval()(batch).feature_maps for batch in images.split(BATCH_SIZE)]
    return [torch.cat(level) for level in zip(*outputs, strict=True)]


def train(model: RTDetrForObjectDetection, images: Tensor, labels: list[Labels], steps: int) -> None:
    features = extract_features(model.model.backbone.model, images)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=1e-4, fused=True)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / steps / WARMUP_FRACTION, 1, (1 - step / steps) / DECAY_FRACTION),
    )
    model.train()
    for step in range(steps):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        cached_output = [(level[indices], None) for level in features]
        with patch.object(model.model.backbone, "forward", return_value=cached_output):
            loss = model(pixel_values=images[indices], labels=[labels[index] for index in indices]).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = build_model()
    processor = RTDetrImageProcessor(size={"height": HEIGHT, "width": WIDTH})
    train(model, *load_dataset(arguments.data_directory, processor), arguments.steps)
    model.save_pretrained(arguments.output_directory)
    processor.save_pretrained(arguments.output_directory)


if __name__ == "__main__":
    main()
