import pytest
import torch
from torch.testing import assert_close

from lpld.config.architecture import FasterRcnnConfig
from lpld.config.method import PrototypeConfig
from lpld.methods.prototypes import Prototypes
from lpld.models.registry import initialize_detector
from lpld.structures import Candidates, Detections, DetectorOutput
from tests.models.faster_rcnn.build import ARCHITECTURES

BOX = torch.tensor([[8.0, 8, 56, 56]])
IMAGE_SIZE = (64, 64)
APPEARANCES = torch.randn(4, 256, 1, 1, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def teacher():
    config = FasterRcnnConfig.model_validate(ARCHITECTURES["resnet18"])
    return initialize_detector(config, ["a", "b", "c"], seed=0).requires_grad_(False)


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


def build_output(appearance, label, score=0.9, logits=(0.0, 0, 0, 0)):
    """One object that has the features of `appearance` and is detected as `label`."""
    candidates = Candidates(BOX.expand(1, 4, 4), torch.tensor([logits]), BOX, torch.zeros(1, 1))
    detections = Detections(BOX, torch.tensor([score]), torch.tensor([label]))
    return DetectorOutput(candidates, detections, APPEARANCES[appearance] + torch.randn(256, 4, 4))


def fit_prototypes(teacher, outputs):
    prototypes = Prototypes(PrototypeConfig(), teacher.feature_map_spec, len(teacher.classes))
    return prototypes, prototypes.fit(outputs, threshold=0.7)


def test_correction_decays_over_epochs(teacher):
    prototypes, fit = fit_prototypes(teacher, [build_output(label, label) for label in (0, 1, 2) * 5])
    assert fit == (3, 1, True)
    misclassified = build_output(1, 0, logits=(5.0, 3, 0, 1))
    early, late = (prototypes.correct_output(misclassified, teacher, IMAGE_SIZE, epoch) for epoch in (0, 60))
    assert (early.detections.classes[0], late.detections.classes[0]) == (1, 0)
    assert_close(late.candidates.logits, misclassified.candidates.logits, rtol=0, atol=1e-3)


def test_background_and_class_without_prototype_keep_probability(teacher):
    outputs = [build_output(label, label) for label in (0, 1) * 5 + (2, 2)] + [
        build_output(2, 2, score=0.6)
    ] * 5
    prototypes, fit = fit_prototypes(teacher, outputs)
    assert fit.class_count == 2
    output = build_output(1, 0, logits=(2.0, 1, 2, 1))
    before = output.candidates.logits.softmax(1)[0]
    after = prototypes.correct_output(output, teacher, IMAGE_SIZE, 0).candidates.logits.softmax(1)[0]
    assert_close(after[2:], before[2:])
    assert after[1] > before[0] > after[0]


@pytest.mark.parametrize("labels", [(), (0,) * 10, (0, 1, 2) * 10], ids=["none", "one class", "indistinct"])
def test_unreliable_prototypes_change_nothing(teacher, labels):
    prototypes, fit = fit_prototypes(teacher, [build_output(3, label) for label in labels])
    assert not fit.is_reliable
    output = build_output(1, 0, logits=(5.0, 3, 0, 1))
    corrected = prototypes.correct_output(output, teacher, IMAGE_SIZE, 0)
    assert corrected.candidates.logits.tolist() == [[5, 3, 0, 1]]


def test_output_without_candidates(teacher):
    prototypes, _ = fit_prototypes(teacher, [build_output(label, label) for label in (0, 1) * 5])
    output = build_output(0, 0)
    corrected = prototypes.correct_output(
        output._replace(candidates=output.candidates[:0]), teacher, IMAGE_SIZE, 0
    )
    assert len(corrected.detections) == 0
