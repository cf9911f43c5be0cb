"""Convolution, bias, residual and ReLU as one cuDNN kernel, which saves three passes over the output."""

from typing import Any

import torch
from torch import Tensor

from lpld.models.optimizations.convolution import FoldedConv2d
from lpld.models.optimizations.pointwise import pointwise_conv2d

DILATION = (1, 1)
GROUPS = 1


class _ConvAddRelu(torch.autograd.Function):
    """PyTorch exposes the kernel, but defines no gradient for it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, geometry: tuple
    ) -> Tensor:
        stride, padding, dilation = geometry
        if residual is None:
            output = torch.cudnn_convolution_relu(x, weight, bias, stride, padding, dilation, GROUPS)
        else:
            output = torch.cudnn_convolution_add_relu(
                x, weight, residual, 1, bias, stride, padding, dilation, GROUPS
            )
        ctx.geometry = geometry
        ctx.save_for_backward(x, weight, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        grad_output = torch.ops.aten.threshold_backward(grad_output, output, 0)
        gradients = torch.ops.aten.convolution_backward(
            grad_output,
            x,
            weight,
            [len(weight)],
            *ctx.geometry,
            False,
            (0, 0),
            GROUPS,
            ctx.needs_input_grad[:3],
        )
        return *gradients, grad_output if ctx.needs_input_grad[3] else None, None


class FusedConv2d(FoldedConv2d):
    def convolve_and_activate(self, x: Tensor, residual: Tensor | None) -> Tensor:
        # `is_acceptable` is true for fp32 and fp16, and false for bf16.
        if self.relu and len(x) > 0 and torch.backends.cudnn.is_acceptable(x) and not torch.version.hip:
            geometry = (self.stride, self.padding, DILATION)
            return _ConvAddRelu.apply(x, *self.get_folded_weights(x.dtype), residual, geometry)
        return super().convolve_and_activate(x, residual)

    def convolve(self, x: Tensor) -> Tensor:
        if self.kernel_size == (1, 1):  # cuBLAS adds the bias in the same kernel
            return pointwise_conv2d(x, *self.get_folded_weights(x.dtype), self.stride[0])
        return super().convolve(x)
