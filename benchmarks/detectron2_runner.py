"""The Detectron2 side of parity.py, which runs this script under Detectron2's interpreter.

The arguments are a function's name and its arguments. The last line of the output is its result, as JSON.
"""

import json
import pickle
import sys
from pathlib import Path

import torch
from agreement import calibrate_random_weights, patch_randperm
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

ZOO_FPN_CONFIG = "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
LOSS_NAMES = {  # in lpld, and in Detectron2
    "rpn_class": "loss_rpn_cls",
    "rpn_box": "loss_rpn_loc",
    "roi_class": "loss_cls",
    "roi_box": "loss_box_reg",
}


def build_predictor(config_path, weights_path="", overrides=()):
    config = get_cfg()
    config.merge_from_file(config_path)
    config.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", weights_path, *overrides])
    return DefaultPredictor(config)


def run_predictor(predictor, bgr_image):
    instances = predictor(bgr_image)["instances"]
    return instances.pred_boxes.tensor.tolist(), instances.scores.tolist(), instances.pred_classes.tolist()


@torch.no_grad()
def run_training_step(model, image, boxes, classes):
    """The losses, under lpld's names, on a resized image (3, H, W) in the model's channel order."""
    targets = Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=classes)
    with EventStorage(), patch_randperm():
        losses = model.train()([{"image": image, "instances": targets}])
    return {name: losses[detectron2_name].item() for name, detectron2_name in LOSS_NAMES.items()}


def get_zoo_fpn_config():
    return model_zoo.get_config_file(ZOO_FPN_CONFIG)


def write_random_weights(config_path, weights_path, image_path):
    """A `.pkl` file gets the model zoo's format, and any other a training checkpoint's."""
    torch.manual_seed(0)
    predictor = build_predictor(config_path)
    calibrate_random_weights(predictor.model, lambda: predictor(read_image(image_path, "BGR")))
    state_dict = predictor.model.state_dict()
    if weights_path.endswith(".pkl"):
        arrays = {name: tensor.numpy() for name, tensor in state_dict.items()}
        Path(weights_path).write_bytes(pickle.dumps({"model": arrays, "__author__": "parity.py"}, protocol=2))
    else:
        torch.save({"model": state_dict}, weights_path)


def detect_objects(config_path, weights_path, *image_paths):
    predictor = build_predictor(config_path, weights_path)
    return [run_predictor(predictor, read_image(path, "BGR")) for path in image_paths]


def compute_losses(config_path, weights_path, sample_path, proposals_path):
    """`sample_path` holds a resized RGB image, its boxes and their classes. Also saves the proposals."""
    image, boxes, classes = torch.load(sample_path)
    model = build_predictor(config_path, weights_path).model

    def save_proposals(module, inputs, outputs):
        (proposals,), _ = outputs
        torch.save(proposals.proposal_boxes.tensor, proposals_path)

    model.proposal_generator.register_forward_hook(save_proposals)
    return run_training_step(model, image.flip(0), boxes, classes)


if __name__ == "__main__":
    commands = (get_zoo_fpn_config, write_random_weights, detect_objects, compute_losses)
    name, *arguments = sys.argv[1:]
    print(json.dumps({command.__name__: command for command in commands}[name](*arguments)))
