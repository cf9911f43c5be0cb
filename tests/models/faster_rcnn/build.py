"""Small random Faster R-CNN models and inputs for them."""

import torch

from lpld.config.architecture import FasterRcnnConfig
from lpld.models.faster_rcnn.initialization import initialize_detector
from lpld.structures import Candidates, Targets

SMALL_RPN = {"samples": 8, "train_post_nms": 20, "test_post_nms": 10}
PYRAMID_ANCHOR_SIZES = [[16], [32], [64], [96], [128]]
ARCHITECTURES = {
    "native c4": {"rpn": SMALL_RPN, "head": {"samples": 6}},
    "detectron2 c4": {
        "backbone": {"stride_in_1x1": True},
        "rpn": SMALL_RPN,
        "head": {"samples": 6, "pool_size": 14, "res5_stride": 2},
    },
    "c4 strided in the 3x3": {"rpn": SMALL_RPN, "head": {"samples": 4, "pool_size": 14, "res5_stride": 2}},
    "resnet18": {
        "backbone": {"name": "resnet18"},
        "rpn": SMALL_RPN,
        "head": {"kind": "fc", "samples": 6, "width": 16},
    },
    "pyramid with two rpn convs": {
        "pixels": {"pad_to": 32},
        "backbone": {"name": "resnet18", "last_stage": 5},
        "pyramid": {"channels": 16, "norm": True},
        "rpn": SMALL_RPN | {"anchor_sizes": PYRAMID_ANCHOR_SIZES, "convs": 2, "samples": 32},
        "head": {"kind": "fc", "samples": 24, "width": 16, "convs": 1, "aligned": False, "sampling_ratio": 2},
    },
}


def generate_boxes(count, width, height, generator):
    """Random boxes, of which some reach outside the image and some are smaller than a pixel."""
    corners = (torch.rand(count, 2, 2, generator=generator) * 1.3 - 0.15) * torch.tensor([width, height])
    boxes = corners.sort(1).values.flatten(1)
    boxes[::4, 2:] = boxes[::4, :2] + 0.7
    return boxes


def build_small_detector(name):
    detector = initialize_detector(FasterRcnnConfig.model_validate(ARCHITECTURES[name]), ["a", "b"], seed=0)
    generator = torch.Generator().manual_seed(0)
    for key, tensor in detector.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_(0, 0.1, generator=generator)
    return detector


def build_batch(seed=0, device="cpu", sizes=((96, 128), (80, 100))):
    """Two images, their targets and teacher candidates. The second image has no targets or candidates."""
    generator = torch.Generator().manual_seed(seed)
    images = [torch.randint(256, (3, *size), generator=generator).byte() for size in sizes]
    boxes = torch.tensor([[4.0, 2, 120, 90], [30, 20, 60, 70], [-20, -30, 50, 60]], device=device) + seed
    classes = torch.tensor([1, 0], device=device)
    targets = [Targets(boxes[:2], classes), Targets(boxes[:0], classes[:0])]
    candidates = Candidates(boxes[:, None], torch.zeros_like(boxes[:, :3]), boxes, torch.zeros_like(boxes))
    return images, targets, [candidates[2:], candidates[:0]]


def extract_features(detector, images):
    return detector.extract_features(detector.preprocess_images(images))


def get_trainable_parameters(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def assert_close_in_norm(actual_tensors, expected_tensors, rtol):
    """Not elementwise, since a ReLU whose input is within rounding error of zero may flip."""
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        expected = expected.cpu().float()
        assert (actual.cpu().float() - expected).norm() <= rtol * expected.norm()
