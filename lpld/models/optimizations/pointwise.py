"""1 × 1 convolution as a matrix product over the cells of a channels-last feature map."""

from typing import Any

import torch
from torch import Tensor


def flatten_cells(x: Tensor) -> Tensor:
    """(N, C, H, W) → (N · H · W, C). It is a view if `x` is channels-last."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def allocate_feature_map(like: Tensor, channels: int) -> Tensor:
    """An uninitialized channels-last tensor that differs from `like` only in its number of channels."""
    batch_size, _, height, width = like.shape
    shape = (batch_size, channels, height, width)
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _PointwiseConv(torch.autograd.Function):
    """`F.linear` between two permutes returns a view, and autograd copies a view that is changed in place."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        output = allocate_feature_map(x, len(weight))
        torch.addmm(bias, flatten_cells(x), weight.T, out=flatten_cells(output))
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_rows = flatten_cells(grad_output)
        grad_input = None
        if ctx.needs_input_grad[0]:
            grad_input = allocate_feature_map(x, weight.shape[1])
            torch.mm(grad_rows, weight, out=flatten_cells(grad_input))
        grad_weight = grad_rows.T @ flatten_cells(x) if ctx.needs_input_grad[1] else None
        grad_bias = grad_rows.sum(0) if ctx.needs_input_grad[2] else None
        return grad_input, grad_weight, grad_bias


def pointwise_conv2d(x: Tensor, weight: Tensor, bias: Tensor, stride: int = 1) -> Tensor:
    return _PointwiseConv.apply(x[:, :, ::stride, ::stride], weight.flatten(1), bias)


def add_pointwise_conv2d_(residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Accumulate into `residual`, which saves an allocation and a pass over it. Not differentiable."""
    residual = residual.contiguous(memory_format=torch.channels_last)
    flatten_cells(residual).add_(bias).addmm_(flatten_cells(x), weight.flatten(1).T)
    return residual
