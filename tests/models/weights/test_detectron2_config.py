import pytest

from lpld.models.faster_rcnn.convert.detectron2_config import read_config
from lpld.models.faster_rcnn.convert.detectron2_keys import convert_from_detectron2
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import write_file


def read_architecture(path):
    return convert_from_detectron2(read_config(path), path)


def test_base_files_renamed_keys_and_tuple_strings(tmp_path):
    base = (
        "MODEL:\n  RPN:\n    ANCHOR_SIZES: (128, 256, 512)\n    POST_NMS_TOPK_TEST: 300\nINPUT: {FORMAT: RGB}"
    )
    write_file(base, tmp_path / "base.yaml")
    derived = """
        _BASE_: ../base.yaml
        MODEL:
          META_ARCHITECTURE: student_sfda_RCNN
          PIXEL_STD: !!python/tuple [58, 57, 56]
          RPN: {POST_NMS_TOPK_TEST: 50}
          RESNETS: {NORM: SyncBN, STRIDE_IN_1X1: false}
          ROI_HEADS: {SCORE_THRESH: 1e-2}
          ROI_BOX_HEAD: {POOLER_TYPE: ROIAlign}
        SOURCE_FREE: {TYPE: True}
    """
    architecture = read_architecture(write_file(derived, tmp_path / "sub/derived.yaml"))
    assert (architecture.rpn.anchor_sizes, architecture.rpn.test_post_nms) == (((128, 256, 512),), 50)
    assert (architecture.pixels.bgr, architecture.pixels.std, architecture.pixels.short_side) == (
        False,
        (58, 57, 56),
        800,
    )
    assert (architecture.backbone.stride_in_1x1, architecture.head.aligned, architecture.head.min_score) == (
        False,
        False,
        0.01,
    )


def test_adaptive_teacher_modules_equal_the_stock_modules(tmp_path):
    text = """
        MODEL:
          META_ARCHITECTURE: DAobjTwoStagePseudoLabGeneralizedRCNN
          PROPOSAL_GENERATOR: {NAME: PseudoLabRPN}
          RPN: {LOSS: CrossEntropy, UNSUP_LOSS_WEIGHT: 1.0}
          ROI_HEADS: {NAME: StandardROIHeadsPseudoLab, LOSS: FocalLoss}
          ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7}
    """
    head = read_architecture(write_file(text, tmp_path / "a.yaml")).head
    assert (head.kind, head.fcs, head.pool_size) == ("fc", 2, 7)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("META_ARCHITECTURE", "RetinaNet"),
        ("BACKBONE.NAME", "build_vgg_backbone"),
        ("RESNETS.DEFORM_ON_PER_STAGE", "[False, True, True, True]"),
        ("RESNETS.NORM", "GN"),
        ("RESNETS.RES5_DILATION", "2"),
        ("RESNETS.NUM_GROUPS", "32"),
        ("RESNETS.DEPTH", "152"),
        ("RESNETS.OUT_FEATURES", "res4"),
        ("ROI_BOX_HEAD.POOLER_TYPE", "ROIPool"),
        ("ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", "True"),
        ("ROI_BOX_HEAD.USE_SIGMOID_CE", "True"),
        ("ROI_HEADS.NAME", "CascadeROIHeads"),
        ("RPN.NMS_THRESH", "0,7"),
        ("RPN.CONV_DIMS", "[512]"),
    ],
)
def test_unsupported_value_is_refused_by_key(key, value, tmp_path):
    text = "MODEL:" + "".join(f"\n{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."), 1))
    with pytest.raises(LpldError, match=f"a.yaml: MODEL.{key} is"):
        read_architecture(write_file(f"{text} {value}", tmp_path / "a.yaml"))


@pytest.mark.parametrize("template", ['!!python/object/apply:eval ["{}"]', '"{}"'])
def test_python_code_is_not_evaluated(template, tmp_path):
    code = template.format(f"[open('{tmp_path / 'ran'}', 'w').write('x' * 64)]")
    with pytest.raises(LpldError, match="SIZES is"):
        read_architecture(write_file(f"MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: {code}", tmp_path / "a.yaml"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_BASE_: a.yaml", "is circular"),
        ("_BASE_: gone.yaml", "gone.yaml, does not exist"),
        ("model: {_target_: detectron2.modeling.GeneralizedRCNN}", "is a lazy config"),
        ("names: [car]", "no MODEL section"),
        ("MODEL:\n  RPN: {POST_NMS_TOP_K_TEST: 300}", "Did you mean MODEL.RPN.POST_NMS_TOPK_TEST"),
        ("MODEL: {RPN: 300}", "MODEL.RPN is"),
    ],
)
def test_invalid_config_is_refused(text, message, tmp_path):
    with pytest.raises(LpldError, match=message):
        read_architecture(write_file(text, tmp_path / "a.yaml"))
