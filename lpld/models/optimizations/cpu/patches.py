"""3 × 3 convolution and its weight gradient as matrix products over input patches (im2col)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input

from lpld.models.optimizations.pointwise import flatten_cells


def unfold_patches(cells: Tensor, stride: int = 1) -> Tensor:
    """(N, H, W, C) → (N, rows, columns, 9 · C) without padding, in the order of a channels-last weight."""
    return cells.unfold(1, 3, stride).unfold(2, 3, stride).movedim(3, 5).flatten(3)


def unfold_padded_patches(x: Tensor, stride: int) -> Tensor:
    """`unfold_patches` of a feature map (N, C, H, W) with padding 1."""
    return unfold_patches(F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)), stride)


class _StridedConv(torch.autograd.Function):
    """PyTorch's convolution, but with a matrix product for the weight gradient: several times faster."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        return F.conv2d(x, weight, bias, stride, padding=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_rows = flatten_cells(grad_output)
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = conv2d_input(x.shape, weight, grad_output, ctx.stride, padding=1)
        grad_weight = grad_rows.T @ unfold_padded_patches(x, ctx.stride).flatten(0, 2)
        grad_weight = grad_weight.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2)
        grad_bias = grad_rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_input, grad_weight, grad_bias, None


def strided_conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """A 3 × 3 convolution with padding 1, for a weight that requires a gradient."""
    return _StridedConv.apply(x, weight, bias, stride)
