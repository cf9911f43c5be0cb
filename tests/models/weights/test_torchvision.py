import argparse
import json
import re

import pytest
import torch
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.transforms.functional import to_tensor

from benchmarks.agreement import calibrate_random_weights
from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.models.model_file import have_equal_weights
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import (
    CLASSES,
    assert_same_detections,
    build_random_model,
    compose_architecture,
    create_image,
    detect_objects,
    run_documented_example,
    save_checkpoint,
    write_file,
)

V1 = "fasterrcnn_resnet50_fpn"
V2 = "fasterrcnn_resnet50_fpn_v2"
SMALL_ARGUMENTS = {"min_size": 130, "max_size": 190, "rpn_post_nms_top_n_test": 20}


def build_empty_model(name, **arguments):
    """Skips the random initialization, which would dominate the test time."""
    with torch.device("meta"):
        model = getattr(detection, name)(weights_backbone=None, **arguments)
    anchors = model.rpn.anchor_generator
    model.rpn.anchor_generator = AnchorGenerator(anchors.sizes, anchors.aspect_ratios)
    return model.to_empty(device="cpu").eval()


@torch.no_grad()
def detect_with_torchvision(model):
    (output,) = model([to_tensor(create_image())])
    return output["boxes"], output["scores"], output["labels"] - 1


@torch.no_grad()
def build_reference_model(name):
    torch.manual_seed(0)
    model = build_empty_model(name, **SMALL_ARGUMENTS)
    for parameter in model.parameters():
        parameter.uniform_(-0.02, 0.02)
    return calibrate_random_weights(model, lambda: detect_with_torchvision(model))


def load_in_torchvision(name, weights, arguments):
    model = build_empty_model(name, **json.loads(arguments.read_text()))
    model.load_state_dict(torch.load(weights))
    return model


def set_norm_eps(model, eps):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda norm, _: setattr(norm, "eps", max(eps, 1e-30)))


@pytest.mark.parametrize("name", [V1, V2])
def test_training_checkpoint_round_trip(name, tmp_path):
    reference = build_reference_model(name)
    state_dict = reference.state_dict() | {"roi_heads.mask_head.0.0.weight": torch.ones(2)}
    checkpoint = {"model": state_dict, "args": argparse.Namespace(data=tmp_path), "epoch": 3}
    model = load_model(
        save_checkpoint(checkpoint, tmp_path / "a.pth"),
        write_file(SMALL_ARGUMENTS, tmp_path / "a.json"),
        "coco",
    )
    assert_same_detections(detect_with_torchvision(reference), detect_objects(model.detector))
    assert len(model.classes) == 90
    assert "roi_heads.mask_head" in model.history[0]["assumed"][-1]
    assert "backbone.stem" in model.moments  # its BatchNorm was trained

    weights, arguments, names = export_model(model, "torchvision", tmp_path / "out")
    assert_same_detections(
        detect_with_torchvision(load_in_torchvision(name, weights, arguments)),
        detect_with_torchvision(reference),
    )
    assert load_model(weights, arguments, str(names)).detector.architecture == model.detector.architecture


def test_legacy_tensor_names_imply_zero_norm_eps(tmp_path):
    reference = build_reference_model(V1)
    body = reference.backbone.body
    for tensor, factor in (
        (body.conv1.weight, 1e-3),
        (body.bn1.running_mean, 1e-3),
        (body.bn1.running_var, 1e-6),
    ):
        tensor.data *= factor  # a variance so small that eps matters
    set_norm_eps(reference, 0)
    legacy_state_dict = {
        re.sub(r"(_blocks\.\d)\.0|(rpn\.head\.conv)\.0\.0", r"\1\2", name): tensor
        for name, tensor in reference.state_dict().items()
        if "num_batches" not in name
    }
    path = save_checkpoint(legacy_state_dict, tmp_path / "coco.pth", _use_new_zipfile_serialization=False)
    model = load_model(path, write_file(SMALL_ARGUMENTS, tmp_path / "a.json"), "coco")
    assert not model.moments
    expected = detect_with_torchvision(reference)
    assert_same_detections(expected, detect_objects(model.detector))
    exported = load_in_torchvision(V1, *export_model(model, "torchvision", tmp_path / "out")[:2])
    assert_same_detections(expected, detect_with_torchvision(exported))
    set_norm_eps(exported, 0)
    assert_same_detections(expected, detect_with_torchvision(exported))


def test_custom_anchors_from_a_config_or_a_pickled_model(tmp_path):
    sizes = [[12], [20], [40], [70], [100]]
    ratios = [0.4, 1.0, 3.0]
    reference = build_reference_model(V1)
    reference.rpn.anchor_generator = AnchorGenerator(sizes, [ratios] * 5)
    config = write_file(
        SMALL_ARGUMENTS | {"anchor_sizes": sizes, "aspect_ratios": ratios}, tmp_path / "a.json"
    )
    model = load_model(save_checkpoint(reference.state_dict(), tmp_path / "a.pth"), config, "coco")
    assert_same_detections(detect_with_torchvision(reference), detect_objects(model.detector))

    pickled = load_model(save_checkpoint(reference, tmp_path / "a.pth"), classes="coco")
    assert pickled.detector.architecture == model.detector.architecture
    assert have_equal_weights(pickled.detector, model.detector)


def test_r50_fpn_equals_the_default_torchvision_model(tmp_path):
    model = build_random_model(
        compose_architecture("r50_fpn", "pixels.short_side=96", "rpn.test_post_nms=20")
    )
    weights = export_model(model, "torchvision", tmp_path)[0]
    assert_same_detections(
        detect_with_torchvision(run_documented_example("torchvision", tmp_path)["model"]),
        detect_objects(model.detector),
    )
    architecture = load_model(weights, classes=CLASSES).detector.architecture
    assert architecture == compose_architecture("r50_fpn", f"name={V1}")

    for setting, message in (
        ("box_head", "box_head is not a supported setting"),
        ("num_classes", "the weights have 4"),
    ):
        with pytest.raises(LpldError, match=message):
            load_model(weights, write_file({setting: 7}, tmp_path / "bad.json"), CLASSES)
