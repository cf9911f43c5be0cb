"""Import and export of Detectron2's files. test_recorded_outputs.py compares with Detectron2's outputs."""

import pytest
import torch
import yaml

from lpld.models.export import export_model
from lpld.models.faster_rcnn.convert.detectron2_config import find_config
from lpld.models.loading import load_model
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import CLASSES, save_checkpoint, write_file

RPN = "proposal_generator.rpn_head"
PREDICTOR = "roi_heads.box_predictor"


def create_state_dict(fpn=False, anchor_count=9, class_count=3, res4_block_count=6):
    """The names and shapes of a Detectron2 checkpoint. Each tensor repeats one value, so files are tiny."""
    shapes = {}

    def add_layer(name, *shape, norm=False):
        suffixes = ["norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"] if norm else ["bias"]
        shapes[f"{name}.weight"] = shape
        shapes.update({f"{name}.{suffix}": shape[:1] for suffix in suffixes})

    backbone = "backbone.bottom_up" if fpn else "backbone"
    add_layer(f"{backbone}.stem.conv1", 64, 3, 7, 7, norm=True)
    in_channels = 64
    for stage, block_count, width in ((2, 3, 64), (3, 4, 128), (4, res4_block_count, 256), (5, 3, 512)):
        name = f"{backbone if fpn or stage < 5 else 'roi_heads'}.res{stage}"
        add_layer(f"{name}.0.shortcut", 4 * width, in_channels, 1, 1, norm=True)
        for block in range(block_count):
            add_layer(f"{name}.{block}.conv1", width, in_channels, 1, 1, norm=True)
            add_layer(f"{name}.{block}.conv2", width, width, 3, 3, norm=True)
            add_layer(f"{name}.{block}.conv3", 4 * width, width, 1, 1, norm=True)
            in_channels = 4 * width
        if fpn:
            add_layer(f"backbone.fpn_lateral{stage}", 256, in_channels, 1, 1)
            add_layer(f"backbone.fpn_output{stage}", 256, 256, 3, 3)
    if fpn:
        add_layer("roi_heads.box_head.fc1", 1024, 256 * 49)
        add_layer("roi_heads.box_head.fc2", 1024, 1024)
    channels = 256 if fpn else 1024
    width = 1024 if fpn else 2048
    add_layer(f"{RPN}.conv", channels, channels, 3, 3)
    add_layer(f"{RPN}.objectness_logits", anchor_count, channels, 1, 1)
    add_layer(f"{RPN}.anchor_deltas", 4 * anchor_count, channels, 1, 1)
    add_layer(f"{PREDICTOR}.cls_score", class_count + 1, width)
    add_layer(f"{PREDICTOR}.bbox_pred", 4 * class_count, width)
    return {
        name: torch.tensor(1.0 + index).expand(shape) for index, (name, shape) in enumerate(shapes.items())
    }


def test_authors_kitti_checkpoint_uses_their_preset(tmp_path, capsys):
    state_dict = create_state_dict(class_count=2) | {
        "GraphCN.gc1.weight": torch.ones(4),
        "Graph_conloss.head_1": torch.ones(4),
    }
    path = save_checkpoint(state_dict, tmp_path / "kitti.pth")
    with pytest.raises(LpldError, match=r"has 2 classes.*names 1.*classes=\[car,background\]"):
        load_model(path, classes=["car"])
    model = load_model(path, classes=["car", "background"])
    architecture = model.detector.architecture
    assert (architecture.rpn.anchor_sizes, architecture.rpn.test_post_nms) == (((128, 256, 512),), 300)
    assert (architecture.pixels.short_side, architecture.pixels.bgr, architecture.backbone.stride_in_1x1) == (
        600,
        True,
        True,
    )
    (entry,) = model.history
    output = capsys.readouterr().out
    assert entry["event"] == "imported"
    assert all(line in output and str(tmp_path) not in line for line in entry["assumed"])
    assert "GraphCN, Graph_conloss" in entry["assumed"][-1]


@pytest.mark.parametrize(
    "options", [{"anchor_count": 15, "res4_block_count": 23}, {"fpn": True, "anchor_count": 3}]
)
def test_model_zoo_checkpoint_round_trip(options, tmp_path):
    state_dict = create_state_dict(**options)
    model = load_model(
        save_checkpoint({"model": state_dict, "iteration": 9}, tmp_path / "in.pth"), classes=CLASSES
    )
    architecture = model.detector.architecture
    assert [size for level in architecture.rpn.anchor_sizes for size in level] == [32, 64, 128, 256, 512]
    assert (architecture.pixels.short_side, architecture.rpn.test_post_nms) == (800, 1000)
    weights, config, names = export_model(model, "detectron2", tmp_path / "out")
    exported = torch.load(weights)["model"]
    assert exported.keys() == state_dict.keys()
    assert all(exported[name].equal(state_dict[name]) for name in state_dict)
    assert load_model(weights, config, str(names)).detector.architecture == architecture


def test_legacy_buffers_determine_anchors_and_pixel_format(tmp_path):
    half_sides = torch.tensor(
        [[size / ratio**0.5, size * ratio**0.5] for size in (8, 20) for ratio in (1, 3)]
    )
    state_dict = create_state_dict(anchor_count=4)
    with pytest.raises(LpldError, match=r"4 anchors per position.*weights_config="):
        load_model(save_checkpoint(state_dict, tmp_path / "a.pth"), classes=CLASSES)
    state_dict["proposal_generator.anchor_generator.cell_anchors.0"] = torch.cat([-half_sides, half_sides], 1)
    state_dict["pixel_mean"] = torch.tensor([123.675, 116.28, 103.53]).view(3, 1, 1)
    architecture = load_model(
        save_checkpoint(state_dict, tmp_path / "a.pth"), classes=CLASSES
    ).detector.architecture
    assert (architecture.rpn.anchor_sizes, architecture.rpn.anchor_ratios) == (((16, 40),), (1, 3))
    assert (architecture.pixels.mean, architecture.pixels.bgr) == ((123.675, 116.28, 103.53), False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone.res2.1.conv2.norm.bias": None}, "backbone.res2.1.conv2.norm.bias is missing"),
        ({f"{PREDICTOR}.cls_score.weight": None}, "cls_score.weight is missing"),
        (
            {"backbone.res2.0.conv1.weight": torch.ones(256, 64, 1, 1)},
            r"res2.0.conv1.weight has the shape \(256,",
        ),
        ({"backbone.stem.conv1.norm.bias": torch.full((64,), torch.nan)}, "conv1.norm.bias holds NaN"),
        ({"roi_heads.res5.norm.weight": torch.ones(2048)}, "roi_heads.res5.norm.weight is unexpected"),
        ({"backbone.res3.0.conv2_offset.weight": torch.ones(1)}, "deformable"),
        ({f"{PREDICTOR}.0.cls_score.weight": torch.ones(1)}, "cascade"),
        ({"backbone.vgg0.0.weight": torch.ones(1)}, "a VGG backbone"),
        ({"backbone.res2.0.conv2.weight": torch.ones(256, 8, 3, 3)}, "a ResNeXt backbone"),
        ({name: None for name in create_state_dict() if ".res2." in name}, "not Detectron2's ResNet"),
        ({name: None for name in create_state_dict() if "running" in name}, "GroupNorm"),
    ],
)
def test_invalid_tensor_or_unsupported_part_is_named(changes, message, tmp_path):
    state_dict = {
        name: tensor for name, tensor in (create_state_dict() | changes).items() if tensor is not None
    }
    with pytest.raises(LpldError, match=f"bad.pth: .*{message}"):
        load_model(save_checkpoint({"model": state_dict}, tmp_path / "bad.pth"), classes=CLASSES)


@pytest.mark.parametrize(
    ("fpn", "config", "message"),
    [
        (False, {"MODEL": {"ROI_HEADS": {"NUM_CLASSES": 8}}}, "NUM_CLASSES is 8, but the tensors .* imply 3"),
        (False, {"MODEL": {"RESNETS": {"DEPTH": 101}}}, "DEPTH is 101, but the tensors .* imply 50"),
        (True, {"MODEL": {"MASK_ON": False}}, "MODEL.BACKBONE.NAME is"),
    ],
)
def test_config_that_contradicts_the_tensors_is_refused(fpn, config, message, tmp_path):
    with pytest.raises(LpldError, match=message):
        load_model(
            save_checkpoint(create_state_dict(fpn), tmp_path / "a.pth"),
            write_file(config, tmp_path / "a.yaml"),
            CLASSES,
        )


@pytest.mark.parametrize("name", ["config.yaml", "config.yml", "model_final.yaml"])
def test_adjacent_config_is_used(name, small_model, small_export, tmp_path, capsys):
    state_dict, config_path = small_export
    path = save_checkpoint({"model": state_dict}, tmp_path / "model_final.pth")
    config = yaml.safe_load(config_path.read_text())
    config["MODEL"]["RPN"]["POST_NMS_TOPK_TEST"] = 17
    write_file(yaml.safe_dump(config), tmp_path / name)
    expected = small_model.detector.architecture.rpn
    assert load_model(path, classes=CLASSES).detector.architecture.rpn == expected.model_copy(
        update={"test_post_nms": 17}
    )
    assert f"its settings are those of {name}" in capsys.readouterr().out
    assert load_model(path, config_path, CLASSES).detector.architecture.rpn == expected


def test_adjacent_config_of_another_tool_is_ignored(tmp_path):
    write_file("model: {name: r50}\ntrainer: {max_epochs: 3}", tmp_path / "config.yaml")
    assert find_config(tmp_path / "model_final.pth") is None
