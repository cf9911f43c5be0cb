"""Channels-last layers for any device. BatchNorm is folded inside the forward pass.

The parameters stay unfolded and in fp32, so the optimizer and the state dict see the reference model.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lpld.models.faster_rcnn.layers import FullyConnected
from lpld.models.optimizations.weight_cache import CachingModule, TensorPair

DEFAULT_EPS = 1e-5  # of the frozen BatchNorm classes of transformers, which do not store it


def flatten_channels_last(x: Tensor) -> Tensor:
    """(N, C, H, W) → (N, H · W · C). It is a view if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(1)


def is_foldable(norm: nn.Module) -> bool:
    """Folding trainable affine parameters is possible, but slower than PyTorch's BatchNorm kernel."""
    if not isinstance(norm, nn.BatchNorm2d):
        return True
    return not (norm.training or norm.weight.requires_grad or norm.bias.requires_grad)


class FoldedConv2d(CachingModule, nn.Conv2d):
    """Replaces Faster R-CNN's `Conv2d`, or an `nn.Conv2d` whose `norm` is set by `fold_norms`."""

    norm: Any
    relu: bool

    def prepare(self) -> None:
        super().prepare()
        if not hasattr(self, "relu"):
            vars(self).update(norm=None, relu=False)

    @property
    def has_folded_norm(self) -> bool:
        return self.norm is not None and is_foldable(self.norm)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """May overwrite `residual`."""
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        if self.padding_mode != "zeros":
            return nn.Conv2d.forward(self, x)
        if self.norm is not None and not self.has_folded_norm:
            self.weight_cache.clear()  # BatchNorm updates its statistics without incrementing their versions
        return self.convolve_and_activate(x, residual)

    def convolve_and_activate(self, x: Tensor, residual: Tensor | None) -> Tensor:
        output = self.convolve(x)
        if residual is not None:
            output.add_(residual)
        return output.relu_() if self.relu else output

    def convolve(self, x: Tensor) -> Tensor:
        """The convolution and the norm."""
        weight, bias = self.get_folded_weights(x.dtype)
        return F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def get_folded_weights(self, dtype: torch.dtype) -> TensorPair:
        """The weight and bias of a convolution that includes the norm."""
        return self.weight_cache.get(self, self.get_sources(), type(self).fold_weights, dtype)

    def get_norm_affine(self, dtype: torch.dtype) -> TensorPair:
        """The norm's scale (C, 1, 1, 1) in fp32, and its shift (C,) in `dtype`."""
        return self.weight_cache.get(self, self._get_norm_tensors(), FoldedConv2d._compute_norm_affine, dtype)

    def get_sources(self) -> list[Tensor]:
        """The tensors that the folded weights depend on."""
        parameters = [self.weight] if self.bias is None else [self.weight, self.bias]
        return parameters + self._get_norm_tensors() if self.has_folded_norm else parameters

    def fold_weights(self, dtype: torch.dtype) -> TensorPair:
        if not self.has_folded_norm:
            bias = self.weight.new_zeros(self.out_channels) if self.bias is None else self.bias
            return self.weight.to(dtype), bias.to(dtype)
        scale, shift = self.get_norm_affine(dtype)
        if self.bias is not None:
            shift = (shift + self.bias * scale.flatten()).to(dtype)
        return (self.weight * scale).to(dtype), shift

    def _get_norm_tensors(self) -> list[Tensor]:
        norm = self.norm
        return [norm.weight, norm.bias, norm.running_mean, norm.running_var]

    def _compute_norm_affine(self, dtype: torch.dtype) -> TensorPair:
        weight, bias, mean, variance = self._get_norm_tensors()
        scale = weight * (variance + getattr(self.norm, "eps", DEFAULT_EPS)).rsqrt()
        return scale[:, None, None, None], (bias - mean * scale).to(dtype)


class CachedFullyConnected(CachingModule, FullyConnected):
    """Reads channels-last inputs without a copy, and casts frozen weights once."""

    def forward(self, x: Tensor) -> Tensor:
        sources = [self.weight, self.bias]
        weight, bias = self.weight_cache.get(self, sources, CachedFullyConnected._cast_weights, x.dtype)
        rows = flatten_channels_last(x) if x.dim() == 4 else x
        return F.relu(F.linear(rows, flatten_channels_last(weight), bias))

    def _cast_weights(self, dtype: torch.dtype) -> TensorPair:
        return self.weight.to(dtype), self.bias.to(dtype)
