"""Selects the fastest fp32 CPU kernel for a convolution and its input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lpld.models.optimizations.convolution import FoldedConv2d, flatten_channels_last
from lpld.models.optimizations.cpu.patches import strided_conv2d, unfold_padded_patches
from lpld.models.optimizations.cpu.winograd import select_tile_size, transform_weight, winograd_conv2d
from lpld.models.optimizations.pointwise import add_pointwise_conv2d_, pointwise_conv2d
from lpld.models.optimizations.weight_cache import TensorPair

# With fewer channels, or with more channels than cells, Winograd's transforms cost more than they save.
WINOGRAD_MIN_CHANNELS = 128
MIN_CHANNEL_PRODUCT = 128 * 128
MIN_3X3_CELLS = 768


class CpuConv2d(FoldedConv2d):
    def prepare(self) -> None:
        super().prepare()
        is_dense = self.groups == 1 and self.dilation == (1, 1) and self.stride[0] == self.stride[1]
        self.is_1x1 = is_dense and self.kernel_size == (1, 1) and self.padding == (0, 0)
        self.is_3x3 = is_dense and self.kernel_size == (3, 3) and self.padding == (1, 1)

    def convolve_and_activate(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if residual is None or not (self.is_1x1 and self.stride == (1, 1) and _is_cpu_fp32(x)):
            return super().convolve_and_activate(x, residual)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, residual, self.weight)):
            return super().convolve_and_activate(x, residual)
        output = add_pointwise_conv2d_(residual, x, *self.get_folded_weights(x.dtype))
        return output.relu_() if self.relu else output

    def convolve(self, x: Tensor) -> Tensor:
        stride = self.stride[0]
        if self.is_1x1 and _is_cpu_fp32(x):
            return pointwise_conv2d(x, *self.get_folded_weights(x.dtype), stride)
        if self.is_3x3 and _is_cpu_fp32(x):
            cell_count = x.numel() // self.in_channels
            if self.weight.requires_grad and cell_count < stride**2 * self.out_channels:
                return self._convolve_patches(x)
            if self.weight.requires_grad and stride > 1:
                return strided_conv2d(x, *self.get_folded_weights(x.dtype), stride)
            if stride == 1 and WINOGRAD_MIN_CHANNELS <= self.in_channels <= cell_count:
                return winograd_conv2d(x, *self._get_winograd_weights(x))
        return super().convolve(x)

    def _convolve_patches(self, x: Tensor) -> Tensor:
        """For few output cells, where the weight is the largest operand: it is neither folded nor copied."""
        patches = unfold_padded_patches(x, self.stride[0])
        output = F.linear(patches, flatten_channels_last(self.weight), self.bias).permute(0, 3, 1, 2)
        if not self.has_folded_norm:
            return output
        scale, shift = self.get_norm_affine(x.dtype)
        return torch.addcmul(shift[:, None, None], output, scale[..., 0])

    def _get_winograd_weights(self, x: Tensor) -> TensorPair:
        """A fully transformed weight is up to nine times as large, so it is only computed to be cached."""
        sources = self.get_sources()
        if not self.weight_cache.can_cache(sources):
            return self.fold_weights(x.dtype)
        return self.weight_cache.get(self, sources, CpuConv2d._transform_weights, select_tile_size(x))

    def _transform_weights(self, tile_size: int) -> TensorPair:
        weight, bias = self.fold_weights(torch.float32)
        return transform_weight(weight, tile_size).contiguous(), bias


class SelectiveCpuConv2d(CpuConv2d):
    """For other libraries' models, whose narrow layers and small maps are faster with PyTorch's kernel."""

    def convolve(self, x: Tensor) -> Tensor:
        is_wide = self.in_channels * self.out_channels >= MIN_CHANNEL_PRODUCT
        if is_wide and (self.is_1x1 or x.numel() >= MIN_3X3_CELLS * self.in_channels):
            return super().convolve(x)
        return FoldedConv2d.convolve(self, x)


def _is_cpu_fp32(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.dim() == 4
