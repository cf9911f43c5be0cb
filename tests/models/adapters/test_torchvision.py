import json
import re

import pytest
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.structures import Detections, Targets
from lpld.utils.errors import LpldError
from tests.models.adapters.build_torchvision import (
    ARGUMENTS,
    CLASSES,
    KINDS,
    SIZE_ARGUMENTS,
    build_library_model,
    build_tiny_model,
    import_state_dict,
    randomize_model,
)
from tests.models.adapters.dense_helpers import (
    assert_same_detections,
    create_image,
    create_targets,
    detect_objects,
    run_onnx,
    train_one_step,
)

IMAGE = create_image(150, 111)


@torch.no_grad()
def assert_parity(detector, library_model, first_label=1):
    result = library_model.eval()([to_tensor(IMAGE)])[0]
    expected = Detections(result["boxes"], result["scores"], result["labels"] - first_label)
    assert_same_detections(detect_objects(detector, IMAGE), expected.filter(expected.classes >= 0))


@pytest.mark.parametrize("kind", KINDS)
def test_import_and_adapted_export_match_library(kind, tmp_path):
    model = build_tiny_model(kind)
    library_model = build_library_model(kind)
    assert_parity(model.detector, library_model)

    train_one_step(model.detector, IMAGE)
    weights, config, _ = export_model(model, "torchvision", tmp_path)
    library_model.load_state_dict(torch.load(weights))
    assert_parity(model.detector, library_model)
    assert_parity(load_model(weights, config, CLASSES).detector, library_model)


@pytest.mark.parametrize(
    ("builder", "arguments"),
    [
        ("retinanet_resnet50_fpn_v2", {}),
        ("fasterrcnn_mobilenet_v3_large_fpn", {"rpn_pre_nms_top_n_test": 150, "rpn_post_nms_top_n_test": 40}),
    ],
)
def test_stock_model_round_trip(builder, arguments, tmp_path):
    torch.manual_seed(0)
    arguments = SIZE_ARGUMENTS | arguments
    build = getattr(detection, builder)
    library_model = randomize_model(build(weights_backbone=None, num_classes=4, **arguments))
    model = import_state_dict(tmp_path, library_model.state_dict(), arguments)
    assert model.detector.name == builder
    assert model.moments
    assert_parity(model.detector, library_model)

    weights, config, _ = export_model(model, "torchvision", tmp_path / "export")
    with torch.device("meta"):
        rebuilt = build(weights_backbone=None, **json.loads(config.read_text()))
    rebuilt.load_state_dict(torch.load(weights), assign=True)
    assert rebuilt.transform.min_size == (64,)


def test_resnet18_faster_rcnn_with_custom_anchors(tmp_path):
    torch.manual_seed(0)
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, norm_layer=nn.BatchNorm2d)
    anchors = {"anchor_sizes": [[8], [16], [32], [64], [128]], "aspect_ratios": [0.5, 2]}
    generator = detection.rpn.AnchorGenerator(*anchors.values())
    arguments = ARGUMENTS["fasterrcnn"]
    library_model = randomize_model(
        detection.FasterRCNN(backbone, 4, rpn_anchor_generator=generator, **arguments)
    )
    model = import_state_dict(tmp_path, library_model.state_dict(), arguments | anchors)
    assert_parity(model.detector, library_model)
    with pytest.raises(LpldError, match="has 2 anchors per cell, not 3"):
        load_model(tmp_path / "model.pth", classes=CLASSES)


def test_legacy_names_and_norm_eps(tmp_path):
    library_model = build_library_model("retinanet")
    for layer in library_model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eps = 1e-3
            layer.num_batches_tracked = None  # as in FrozenBatchNorm2d
    torch.manual_seed(0)
    state_dict = {}
    for name, tensor in randomize_model(library_model).state_dict().items():
        name = re.sub(r"(_blocks\.\d)\.0", r"\1", name)
        name = re.sub(r"head\.conv\.(\d)\.0", lambda match: f"head.conv.{2 * int(match[1])}", name)
        state_dict[name] = tensor
    model = import_state_dict(tmp_path, state_dict, ARGUMENTS["retinanet"] | {"norm_eps": 1e-3})
    assert not model.moments
    assert_parity(model.detector, library_model)


def test_pickled_model_supplies_its_settings(tmp_path):
    library_model = build_library_model("retinanet")
    torch.save(library_model, tmp_path / "model.pth")
    assert_parity(load_model(tmp_path / "model.pth", classes=CLASSES).detector, library_model)


def test_first_label_zero_makes_every_output_a_class(tmp_path):
    library_model = build_library_model("fcos")
    arguments = ARGUMENTS["fcos"] | {"first_label": 0}
    model = import_state_dict(tmp_path, library_model.state_dict(), arguments, ("bicycle", *CLASSES))
    assert_parity(model.detector, library_model, first_label=0)
    with pytest.raises(LpldError, match="set first_label: 0"):
        load_model(tmp_path / "model.pth", classes=model.classes)


@pytest.mark.parametrize("kind", KINDS)
def test_onnx_export_accepts_other_image_sizes(kind, tmp_path):
    model = build_tiny_model(kind)
    image = model.detector.resize(IMAGE)
    actual = run_onnx(export_model(model, "onnx", tmp_path)[0], image)
    assert_same_detections(actual, model.detector.predict([image])[0].detections)


@pytest.mark.parametrize("kind", KINDS)
def test_losses_equal_library_losses(kind):
    detector = build_tiny_model(kind).detector
    targets = create_targets()
    image = create_image(96, 64)
    torch.manual_seed(1)
    actual, _ = detector.compute_losses([detector.resize(image)], [targets], torch.Generator())

    library_model = build_library_model(kind).train()
    library_model.backbone.eval()
    library_model.transform.eval()
    torch.manual_seed(1)
    expected = library_model([to_tensor(image)], [{"boxes": targets.boxes, "labels": targets.classes + 1}])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def test_faster_rcnn_without_proposals_has_finite_losses():
    detector = build_tiny_model("fasterrcnn").detector
    detector.model.rpn.score_thresh = 2
    image = detector.resize(IMAGE)
    output = detector.predict([image])[0]
    assert len(output.candidates) == len(output.detections) == 0
    targets = Targets(output.detections.boxes, output.detections.classes)
    losses, _ = detector.compute_losses([image], [targets], torch.Generator(), [output.candidates])
    assert sum(losses.values()).isfinite()


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (lambda tensors: tensors.pop("backbone.body.2.block.0.0.weight"), {}, r"body\.2\.block.* is missing"),
        (lambda tensors: tensors.update({"head.extra": torch.ones(1)}), {}, r"head\.extra is not part of"),
        (lambda tensors: tensors["backbone.body.0.1.bias"].fill_(torch.nan), {}, "holds NaN"),
        (
            lambda tensors: tensors.update({"backbone.body.13.bias": torch.ones(1)}),
            {},
            "backbone is not a ResNet",
        ),
        (len, {"num_classes": 9}, "num_classes is 9, but the weights have 4"),
        (len, {"anchor_sizes": [[8, 16, 32]]}, "anchor_sizes needs 5 lists"),
        (len, {"box_nms_thresh": 0.4}, "box_nms_thresh is not a supported setting"),
        (len, {"nms_thresh": 2}, r"config\.json: nms_thresh=2"),
    ],
)
def test_invalid_checkpoint_or_config_is_refused(edit, arguments, message, tmp_path):
    state_dict = build_library_model("retinanet").state_dict()
    edit(state_dict)
    with pytest.raises(LpldError, match=message):
        import_state_dict(tmp_path, state_dict, arguments)
