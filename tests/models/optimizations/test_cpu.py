"""Each CPU fast path against the reference computation, including gradients."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lpld.models.faster_rcnn.layers import Conv2d, FullyConnected
from lpld.models.faster_rcnn.nms import NonMaxSuppression
from lpld.models.faster_rcnn.pooling import RoiPooler
from lpld.models.optimizations import CPU_REPLACEMENTS, CUDA_REPLACEMENTS
from lpld.models.optimizations.cpu.chunks import sum_losses_in_chunks
from tests.models.faster_rcnn.build import generate_boxes
from tests.models.optimizations.compare import build_optimized_copy, compute_with_gradients, run_layer


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.mark.parametrize(("kernel_size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2)])
@pytest.mark.parametrize("shape", [(1, 33, 38), (30, 7, 7), (2, 40, 16), (9, 5, 8), (1, 2, 130)])
def test_convolution_kernels_match_conv2d(kernel_size, stride, shape, monkeypatch):
    monkeypatch.setattr("lpld.models.optimizations.cpu.winograd.TILES_PER_CHUNK", 25)
    reference = Conv2d(128, 24, kernel_size, stride)
    nn.init.normal_(reference.weight, std=0.03)
    nn.init.normal_(reference.bias)
    conv = build_optimized_copy(reference)
    x = torch.randn(shape[0], 128, *shape[1:]).contiguous(memory_format=torch.channels_last).requires_grad_()
    assert "Convolution" not in conv(x).grad_fn.name()
    for actual, expected in zip(run_layer(conv, x), run_layer(reference, x), strict=True):
        assert_close(actual, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("norm_eps", [None, 1e-5])
@pytest.mark.parametrize("shape", [(1, 4, 5), (2, 3, 3), (0, 7, 7)])
def test_patch_convolution_matches_conv2d(stride, norm_eps, shape):
    reference = Conv2d(16, 24, 3, stride, norm_eps=norm_eps)
    for tensor in reference.state_dict().values():
        tensor.uniform_(0.1, 1)
    conv = build_optimized_copy(reference)
    x = torch.randn(shape[0], 16, *shape[1:]).requires_grad_()
    assert "Convolution" not in conv(x).grad_fn.name()
    assert_close(run_layer(conv, x), run_layer(reference, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("is_cached", "weight_length"), [(True, 81), (False, 24)])
def test_frozen_winograd_weight_is_transformed_once_if_cached(is_cached, weight_length):
    reference = Conv2d(128, 24, 3, norm_eps=0.5).requires_grad_(False)
    reference.weight.normal_(std=0.03)
    conv = build_optimized_copy(reference)
    conv.weight_cache.set_enabled(is_cached)
    x = torch.randn(30, 128, 7, 7).requires_grad_()
    output = conv(x)
    assert len(output.grad_fn.saved_tensors[1]) == weight_length
    assert (
        conv.get_folded_weights(torch.float32)[0] is conv.get_folded_weights(torch.float32)[0]
    ) == is_cached
    assert_close(run_layer(conv, x), run_layer(reference, x), rtol=1e-4, atol=1e-3)


def test_folded_norm_matches_batch_norm_after_every_change():
    conv = build_optimized_copy(Conv2d(4, 5, 3, norm_eps=1e-3).requires_grad_(False))
    conv.weight.normal_()
    norm = conv.norm
    x = torch.randn(1, 4, 6, 6)
    for tensor in conv.state_dict().values():
        conv(x)
        tensor.uniform_(0.5, 2)
        expected = nn.functional.batch_norm(
            torch.conv2d(x, conv.weight, padding=1),
            norm.running_mean,
            norm.running_var,
            norm.weight,
            norm.bias,
            eps=1e-3,
        )
        assert_close(conv(x), expected, rtol=1e-4, atol=1e-4)


def test_residual_is_overwritten_only_without_gradients():
    reference = Conv2d(8, 6, 1, norm_eps=1e-5, relu=True).requires_grad_(False)
    reference.weight.normal_()
    conv = build_optimized_copy(reference)
    x = torch.randn(2, 8, 5, 4)
    residual = torch.randn(2, 6, 5, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    expected = compute_with_gradients(reference(x, residual), [residual])
    assert_close(compute_with_gradients(conv(x, residual), [residual]), expected)
    output = conv(x, residual.detach())
    assert output.data_ptr() == residual.data_ptr()
    assert_close(output, expected[0])


def test_channels_last_fully_connected_matches_reference():
    reference = FullyConnected(5, 7, input_size=3)
    nn.init.normal_(reference.weight)
    x = torch.randn(4, 5, 3, 3).requires_grad_()
    assert_close(run_layer(build_optimized_copy(reference), x), run_layer(reference, x))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    strides=st.sampled_from([(16,), (4, 8, 16, 32)]),
    output_size=st.sampled_from([2, 7, 14]),
    sampling_ratio=st.sampled_from([0, 1, 2]),
    aligned=st.booleans(),
    bin_stride=st.sampled_from([1, 2]),
    box_counts=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    seed=st.integers(0, 99),
)
def test_sparse_and_dense_roi_align_match_torchvision(
    strides, output_size, sampling_ratio, aligned, bin_stride, box_counts, seed
):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(len(box_counts), 3, 416 // stride, 656 // stride) for stride in strides]
    feature_maps = [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
    boxes = [generate_boxes(count, 640, 416, generator) for count in box_counts]
    reference = RoiPooler(strides, output_size, sampling_ratio, aligned)
    bins = reference(feature_maps, boxes)[:, :, ::bin_stride, ::bin_stride]
    expected = compute_with_gradients(bins, feature_maps)
    for replacements in (CPU_REPLACEMENTS, CUDA_REPLACEMENTS):
        bins = build_optimized_copy(reference, replacements)(feature_maps, boxes, bin_stride)
        assert_close(compute_with_gradients(bins, feature_maps), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("max_count", [1, 150, 700, 5000])
@pytest.mark.parametrize("is_grouped", [False, True])
def test_early_stopping_nms_matches_torchvision(max_count, is_grouped):
    generator = torch.Generator().manual_seed(max_count)
    boxes = generate_boxes(2500, 300, 200, generator).clamp(min=0)
    scores = torch.randperm(2500, generator=generator).float()
    groups = torch.randint(3, (2500,), generator=generator) if is_grouped else None
    arguments = (boxes, scores, groups, scores % 7 > 0, max_count)
    reference = NonMaxSuppression(0.5)
    assert build_optimized_copy(reference)(*arguments).equal(reference(*arguments))


@pytest.mark.parametrize(("loss_weights", "pass_count"), [((3.0, 3.0), 1), ((1.0, -2.0), 2)])
def test_chunked_losses_match_plain_sum(loss_weights, pass_count):
    weight = torch.randn(4, 2, requires_grad=True)
    scale = torch.randn(4, requires_grad=True)
    data = torch.randn(3, 5, 4)
    calls = []

    def compute_chunk(scaled, index):
        calls.append(index)
        return (scaled[index] @ weight).tanh().sum(0)

    def compute_gradients(sum_chunks):
        scaled = data * scale
        losses = sum_chunks(
            [partial(compute_chunk, scaled, index) for index in range(3)], [scaled, weight, data]
        )
        return losses, torch.autograd.grad(losses @ torch.tensor(loss_weights), [weight, scale])

    actual = compute_gradients(sum_losses_in_chunks)
    assert len(calls) == 3 * pass_count
    assert_close(actual, compute_gradients(lambda chunks, _: sum(chunk() for chunk in chunks)))
