"""Random detectors with varied outputs, and the comparison of their detections."""

import json
import re
from contextlib import chdir

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from PIL import Image

from benchmarks.agreement import calibrate_random_weights, compare_detections, generate_image
from lpld.box_ops import rescale_boxes
from lpld.config.model import ModelConfig
from lpld.models.faster_rcnn.initialization import initialize_detector
from lpld.models.model_file import Model
from lpld.utils.files import get_config_directory
from tests.helpers import ROOT

CLASSES = ("car", "vélo", "traffic light")


def create_image(width=150, height=100):
    return Image.fromarray(generate_image(width, height))


def compose_architecture(name, *overrides):
    """The architecture of `model=name`, with overrides such as `head.width=32`."""
    arguments = [f"++model.{override}" for override in ("backbone.imagenet=null", *overrides)]
    with initialize_config_dir(str(get_config_directory()), version_base="1.3"):
        config = compose(f"model/{name}", arguments)
    return ModelConfig.model_validate(OmegaConf.to_container(config.model)).architecture


def build_random_model(architecture):
    torch.manual_seed(0)
    detector = initialize_detector(architecture, CLASSES, seed=0)
    return Model(calibrate_random_weights(detector, lambda: detect_objects(detector)))


def detect_objects(detector):
    """The boxes, scores and classes on `create_image()`, in its pixels."""
    image = create_image()
    resized = detector.resize(image)
    detections = detector.predict([resized])[0].detections
    boxes = rescale_boxes(detections.boxes, resized.shape[1:], (image.height, image.width))
    return boxes, detections.scores, detections.classes


def assert_same_detections(expected, actual):
    agreement = compare_detections([expected], [actual])
    assert agreement.matched_count == agreement.expected_count == agreement.actual_count > 0, agreement


def run_documented_example(keyword, directory):
    """Run the Python example in docs/weights.md that contains `keyword`, and return its variables."""
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/weights.md").read_text("utf-8"), re.DOTALL)
    variables = {}
    with chdir(directory):
        exec(next(code for code in examples if keyword in code), variables)
    return variables


def save_checkpoint(content, path, **options):
    torch.save(content, path, **options)
    return path


def write_file(content, path):
    """Write a string as it is, and anything else as JSON."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path
