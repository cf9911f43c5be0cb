import pytest
import torch

from lpld.box_ops import flip_boxes
from lpld.models.adapters.dense import AnchorPredictions, align_with_teacher
from lpld.models.base import LossOptions
from lpld.models.optimizations import apply_optimizations
from lpld.structures import Targets
from tests.models.adapters import build_torchvision, build_ultralytics
from tests.models.adapters.dense_helpers import create_image, create_targets

NO_TARGETS = Targets(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long))


def create_predictions():
    """Anchors 0 to 15 are the 8-pixel cells of a 32 × 32 image, and 16 to 19 its 16-pixel cells."""
    anchors = torch.tensor(
        [
            [x, y, x + stride, y + stride]
            for stride in (8, 16)
            for y in range(0, 32, stride)
            for x in range(0, 32, stride)
        ]
    ).float()
    return AnchorPredictions(anchors, torch.arange(20.0)[:, None], anchors, torch.eye(20))


def test_nearest_anchor_follows_flip():
    predictions = create_predictions()
    flipped = flip_boxes(predictions.anchors[[0, 6, 19]], 32)
    assert predictions.find_nearest_anchors(flipped).tolist() == [3, 5, 18]


def test_nearest_anchor_prefers_size_to_position():
    # This 11-pixel box has the centre of anchor 16, and is 3 pixels from that of anchor 5.
    assert create_predictions().find_nearest_anchors(torch.tensor([[3.5, 3.5, 14.5, 14.5]])).tolist() == [5]


@pytest.mark.parametrize("classification", [True, False])
def test_soft_labels_replace_class_loss_on_aligned_anchors_only(classification):
    predictions = create_predictions()
    teacher = predictions.select_candidates(torch.tensor([7, 2, 7]))
    (aligned,), mask = align_with_teacher([predictions], [NO_TARGETS], [teacher], LossOptions(classification))
    assert aligned.logits.tolist() == [[7, 0], [2, 0], [7, 0]]
    assert aligned.embeddings.argmax(1).tolist() == [7, 2, 7]
    assert (~mask[0]).nonzero()[:, 0].tolist() == ([] if classification else [2, 7])


def test_ignored_region_has_no_class_loss_outside_targets():
    targets = Targets(torch.tensor([[0.0, 0, 7, 7]]), torch.tensor([0]), torch.tensor([[0.0, 0, 24, 7]]))
    _, mask = align_with_teacher([create_predictions()], [targets], None, LossOptions())
    assert (~mask[0]).nonzero()[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("builder", "kind", "bias_name"),
    [
        (build_ultralytics, "yolo26", "model.model.23.cv3.0.2.bias"),
        (build_torchvision, "fcos", "model.head.classification_head.cls_logits.bias"),
    ],
)
def test_excluded_class_is_not_trained_as_background(builder, kind, bias_name):
    detector = builder.build_tiny_model(kind).detector
    detector.kept_classes = (0, 2)
    image = detector.resize(create_image(96, 64))
    losses, _ = detector.compute_losses([image], [create_targets()], torch.Generator())
    sum(losses.values()).backward()
    assert (detector.get_parameter(bias_name).grad[-3:] != 0).tolist() == [True, False, True]


def test_yolo_feature_map_excludes_letterbox_padding():
    detector = build_ultralytics.build_tiny_model("yolov8").detector
    image = detector.resize(create_image(96, 48))
    padded = torch.nn.functional.pad(image, (0, 0, 8, 8), value=114)
    expected = detector.predict([padded])[0].feature_map[:, 1:-1]
    torch.testing.assert_close(detector.predict([image])[0].feature_map, expected)


@pytest.mark.parametrize(
    ("builder", "kind"), [(build_ultralytics, "yolo26"), (build_torchvision, "retinanet")]
)
def test_optimized_gradients_of_one_image_equal_reference_batch(builder, kind):
    reference = builder.build_tiny_model(kind).detector
    optimized = reference.clone()
    apply_optimizations(optimized)
    image = reference.resize(create_image(96, 64))
    gradients = []
    for detector, batch_size in ((reference, 2), (optimized, 1)):
        losses, _ = detector.compute_losses(
            [image] * batch_size, [create_targets()] * batch_size, torch.Generator()
        )
        sum(losses.values()).backward()
        gradients.append(
            {name: value.grad for name, value in detector.named_parameters() if value.requires_grad}
        )
    largest = max(gradient.abs().max() for gradient in gradients[0].values())
    torch.testing.assert_close(gradients[1], gradients[0], rtol=1e-2, atol=1e-4 * largest)
