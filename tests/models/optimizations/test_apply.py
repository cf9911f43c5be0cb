"""`apply_optimizations` on whole Faster R-CNN models, against the reference implementation."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from lpld.models.faster_rcnn.model import FasterRcnn
from lpld.models.optimizations import (
    COMMON_REPLACEMENTS,
    CPU_REPLACEMENTS,
    apply_optimizations,
    replace_modules,
)
from lpld.models.optimizations.base import OptimizedModule
from tests.models.faster_rcnn.build import (
    ARCHITECTURES,
    assert_close_in_norm,
    build_batch,
    build_small_detector,
    extract_features,
    generate_boxes,
    get_trainable_parameters,
)
from tests.models.optimizations.compare import build_optimized_copy, compute_with_gradients

CPU_MODULE = "lpld.models.optimizations.cpu.faster_rcnn"


def run_training_pass(detector):
    images, targets, teacher_candidates = build_batch()
    generator = torch.Generator().manual_seed(3)
    losses, candidates = detector.compute_losses(images, targets, generator, teacher_candidates)
    roi_loss = losses["roi_class"] + losses["roi_box"]  # equally weighted, as in training
    values = torch.stack([roi_loss, losses["rpn_class"], losses["rpn_box"], losses["roi_box"].detach()])
    output = torch.cat([values, candidates[0].logits.flatten()])
    return compute_with_gradients(output, get_trainable_parameters(detector))


@torch.no_grad()
def run_inference(detector):
    features = extract_features(detector, build_batch()[0][:1])
    (rois,) = detector.predict_rois(features, [generate_boxes(12, 128, 96, torch.Generator())])
    return rois.embeddings, *features.rpn_maps


def assert_matches_reference(detector, reference):
    assert_close_in_norm(run_inference(detector), run_inference(reference), rtol=1e-4)
    output, *gradients = run_training_pass(detector)
    expected_output, *expected_gradients = run_training_pass(reference)
    assert_close(output, expected_output, rtol=1e-4, atol=1e-5)
    assert_close_in_norm(gradients, expected_gradients, rtol=1e-2)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_optimized_detector_matches_reference(name, monkeypatch):
    monkeypatch.setattr(f"{CPU_MODULE}.ROIS_PER_CHUNK", 5)
    monkeypatch.setattr(f"{CPU_MODULE}.ROIS_PER_TRAINING_CHUNK", 4)
    reference = build_small_detector(name)
    detector = deepcopy(reference)
    apply_optimizations(detector)
    assert_matches_reference(detector, reference)


def test_later_optimizations_replace_earlier_ones():
    reference = build_small_detector("detectron2 c4")
    detector = build_optimized_copy(reference, CPU_REPLACEMENTS)
    replace_modules(detector, COMMON_REPLACEMENTS)  # as after a move to a GPU, with gpu_shortcuts=false
    assert type(detector) is FasterRcnn
    assert detector.head.bin_stride == 2
    assert_matches_reference(detector, reference)


def test_sparse_rpn_gradient_matches_reference():
    reference = build_small_detector("pyramid with two rpn convs")
    images, targets, _ = build_batch()
    features = extract_features(reference, images)
    feature_maps = [feature_map.detach().requires_grad_() for feature_map in features.rpn_maps]
    features = features._replace(rpn_maps=feature_maps)

    def run_rpn(rpn):
        losses, _ = rpn.compute_losses(features, targets, torch.Generator().manual_seed(0))
        return compute_with_gradients(torch.stack(list(losses.values())), [*feature_maps, *rpn.parameters()])

    rpn = build_optimized_copy(reference.rpn)
    assert rpn._is_sparse(features)
    assert_close(run_rpn(rpn), run_rpn(reference.rpn), rtol=1e-3, atol=1e-6)


def test_state_dict_and_parameters_are_kept_and_clone_is_unoptimized():
    detector = build_small_detector("resnet18")
    expected = deepcopy(detector.state_dict())
    parameters = list(detector.parameters())
    apply_optimizations(detector)
    cache = detector.backbone.stem.weight_cache
    apply_optimizations(detector)
    assert detector.backbone.stem.weight_cache is cache
    assert list(detector.state_dict()) == list(expected)
    assert_close(detector.state_dict(), expected, rtol=0, atol=0)
    assert list(map(id, detector.parameters())) == list(map(id, parameters))
    assert not any(isinstance(module, OptimizedModule) for module in detector.clone().modules())


@pytest.mark.parametrize(("large_model_bytes", "is_cached"), [(10**9, True), (10**6, False)])
def test_save_memory_disables_cache_only_for_large_model(large_model_bytes, is_cached, monkeypatch):
    monkeypatch.setattr("lpld.models.optimizations.LARGE_MODEL_BYTES", large_model_bytes)
    detector = build_small_detector("resnet18")
    apply_optimizations(detector, save_memory=True)
    get_weights = partial(detector.backbone.stem.get_folded_weights, torch.float32)
    assert (get_weights() is get_weights()) == is_cached


def test_compiled_stages_are_single_graphs_with_same_gradients(monkeypatch):
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    def run_backbone(detector):
        feature_map = extract_features(detector, build_batch()[0][:1]).rpn_maps[0]
        weights = [detector.backbone.stages.res3[0].conv1.weight, detector.pyramid.output[0].weight]
        return feature_map, torch.autograd.grad(feature_map.mean(), weights)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=record_graph))
    detector = build_small_detector("pyramid with two rpn convs")
    expected = run_backbone(detector)
    apply_optimizations(detector, compile=True)
    assert_close(run_backbone(detector), expected, rtol=1e-3, atol=1e-4)
    assert len(graphs) == 2
