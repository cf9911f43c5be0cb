"""The CUDA fast paths against the reference implementation, and graph replays against eager calls."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from lpld.models.optimizations import CUDA_REPLACEMENTS, apply_optimizations, replace_modules
from lpld.structures import get_image_size
from tests.models.faster_rcnn.build import (
    ARCHITECTURES,
    assert_close_in_norm,
    build_batch,
    build_small_detector,
    extract_features,
    generate_boxes,
    get_trainable_parameters,
)
from tests.models.optimizations.simulated_gpu import simulate_gpu


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def optimize(request, monkeypatch):
    """Moves a detector to a real or simulated GPU and applies the CUDA fast paths."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "simulated":
        simulate_gpu(monkeypatch)
        monkeypatch.setattr("lpld.models.optimizations.cuda.faster_rcnn.ROI_COUNT_DIVISOR", 3)  # saves time

    def move_and_optimize(detector):
        replace_modules(detector.to("cuda" if request.param == "cuda" else "cpu"), CUDA_REPLACEMENTS)
        return detector

    return move_and_optimize


def build_padding_detector(name):
    detector = build_small_detector(name)
    config = detector.get_config()
    config["pixels"]["pad_to"] = 64
    return detector.clone(config)


def build_sized_batch(seed, device="cpu"):
    """The image sizes depend on the seed, and their size after padding to 64 does not."""
    return build_batch(seed, device, sizes=[(96 + seed, 128 - 3 * seed), (80 - seed, 100 + seed)])


def run_training_pass(detector, seed):
    """The losses, the embeddings at the teacher's candidates, and every gradient."""
    images, targets, teacher_candidates = build_sized_batch(seed, detector.device)
    targets[1] = targets[1]._replace(ignored=teacher_candidates[0].reference_boxes)
    generator = torch.Generator(detector.device).manual_seed(seed)
    losses, candidates = detector.compute_losses(images, targets, generator, teacher_candidates)
    total = sum(losses.values()) + candidates[0].logits.sum()
    gradients = torch.autograd.grad(total, get_trainable_parameters(detector))
    return [*losses.values(), candidates[0].embeddings, *gradients]


def run_inference(detector, seed):
    tensors = []
    for output in detector.predict(build_sized_batch(seed)[0]):
        tensors += [*vars(output.candidates).values(), *vars(output.detections).values()]
    return tensors


class ReluMasks(TorchFunctionMode):
    """Records which inputs of each ReLU are positive, or applies the `masks` of an earlier pass."""

    def __init__(self, masks=None):
        super().__init__()
        self.masks = masks and iter(masks)
        self.recorded = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.relu, torch.Tensor.relu_):
            if self.masks:
                return args[0] * next(self.masks).to(args[0].device)
            self.recorded.append(args[0] > 0)
        return function(*args, **(kwargs or {}))


def run_box_head(detector):
    """The embeddings of nine boxes, and the gradients of the backbone and the head."""
    boxes = generate_boxes(9, 128, 128, torch.Generator().manual_seed(0)).to(detector.device)
    features = extract_features(detector, build_batch(sizes=[(128, 128)])[0])
    (rois,) = detector.predict_rois(features, [boxes])
    parameters = get_trainable_parameters(detector.backbone) + get_trainable_parameters(detector.head)
    return rois.embeddings, *torch.autograd.grad(rois.logits.sum(), parameters)


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_shortcuts", [False, True])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gpu_matches_cpu_in_fp32(name, gpu_shortcuts, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    detector = build_small_detector(name)
    expected = run_box_head(detector)
    apply_optimizations(detector.cuda(), gpu_shortcuts=gpu_shortcuts)
    assert_close_in_norm(run_box_head(detector), expected, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("pyramid with two rpn convs", "cpu"),
        *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ARCHITECTURES),
    ],
)
def test_bf16_matches_fp32_with_same_relu_masks(name, device):
    """Rounding flips ReLUs near zero, and one flip in a 16-unit head moves every gradient by over 10%."""
    detector = build_small_detector(name)
    with ReluMasks() as fp32_pass:
        expected = run_box_head(detector)
    detector.to(device).compute_dtype = torch.bfloat16
    apply_optimizations(detector)
    with ReluMasks(fp32_pass.recorded):
        assert_close_in_norm(run_box_head(detector), expected, rtol=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gpu_shortcuts_in_bf16_match_fp32(name):
    detector = build_small_detector(name)
    expected = run_box_head(detector)
    detector.cuda().compute_dtype = torch.bfloat16
    apply_optimizations(detector, gpu_shortcuts=True)
    assert_close_in_norm(run_box_head(detector), expected, rtol=0.2)


@pytest.mark.parametrize("name", ["detectron2 c4", "resnet18", "pyramid with two rpn convs"])
def test_cuda_fast_paths_match_reference(name, optimize, monkeypatch):
    # Sample by position, since padding changes the number of random keys.
    monkeypatch.setattr(torch, "rand", lambda count, device, **_: torch.linspace(1, 0, count, device=device))
    detector = build_small_detector(name)
    config = detector.get_config()
    config["rpn"]["nms_iou"] = 0.01  # leaves fewer proposals than the fixed size
    detector = optimize(detector.clone(config))
    reference = detector.clone().to(detector.device)
    expected = run_inference(reference, 0) + run_training_pass(reference, 0)
    assert_close_in_norm(run_inference(detector, 0) + run_training_pass(detector, 0), expected, rtol=1e-2)
    assert name.startswith("pyramid") or len(expected[0]) < config["rpn"]["test_post_nms"]


def test_postprocess_detections_returns_no_padding(optimize):
    detector = optimize(build_small_detector("resnet18"))
    image = build_batch()[0][0]
    candidates, expected, _ = detector.predict([image])[0]
    detections = detector.postprocess_detections(candidates, get_image_size(image))
    assert 0 < len(detections) < detector.architecture.head.max_detections
    assert detections.boxes.equal(expected.boxes)


@pytest.mark.parametrize(("name", "fast_mode"), [("resnet18", True), ("pyramid with two rpn convs", False)])
def test_one_graph_follows_inputs_image_sizes_and_weights(name, fast_mode, optimize, monkeypatch):
    monkeypatch.setattr("lpld.models.faster_rcnn.model.FAST_MAX_SAMPLES", 2)
    monkeypatch.setattr("lpld.models.faster_rcnn.model.FAST_MIN_PROPOSALS", 1)
    student = optimize(build_padding_detector(name))
    teacher = optimize(build_padding_detector(name)).requires_grad_(False)
    student.fast_mode = teacher.fast_mode = fast_mode
    actual = []
    expected = []
    for seed in range(student.graph_cache.policy.capture_at_call + 2):
        for detector, run in ((student, run_training_pass), (teacher, run_inference)):
            actual += run(detector, seed)
            expected += run(deepcopy(detector), seed)  # a copy has no graphs
            for tensor in detector.state_dict().values():
                tensor.mul_(1.01)
    assert len(student.graph_cache.graphs) == len(teacher.graph_cache.graphs) == 1
    assert_close_in_norm(actual, expected, rtol=1e-3)


def test_graphs_are_dropped_when_parameters_move(optimize):
    detector = optimize(build_small_detector("resnet18")).requires_grad_(False)
    for _ in range(detector.graph_cache.policy.capture_at_call):
        expected = run_inference(detector, 0)
    old_tensors = list(detector.state_dict().values())
    detector.double().float()
    for tensor in old_tensors:
        tensor.zero_()
    assert_close_in_norm(run_inference(detector, 0), expected, rtol=1e-3)


def test_backward_after_later_replay_raises(optimize):
    detector = optimize(build_small_detector("resnet18"))
    images, targets, _ = build_batch(0, detector.device)
    generator = torch.Generator(detector.device)
    call_count = detector.graph_cache.policy.capture_at_call + 1
    losses = [detector.compute_losses(images, targets, generator)[0] for _ in range(call_count)]
    with pytest.raises(RuntimeError, match="before its next call"):
        losses[-2]["roi_class"].backward()
