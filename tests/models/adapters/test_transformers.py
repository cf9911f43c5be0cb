import json
import pickle

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.ops import box_convert

from lpld.box_ops import clip_boxes, rescale_boxes
from lpld.models.adapters.transformers import export_files, import_weights
from lpld.models.adapters.transformers.loading import get_class_names
from lpld.models.adapters.transformers.losses import match_queries
from lpld.models.base import LossOptions
from lpld.models.export import export_model
from lpld.models.loading import load_model
from lpld.models.model_file import Model, read_model, save_model
from lpld.models.optimizations import apply_optimizations
from lpld.models.registry import ImportRequest
from lpld.structures import Candidates, Targets, get_image_size
from lpld.utils.errors import LpldError
from tests.models.adapters.build_transformers import (
    CLASSES,
    KINDS,
    build_processor,
    build_tiny_model,
    save_tiny_checkpoint,
)

MIN_SCORE = 0.05
TARGETS = Targets(torch.tensor([[3.0, 4, 30, 40], [35, 10, 60, 30]]), torch.tensor([1, 2]))


def create_image(width=150, height=101, seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (height // 4, width // 4, 3), dtype=torch.uint8, generator=generator)
    return Image.fromarray(pixels.numpy()).resize((width, height))


def import_detector(directory):
    return load_model(directory).detector


def export_to(detector, format, directory):
    export_model(Model(detector), format, directory)
    return directory


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def assert_matches_library(detector, directory):
    image = create_image()
    size = (image.height, image.width)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    with torch.no_grad():
        output = model(**processor(images=image, return_tensors="pt"))
    expected = processor.post_process_object_detection(output, MIN_SCORE, [size])[0]
    order = expected["scores"].argsort(descending=True, stable=True)

    resized = detector.resize(image)
    actual = detector.predict([resized])[0].detections
    assert len(actual) == len(order) > 0
    assert actual.classes.equal(expected["labels"][order])
    torch.testing.assert_close(actual.scores, expected["scores"][order], atol=1e-5, rtol=0)
    actual_boxes = rescale_boxes(actual.boxes, get_image_size(resized), size)
    torch.testing.assert_close(actual_boxes, clip_boxes(expected["boxes"][order], size), atol=0.01, rtol=0)


def set_training_mode(detector):
    """As in adaptation, where BatchNorm keeps its running statistics."""
    for layer in detector.train().modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.eval()
    return detector


def take_training_step(detector):
    set_training_mode(detector)
    losses, _ = detector.compute_losses([detector.resize(create_image())], [TARGETS], torch.Generator())
    sum(losses.values()).backward()
    torch.optim.AdamW(detector.parameters(), lr=1e-3).step()
    detector.eval()


@pytest.fixture(scope="module", params=KINDS)
def checkpoint(request, tmp_path_factory):
    return save_tiny_checkpoint(request.param, tmp_path_factory.mktemp(request.param))


def test_detections_match_library(checkpoint):
    assert_matches_library(import_detector(checkpoint), checkpoint)


def test_trained_export_matches_in_library(checkpoint, tmp_path):
    model = import_weights(ImportRequest(checkpoint))
    take_training_step(model.detector)
    save_model(model, tmp_path / "model.safetensors")
    restored = read_model(tmp_path / "model.safetensors").detector
    exported = export_to(restored, "transformers", tmp_path / "export")
    assert_matches_library(model.detector, exported)
    configs = [json.loads((directory / "config.json").read_text()) for directory in (checkpoint, exported)]
    for config in configs:
        config["backbone_config"].pop("dtype")  # `from_pretrained` fills it in
    assert configs[0] == configs[1]


def test_losses_sum_to_library_loss(checkpoint):
    detector = import_detector(checkpoint).train()
    library_model = transformers.AutoModelForObjectDetection.from_pretrained(checkpoint, dropout=0.0).train()
    image = create_image()
    resized = detector.resize(image)
    scale = torch.tensor(get_image_size(resized)[::-1] * 2)
    labels = {"class_labels": TARGETS.classes, "boxes": box_convert(TARGETS.boxes / scale, "xyxy", "cxcywh")}
    torch.manual_seed(0)
    expected = library_model(**detector.processor(images=image, return_tensors="pt"), labels=[labels]).loss
    torch.manual_seed(0)
    losses, _ = detector.compute_losses([resized], [TARGETS], torch.Generator())
    torch.testing.assert_close(sum(losses.values()), expected, rtol=1e-3, atol=0)


def test_training_candidates_exclude_additional_queries(checkpoint):
    detector = import_detector(checkpoint)
    image = detector.resize(create_image())
    teacher = detector.predict([image])[0].candidates[torch.tensor([5, 0, 5, 11])]
    set_training_mode(detector)
    options = LossOptions(classification=False)
    losses, (student,) = detector.compute_losses([image], [TARGETS], torch.Generator(), [teacher], options)
    assert "classification" not in losses
    assert student.logits.requires_grad
    torch.testing.assert_close(student.boxes, teacher.boxes, atol=1e-2, rtol=0)
    torch.testing.assert_close(student.logits, teacher.logits, atol=1e-3, rtol=0)


def test_ignored_regions_remove_background_gradient(checkpoint):
    detector = set_training_mode(import_detector(checkpoint))
    image = detector.resize(create_image())
    targets = Targets(TARGETS.boxes[:0], TARGETS.classes[:0])
    outputs = []
    detector.model.register_forward_hook(lambda model, inputs, output: outputs.append(output))

    def compute_gradient_norm(ignored):
        losses, _ = detector.compute_losses([image], [targets._replace(ignored=ignored)], torch.Generator())
        detector.zero_grad()
        losses["classification"].backward()
        return torch.nn.utils.clip_grad_norm_(detector.parameters(), torch.inf)

    assert compute_gradient_norm(None) > 0
    scale = torch.tensor(get_image_size(image)[::-1] * 2)
    query_boxes = box_convert(outputs[0].pred_boxes[0].detach(), "cxcywh", "xyxy") * scale
    assert compute_gradient_norm(query_boxes + 1000) > 0
    assert compute_gradient_norm(query_boxes) == 0


@pytest.mark.parametrize("kind", ["detr", "deformable_detr", "d_fine", "rf_detr"])
def test_onnx_export_matches_at_another_batch_and_image_size(kind, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    detector = build_tiny_model(kind).detector
    exported = export_to(detector, "onnx", tmp_path / "export")
    processor = transformers.AutoImageProcessor.from_pretrained(exported)
    inputs = processor(images=create_image(90, 150), return_tensors="pt")
    session = onnxruntime.InferenceSession(exported / "model.onnx")
    logits, boxes = session.run(None, {item.name: inputs[item.name].numpy() for item in session.get_inputs()})
    with torch.no_grad():
        expected = detector.model(**inputs)
    torch.testing.assert_close(torch.from_numpy(logits), expected.logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.from_numpy(boxes), expected.pred_boxes, atol=1e-4, rtol=0)


def test_pipeline_accepts_export_with_new_size_and_intensity_range(tmp_path):
    detector = build_tiny_model("rt_detr").detector.with_short_side(100)
    detector.intensity_range = (100.0, 4000.0)
    exported = export_to(detector, "transformers", tmp_path / "export")
    image = create_image()
    assert detector.resize(image).shape == (3, 96, 160)
    results = transformers.pipeline("object-detection", str(exported), device="cpu")(
        image, threshold=MIN_SCORE
    )
    expected = detector.predict([detector.resize(image)])[0].detections
    assert [result["label"] for result in results] == [CLASSES[index] for index in expected.classes]
    assert [result["score"] for result in results] == pytest.approx(expected.scores.tolist(), abs=1e-5)
    assert import_detector(exported).intensity_range == (100, 4000)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("deformable_detr", {"with_box_refine": True, "two_stage": True, "two_stage_num_proposals": 12}),
        ("d_fine", {"tie_word_embeddings": False}),
        ("rt_detr", {"anchor_image_size": [64, 96], "freeze_backbone_batch_norms": True}),
        (
            "detr",
            {"backbone_config": transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[3, 4])},
        ),
    ],
)
def test_config_variants_round_trip(kind, options, tmp_path):
    directory = save_tiny_checkpoint(kind, tmp_path / "source", **options)
    detector = import_detector(directory).clone()
    assert_matches_library(detector, directory)
    detector.predict([detector.resize(create_image(), scale=1.5)])
    take_training_step(detector)
    assert_matches_library(detector, export_to(detector, "transformers", tmp_path / "export"))


def test_boxes_of_padded_input_refer_to_padded_size(tmp_path):
    size = {"max_height": 96, "max_width": 96}
    processor = build_processor("rt_detr", size=size, do_pad=True, pad_size={"height": 96, "width": 96})
    detector = import_detector(save_tiny_checkpoint("rt_detr", tmp_path, processor))
    image = create_image()
    expected = detector.model(**processor(images=image, return_tensors="pt")).pred_boxes[0]
    resize = pickle.loads(pickle.dumps(detector.resize))
    assert resize(image, scale=1.25).shape == (3, 64, 96)
    actual = detector.predict([resize(image)])[0].candidates.boxes[:, 0]
    torch.testing.assert_close(actual, 96 * box_convert(expected, "cxcywh", "xyxy"), atol=0.01, rtol=0)


def test_losses_of_mixed_sizes_are_normalized_by_total_box_count():
    detector = build_tiny_model("conditional_detr").detector
    images = [detector.resize(create_image()), detector.resize(create_image(), scale=0.75)]
    targets = [TARGETS, Targets(TARGETS.boxes[:1], TARGETS.classes[:1])]
    first, _ = detector.compute_losses(images[:1], targets[:1], torch.Generator())
    second, _ = detector.compute_losses(images[1:], targets[1:], torch.Generator())
    both, _ = detector.compute_losses(images, targets, torch.Generator())
    torch.testing.assert_close(both, {name: (2 * first[name] + second[name]) / 3 for name in first})


def test_boxes_are_decoded_in_fp32_under_bf16():
    detector = build_tiny_model("detr").detector
    image = detector.resize(create_image())
    reference = detector.predict([image])[0].candidates
    detector.compute_dtype = torch.bfloat16
    candidates = detector.predict([image])[0].candidates
    assert not candidates.logits.equal(reference.logits)
    assert not candidates.logits.equal(candidates.logits.bfloat16().float())
    torch.testing.assert_close(candidates.boxes, reference.boxes, atol=0.5, rtol=0)


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "d_fine"])
def test_optimizations_keep_losses_and_gradients(kind):
    reference = build_tiny_model(kind).detector
    optimized = reference.clone()
    apply_optimizations(optimized)
    assert optimized.get_norm_layers().keys() == reference.get_norm_layers().keys()
    results = []
    for detector in (reference, optimized):
        torch.manual_seed(0)
        image = detector.resize(create_image())
        losses, _ = set_training_mode(detector).compute_losses([image], [TARGETS], torch.Generator())
        sum(losses.values()).backward()
        results.append((losses, {name: parameter.grad for name, parameter in detector.named_parameters()}))
    torch.testing.assert_close(results[1], results[0], atol=1e-3, rtol=1e-3)


def test_excluded_classes_are_penalized_under_soft_labels():
    detector = build_tiny_model("detr").detector
    image = detector.resize(create_image())
    probabilities = detector.predict([image])[0].candidates.logits.softmax(1)
    detector.kept_classes = (1, 2)
    options = LossOptions(classification=False)
    losses, _ = detector.compute_losses([image], [TARGETS], torch.Generator(), options=options)
    torch.testing.assert_close(losses["excluded_classes"], -5 * (1 - probabilities[:, 0]).log().mean())


def test_matching_pairs_object_with_confident_query_among_duplicates():
    def create_candidates(boxes, logits):
        boxes = torch.tensor(boxes)
        return Candidates(boxes[:, None], torch.tensor(logits), boxes, boxes)

    teacher = create_candidates([[10.0, 10, 50, 50], [11, 10, 50, 50]], [[4.0, 0], [-4, 0]])
    student = create_candidates([[10.0, 10, 50, 50], [12, 10, 50, 50]], [[-4.0, 0], [2, 0]])
    assert match_queries(teacher, student, torch.full((4,), 100.0)).tolist() == [1, 0]


def test_only_live_batch_norm_provides_source_moments(tmp_path):
    live = build_tiny_model("rt_detr")
    assert live.moments.keys() == live.detector.get_norm_layers().keys()
    assert 0 < len(live.detector.get_norm_layers(max_stride=8)) < len(live.moments)
    frozen = save_tiny_checkpoint("rt_detr", tmp_path, freeze_backbone_batch_norms=True)
    assert not import_weights(ImportRequest(frozen)).moments
    assert not build_tiny_model("detr").moments


def test_untrained_coco_labels_are_unused_and_exported_unchanged(tmp_path):
    labels = ["N/A", "person", *(f"name {index}" for index in range(2, 90)), "toothbrush"]
    labels[26] = "hat"
    detector = import_detector(save_tiny_checkpoint("detr", tmp_path / "source", classes=labels))
    assert detector.classes[:2] == ("unused 0", "person")
    assert detector.classes[26] == "unused 26"
    exported = export_to(detector, "transformers", tmp_path / "export")
    assert transformers.AutoConfig.from_pretrained(exported).id2label == dict(enumerate(labels))


def test_repeated_labels_get_unique_names():
    assert get_class_names({"0": "a", "1": "b", "2": "a"}) == ("a 0", "b", "a 2")


def test_missing_processor_config_is_reported_as_assumption(tmp_path):
    (save_tiny_checkpoint("rf_detr", tmp_path) / "preprocessor_config.json").unlink()
    model = import_weights(ImportRequest(tmp_path))
    assert "preprocessor_config.json is missing" in model.history[0]["assumed"][0]
    assert model.detector.resize(create_image()).shape == (3, 64, 64)


def test_remote_code_keys_are_not_used(tmp_path):
    directory = save_tiny_checkpoint("detr", tmp_path)
    (directory / "custom.py").write_text("raise SystemExit('imported')")
    auto_map = {"AutoModelForObjectDetection": "custom.Model", "AutoConfig": "custom.Config"}
    edit_json(directory / "config.json", auto_map=auto_map, attn_implementation="owner/kernel")
    assert "auto_map" not in import_detector(directory).get_config()["model"]


@pytest.mark.parametrize(
    ("file_name", "values", "message"),
    [
        ("config.json", {"model_type": "yolos"}, "model_type=yolos is not supported"),
        ("config.json", {"num_queries": 13, "learn_initial_query": True}, "missing or have another shape"),
        ("config.json", {"backbone_config": None, "backbone": "owner/name"}, "would be downloaded"),
        ("preprocessor_config.json", {"do_resize": False}, "do_resize is false"),
        ("preprocessor_config.json", {"size": {"height": 70, "width": 96}}, "multiples of 32"),
    ],
)
def test_invalid_config_is_refused(file_name, values, message, tmp_path):
    edit_json(save_tiny_checkpoint("rt_detr", tmp_path) / file_name, **values)
    with pytest.raises(LpldError, match=message):
        import_detector(tmp_path)


def test_damaged_weights_are_refused(tmp_path):
    path = save_tiny_checkpoint("detr", tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    del tensors["class_labels_classifier.weight"]
    save_file(tensors, path)
    with pytest.raises(LpldError, match=r"such as class_labels_classifier\.weight"):
        import_detector(tmp_path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(LpldError, match="truncated"):
        import_detector(tmp_path)


def test_invalid_arguments_are_refused(tmp_path):
    directory = save_tiny_checkpoint("rt_detr", tmp_path)
    with pytest.raises(LpldError, match="has 3 labels, but classes= names 2"):
        import_weights(ImportRequest(directory, classes=("a", "b")))
    with pytest.raises(LpldError, match="Remove weights_key="):
        import_weights(ImportRequest(directory, weights_key="ema"))
    detector = import_detector(directory)
    with pytest.raises(LpldError, match="Use at least 32"):
        detector.with_short_side(16)
    with pytest.raises(LpldError, match="Use format=transformers or format=onnx"):
        export_files(detector, "detectron2", tmp_path)
