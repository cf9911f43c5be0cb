"""What the engine, the methods and the report require of every detector family."""

import json

import pytest
import torch
from torch.testing import assert_close

from lpld.data.images import find_images, load_image
from lpld.engine.module import set_training_mode
from lpld.models.base import LossOptions
from lpld.models.model_file import read_model, save_model
from lpld.models.registry import FAMILY_MODULES
from lpld.structures import Targets
from tests.helpers import STORED_MODEL, have_identical_weights, read_metric, read_results, read_weights
from tests.models.adapters import build_torchvision, build_transformers, build_ultralytics

CLASSES = ("bus", "car", "person")
BUILDERS = {
    "faster_rcnn": lambda: read_model(STORED_MODEL),
    "torchvision/retinanet": lambda: build_torchvision.build_tiny_model("retinanet", CLASSES),
    "torchvision/fasterrcnn": lambda: build_torchvision.build_tiny_model("fasterrcnn", CLASSES),
    "transformers/detr": lambda: build_transformers.build_tiny_model("detr", CLASSES),
    "transformers/rt_detr": lambda: build_transformers.build_tiny_model("rt_detr", CLASSES),
    "ultralytics/yolo26": lambda: build_ultralytics.build_tiny_model("yolo26", CLASSES),
}


@pytest.fixture(params=BUILDERS)
def model(request):
    return BUILDERS[request.param]()


@pytest.fixture
def views(model, clear):
    return [model.detector.resize(load_image(path)) for path in find_images(clear)[:2]]


def test_every_family_is_covered():
    assert {name.partition("/")[0] for name in BUILDERS} == FAMILY_MODULES.keys()


def test_predict(model, views):
    detector = model.detector.eval()
    class_count = len(detector.classes)
    for output, view in zip(detector.predict(views, min_score=0), views, strict=True):
        candidates, detections, feature_map = output
        assert candidates.logits.shape == (len(candidates), class_count + 1)
        assert candidates.boxes.shape[1:] in ((1, 4), (class_count + 1, 4))
        assert candidates.reference_boxes.shape == (len(candidates), 4)
        assert len(candidates.embeddings) == len(candidates) > 0
        assert {candidates.boxes.dtype, candidates.logits.dtype, detections.scores.dtype} == {torch.float32}
        assert len(detections) > 0
        assert detections.scores.equal(detections.scores.sort(descending=True).values)
        assert 0 <= detections.classes.min() <= detections.classes.max() < class_count
        assert len(feature_map) == detector.feature_map_spec.channels
        recomputed = detector.postprocess_detections(candidates, view.shape[1:], min_score=0)
        assert_close(recomputed.scores[:5], detections.scores[:5])


@pytest.mark.parametrize("classification", [True, False])
def test_backward_and_candidate_alignment(model, views, classification):
    teacher = model.detector.eval()
    student = teacher.create_student(model.adaptation)
    set_training_mode(student)
    outputs = teacher.predict(views)
    teacher_candidates = [outputs[0].candidates[torch.tensor([2, 0, 2])], outputs[1].candidates[:0]]
    boxes = torch.tensor([[8.0, 8, 40, 40]])
    targets = [Targets(boxes, torch.tensor([1])), Targets(boxes[:0], torch.tensor([1])[:0])]
    options = LossOptions(classification=classification)
    losses, candidates = student.compute_losses(
        views, targets, torch.Generator(), teacher_candidates, options
    )

    assert [len(item) for item in candidates] == [3, 0]
    assert_close(candidates[0].logits, teacher_candidates[0].logits, rtol=1e-3, atol=1e-3)
    (sum(losses.values()) + candidates[0].logits.sum()).backward()
    gradients = torch.cat([item.grad.flatten() for item in student.parameters() if item.grad is not None])
    assert gradients.isfinite().all()
    assert gradients.abs().sum() > 0
    assert_close(student.state_dict(), teacher.state_dict(), rtol=0, atol=0)  # BatchNorm statistics too


def test_save_and_load(model, views, tmp_path):
    model.detector.kept_classes = (1, 2)
    model.detector.intensity_range = (7000, 9000)
    save_model(model, tmp_path / "model.safetensors")
    loaded = read_model(tmp_path / "model.safetensors")
    assert loaded.adaptation == model.adaptation
    for name in ("family", "classes", "kept_classes", "intensity_range"):
        assert getattr(loaded.detector, name) == getattr(model.detector, name)
    actual, expected = (item.detector.eval().predict(views[:1], 0)[0].detections for item in (loaded, model))
    assert_close(vars(actual), vars(expected), rtol=0, atol=0)
    assert 0 not in actual.classes


def test_ema_exact_resume_and_report(model, views, run_cli, run_until_signal, foggy, tmp_path):
    save_model(model, source := tmp_path / "source.safetensors")
    threshold = float(model.detector.eval().predict(views[:1], 0)[0].detections.scores[2])
    arguments = [f"dataset.target={foggy}", f"weights={source}", f"hpl.threshold={min(threshold, 0.7)}"]
    arguments += [
        "method.terms.distillation=0.1",
        "method.prototype.min_agreement=0",
        "method.alignment.image_count=2",
    ]
    arguments += [
        "trainer.max_steps=2",
        "data.batch_size=1",
        "guard.enabled=false",
        "logger=csv",
        "precision=fp32",
    ]
    arguments += ["trainer.accelerator=cpu", "ema.every_n_steps=2", "ema.slowdown=0", "ema.keep=0.75"]
    assert run_cli("train", *arguments, f"out={tmp_path / 'whole'}") == 0
    assert read_metric(tmp_path / "whole", "loss/soft_labels")[0][1] > 0
    assert read_results(tmp_path / "whole")["ap50"] is not None
    analysis = json.loads((tmp_path / "whole/analyses/analysis.json").read_text())
    assert analysis["models"]["teacher"]["mining"]["stages"][0]["boxes"] > 0
    assert (tmp_path / "whole/report.html").exists()

    run_until_signal(1, *arguments, "report=false", f"out={tmp_path / 'resumed'}")
    before = torch.load(tmp_path / "resumed/checkpoints/step-000000001.ckpt")["module"]
    assert run_cli("train", f"resume={tmp_path / 'resumed'}") == 0
    assert have_identical_weights(tmp_path / "whole", tmp_path / "resumed")
    assert not have_identical_weights(tmp_path / "whole", source)

    after = torch.load(tmp_path / "resumed/checkpoints/step-000000002.ckpt")["module"]
    for name, actual in read_weights(tmp_path / "resumed").items():
        if actual.is_floating_point():
            assert_close(
                actual, before[f"teacher.{name}"].lerp(after[f"student.{name}"], 0.25), rtol=0, atol=1e-7
            )
