import pytest
import torch
from torch.testing import assert_close

from lpld import box_ops
from lpld.config.architecture import BoxHeadConfig, FasterRcnnConfig, RpnConfig
from lpld.data.images import load_image
from lpld.models.base import LossOptions
from lpld.models.faster_rcnn.initialization import initialize_detector
from lpld.models.faster_rcnn.sampling import sample_boxes
from lpld.models.model_file import read_model
from lpld.models.optimizations import apply_optimizations
from lpld.structures import Targets
from lpld.utils.errors import LpldError
from tests.helpers import STORED_MODEL
from tests.models.faster_rcnn.build import (
    assert_close_in_norm,
    build_batch,
    build_small_detector,
    extract_features,
)

NO_TARGETS = Targets(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long))
MODEL_MODULE = "lpld.models.faster_rcnn.model"


@pytest.fixture(params=["reference", "optimized"])
def detector(request):
    detector = read_model(STORED_MODEL).detector
    if request.param == "optimized":
        apply_optimizations(detector)
    return detector


@pytest.fixture
def image(detector, clear):
    return detector.resize(load_image(min(clear.glob("JPEGImages/*"))))


def compute_losses(detector, image, targets, seed=0):
    losses, _ = detector.compute_losses([image], [targets], torch.Generator().manual_seed(seed))
    return losses


def test_decode_boxes_inverts_encode_boxes():
    boxes = torch.tensor([[10.0, 20, 50, 40]])
    targets = torch.tensor([[14.0, 18, 94, 38]])
    deltas = box_ops.encode_boxes(boxes, targets, (10, 8, 5, 4))
    assert_close(deltas, torch.tensor([[6, -0.8, 5 * 0.693147, 0]]))
    assert_close(box_ops.decode_boxes(boxes, deltas, (10, 8, 5, 4)), targets)


def test_anchor_sampling_matches_best_anchor_and_skips_ignored_regions():
    anchors = torch.tensor([[0.0, 0, 30, 30], [100, 100, 120, 120], [200, 200, 220, 220], [0, 0, 90, 90]])
    targets = Targets(
        boxes=torch.tensor([[500.0, 500, 510, 510], [0, 0, 10, 10]]),
        classes=torch.tensor([0, 1]),
        ignored=torch.tensor([[190.0, 190, 300, 300]]),
    )
    sample = sample_boxes(anchors, targets, RpnConfig(), None)
    assert sample.is_positive.tolist() == [True, False, False, False]
    assert sample.weights.tolist() == [1, 1, 1, 0]
    assert sample.indices[0] == 0
    assert sample.classes[0] == 1
    assert sorted(sample.indices[1:3].tolist()) == [1, 3]


def test_proposal_sampling_limits_positives_and_skips_empty_boxes():
    proposals = torch.tensor([[0.0, 0, 10, 10]] * 50 + [[40.0, 40, 50, 50]] * 50 + [[0.0] * 4] * 200)
    sample = sample_boxes(
        proposals, Targets(proposals[:1], torch.tensor([0])), BoxHeadConfig(samples=20), None
    )
    assert sample.is_positive.equal(sample.indices < 50)
    assert sample.is_positive.sum() == 5
    assert len(sample.indices.unique()) == sample.weights.sum() == 20
    assert sample.indices.max() < 100


def test_every_trainable_parameter_has_gradient_without_targets(detector, image):
    """Fused SGD and DDP both require it."""
    losses = compute_losses(detector, image, NO_TARGETS)
    sum(losses.values()).backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in detector.parameters())
    assert losses["rpn_box"] == losses["roi_box"] == 0


def test_training_mode_does_not_change_predictions(detector, image):
    (in_train_mode,) = detector.train().predict([image])
    (in_eval_mode,) = detector.eval().predict([image])
    assert in_train_mode.candidates.logits.equal(in_eval_mode.candidates.logits)


def test_bf16_keeps_boxes_and_scores_in_fp32(detector, image):
    expected = detector.predict([image])[0].detections
    detector.compute_dtype = torch.bfloat16
    candidates, detections, _ = detector.predict([image])[0]
    tensors = (*vars(candidates).values(), detections.boxes, detections.scores)
    assert {tensor.dtype for tensor in tensors} == {torch.float32}
    assert not candidates.logits.equal(candidates.logits.bfloat16().float())
    assert box_ops.pairwise_iou(expected.boxes[expected.scores > 0.9], detections.boxes).amax(1).min() > 0.8


def test_nan_weights_give_no_detections(detector, image):
    with torch.no_grad():
        detector.backbone.stem.weight.fill_(torch.nan)
    assert len(detector.predict([image])[0].detections) == 0


@pytest.mark.parametrize(
    ("name", "head"),
    [("resnet50", {}), ("resnet18", {"kind": "fc", "width": 8}), ("vgg16", {"kind": "fc", "width": 8})],
)
def test_imagenet_backbone_matches_timm(name, head, monkeypatch):
    import timm

    torch.manual_seed(0)
    pretrained = timm.create_model(name).eval()
    for key, tensor in pretrained.state_dict().items():
        if tensor.dim() == 1 and key.endswith(("weight", "var")):
            tensor.uniform_(0.3, 0.6)
        elif tensor.dim() == 1:
            tensor.normal_(0, 0.1)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: pretrained)
    config = FasterRcnnConfig.model_validate({"backbone": {"name": name, "imagenet": name}, "head": head})
    detector = initialize_detector(config, ["a"], seed=0)
    images = torch.randn(1, 3, 64, 48)
    layers = pretrained.features[:-1] if name == "vgg16" else list(pretrained.children())[:7]
    with torch.no_grad():
        expected = torch.nn.Sequential(*layers)(images)
        assert_close(detector.backbone(images)[-1], expected, rtol=1e-3, atol=1e-4 * expected.max().item())
    if name == "resnet50":
        assert detector.head.res5[2].conv3.weight.equal(pretrained.layer4[2].conv3.weight)


def test_failed_imagenet_download_raises_lpld_error(monkeypatch):
    def fail_download(*_, **__):
        raise OverflowError("timeout is too large")

    monkeypatch.setattr("timm.create_model", fail_download)
    config = {"backbone": {"name": "resnet18", "imagenet": "resnet18"}, "head": {"kind": "fc", "width": 8}}
    with pytest.raises(LpldError, match="resnet18 could not be fetched: timeout is too large"):
        initialize_detector(FasterRcnnConfig.model_validate(config), ["a"], seed=0)


def test_norm_layers_are_limited_by_stride():
    detector = build_small_detector("resnet18")
    assert list(detector.get_norm_layers(max_stride=2)) == ["backbone.stem"]
    layers = detector.get_norm_layers(max_stride=8)
    assert len(layers) == 10
    assert layers["backbone.stages.res3.0.shortcut"] is detector.backbone.stages.res3[0].shortcut.norm
    assert len(detector.get_norm_layers()) == 15


@pytest.mark.parametrize("name", ["native c4", "pyramid with two rpn convs"])
def test_box_loss_is_unchanged_without_classification_loss(name):
    detector = build_small_detector(name)
    apply_optimizations(detector)
    images, targets, _ = build_batch()
    weights = [detector.regressor.weight, detector.backbone.stages.res4[0].conv1.weight]
    results = []
    for classification in (True, False):
        options = LossOptions(classification=classification)
        losses, _ = detector.compute_losses(
            images, targets, torch.Generator().manual_seed(3), options=options
        )
        assert ("roi_class" in losses) == classification
        results.append([losses["roi_box"].detach(), *torch.autograd.grad(losses["roi_box"], weights)])
    assert results[0][0] > 0
    assert_close_in_norm(*results, rtol=1e-2)


@pytest.mark.parametrize("detector", ["optimized"], indirect=True)
@torch.no_grad()
def test_fast_mode_estimates_same_losses_from_fewer_rois(detector, image, monkeypatch):
    monkeypatch.setattr(f"{MODEL_MODULE}.FAST_MAX_SAMPLES", 16)
    monkeypatch.setattr(f"{MODEL_MODULE}.FAST_MIN_PROPOSALS", 20)
    detections = detector.predict([image])[0].detections
    targets = Targets(detections.boxes[:3], detections.classes[:3].roll(1))
    features = extract_features(detector, [image])
    monkeypatch.setattr(detector, "extract_features", lambda batch: features)  # saves time
    roi_counts = []
    detector.head.register_forward_hook(lambda _, __, embeddings: roi_counts.append(len(embeddings)))

    def compute_mean_losses():
        samples = [compute_losses(detector, image, targets, seed) for seed in range(400)]
        return [sum(losses[name] for losses in samples).item() / 400 for name in ("roi_class", "roi_box")]

    expected = compute_mean_losses()
    assert roi_counts[-1] == 96
    detector.fast_mode = True
    assert compute_mean_losses() == pytest.approx(expected, rel=0.1)
    assert roi_counts[-1] == 16
    assert len(detector.predict([image])[0].candidates) == 34


def test_fast_mode_keeps_small_sample_and_proposal_counts(detector, image, monkeypatch):
    monkeypatch.setattr(f"{MODEL_MODULE}.FAST_MAX_SAMPLES", 96)
    detections = detector.predict([image])[0].detections
    targets = Targets(detections.boxes[:3], detections.classes[:3])
    expected = compute_losses(detector, image, targets)
    detector.fast_mode = True
    assert compute_losses(detector, image, targets) == expected
    assert len(detector.predict([image])[0].candidates) == 100
