"""Basic layers. Parameters are fp32, and each layer computes in the dtype of its input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class FrozenBatchNorm2d(nn.Module):
    """BatchNorm whose statistics and affine parameters are buffers."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def compute_scale_and_shift(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.compute_scale_and_shift()
        return x * scale[:, None, None].to(x.dtype) + shift[:, None, None].to(x.dtype)


class Conv2d(nn.Conv2d):
    """A convolution with "same" padding, followed by an optional frozen BatchNorm, residual and ReLU.

    It has a frozen BatchNorm if `norm_eps` is given, and a bias otherwise. The weight is uninitialized.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        *,
        norm_eps: float | None = None,
        relu: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=norm_eps is None
        )
        self.norm = None if norm_eps is None else FrozenBatchNorm2d(out_channels, norm_eps)
        self.relu = relu

    def reset_parameters(self) -> None:
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        x = F.conv2d(x, self.weight.to(x.dtype), bias, self.stride, self.padding)
        if self.norm is not None:
            x = self.norm(x)
        if residual is not None:
            x = x + residual
        return F.relu(x) if self.relu else x


class FullyConnected(nn.Module):
    """A linear layer and ReLU on inputs (R, C, P, P), or (R, C) if P is 1. The weight is (D, C, P, P)."""

    def __init__(self, in_channels: int, out_features: int, input_size: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_features, in_channels, input_size, input_size))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(F.linear(x.flatten(1), self.weight.flatten(1).to(x.dtype), self.bias.to(x.dtype)))
