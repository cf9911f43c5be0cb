"""Comparisons and a training step for the tests of the Ultralytics and torchvision adapters."""

import numpy as np
import torch
from PIL import Image

from lpld.box_ops import rescale_boxes
from lpld.structures import Detections, Targets, get_image_size


def create_image(width, height, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.BICUBIC)


def detect_objects(detector, image, min_score=None):
    """The detections in the pixels of the original `image`."""
    resized = detector.resize(image)
    detections = detector.predict([resized], min_score)[0].detections
    boxes = rescale_boxes(detections.boxes, get_image_size(resized), (image.height, image.width))
    return Detections(boxes, detections.scores, detections.classes)


def assert_same_detections(actual, expected):
    """99% of either side have a match with the same class, a box within 0.5 px and a score within 1e-3."""
    assert len(expected) >= 5
    assert expected.scores.std() > 0.005
    is_match = (
        (actual.classes[:, None] == expected.classes)
        & ((actual.boxes[:, None] - expected.boxes).abs().amax(2) <= 0.5)
        & ((actual.scores[:, None] - expected.scores).abs() <= 1e-3)
    )
    assert is_match.any(0).float().mean() >= 0.99
    assert is_match.any(1).float().mean() >= 0.99


def create_targets():
    return Targets(torch.tensor([[8.0, 10, 44, 42], [50, 20, 78, 55]]), torch.tensor([0, 2]))


def train_one_step(detector, image):
    """Change the weights, and check that the step changes the scores."""
    before = detect_objects(detector, image).scores
    losses, _ = detector.compute_losses([detector.resize(image)], [create_targets()], torch.Generator())
    sum(losses.values()).backward()
    torch.optim.Adam(
        [parameter for parameter in detector.parameters() if parameter.requires_grad], 2e-5
    ).step()
    assert (detect_objects(detector, image).scores[:5] - before[:5]).abs().max() > 1e-3


def run_onnx(path, image):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    outputs = onnxruntime.InferenceSession(path, options).run(None, {"image": image.float().numpy()})
    return Detections(*map(torch.from_numpy, outputs))
