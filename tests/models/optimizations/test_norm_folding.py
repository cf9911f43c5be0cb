"""The fast paths for other libraries' models, against the unmodified modules."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import Bottleneck
from torchvision.ops import FrozenBatchNorm2d

from tests.models.faster_rcnn.build import assert_close_in_norm
from tests.models.optimizations.compare import build_optimized_copy, run_layer


class ConvAndNorm(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.bn = nn.BatchNorm2d(8)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


class BatchNormRelu(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu()


def reuse_conv_output(module, x):
    output = module.conv(x)
    return module.bn(output) + output


def build_sequence(**conv_arguments):
    return nn.Sequential(nn.Conv2d(8, 8, **conv_arguments), nn.BatchNorm2d(8), nn.SiLU(inplace=True))


def build_wide_layers():
    """They reach the matrix product and Winograd kernels."""
    return nn.Sequential(
        nn.Conv2d(8, 128, 1),
        nn.Upsample(scale_factor=3),
        nn.Conv2d(128, 128, 1, bias=False),
        nn.BatchNorm2d(128),
        nn.Conv2d(128, 128, 3, padding=1),
        nn.BatchNorm2d(128),
    )


# Each case has the number of norms that must be folded.
CASES = {
    "torchvision bottleneck": (lambda: Bottleneck(8, 2), 3),
    "frozen norms": (lambda: Bottleneck(8, 2, norm_layer=FrozenBatchNorm2d), 3),
    "bias and stride": (lambda: build_sequence(kernel_size=3, stride=2, padding=1), 1),
    "wide layers": (build_wide_layers, 2),
    "depthwise": (lambda: build_sequence(kernel_size=3, padding=1, groups=8), 1),
    "dilated": (lambda: build_sequence(kernel_size=3, padding=1, dilation=2), 1),
    "padded 1x1": (lambda: build_sequence(kernel_size=1, padding=1), 1),
    "same padding": (lambda: build_sequence(kernel_size=3, padding="same"), 1),
    "reflection padding": (lambda: build_sequence(kernel_size=3, padding=1, padding_mode="reflect"), 0),
    "norm subclass": (lambda: nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), BatchNormRelu(8)), 0),
    "norm of a sum": (lambda: ConvAndNorm(lambda module, x: module.bn(module.conv(x) + x)), 0),
    "norm first": (lambda: ConvAndNorm(lambda module, x: module.conv(module.bn(x))), 0),
    "norm called twice": (lambda: ConvAndNorm(lambda module, x: module.bn(module.conv(module.bn(x)))), 0),
    "output used twice": (lambda: ConvAndNorm(reuse_conv_output), 0),
    "untraceable": (lambda: ConvAndNorm(lambda module, x: module.bn(module.conv(x if x.any() else -x))), 0),
}


def build_reference(name, train_norms=False):
    torch.manual_seed(0)
    module = CASES[name][0]().eval()
    for tensor in module.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.5)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.requires_grad_(train_norms)
    return module


@pytest.mark.parametrize("train_norms", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_optimized_module_matches_reference(name, train_norms):
    reference = build_reference(name, train_norms)
    module = deepcopy(build_optimized_copy(reference))  # a copy must refer to its own norms
    convs = [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    assert sum(conv.norm is not None for conv in convs) == CASES[name][1]
    assert list(module.state_dict()) == list(reference.state_dict())
    x = torch.randn(2, 8, 9, 7, requires_grad=True)
    assert_close_in_norm(run_layer(module, x), run_layer(reference, x), rtol=1e-4)


def test_norm_in_training_mode_updates_statistics_that_eval_mode_then_uses():
    reference = build_reference("torchvision bottleneck").requires_grad_(False)
    module = build_optimized_copy(reference)
    for training in (False, True, False):
        x = torch.randn(2, 8, 9, 7)
        assert_close(module.train(training)(x), reference.train(training)(x), rtol=1e-4, atol=1e-4)
    assert_close(module.state_dict(), reference.state_dict())


def test_folded_convolution_follows_autocast():
    reference = build_reference("bias and stride")
    module = build_optimized_copy(reference)
    x = torch.randn(2, 8, 9, 7, requires_grad=True)
    expected = run_layer(reference, x)
    with torch.autocast("cpu", torch.bfloat16):
        actual = run_layer(module, x)
    assert actual[0].dtype == torch.bfloat16
    assert_close_in_norm(actual, expected, rtol=0.03)
