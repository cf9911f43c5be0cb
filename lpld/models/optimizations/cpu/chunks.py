"""Computation in chunks, which bounds the memory of intermediate results."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

LossChunk = Callable[[], Tensor]  # computes one chunk's contribution to a vector of losses


def split_range(length: int, max_chunk_size: int) -> list[slice]:
    """Slices of nearly equal size that cover `range(length)`. There is always at least one."""
    chunk_count = max(1, math.ceil(length / max_chunk_size))
    offsets = [length * index // chunk_count for index in range(chunk_count + 1)]
    return [slice(start, end) for start, end in pairwise(offsets)]


def _compute_losses_and_gradients(
    chunks: Sequence[LossChunk], inputs: Sequence[Tensor], loss_weights: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    chunk_losses = []
    gradients = [torch.zeros_like(tensor) for tensor in inputs]
    with torch.enable_grad():
        for chunk in chunks:
            losses = chunk()
            total = losses.sum() if loss_weights is None else losses @ loss_weights
            _accumulate(gradients, torch.autograd.grad(total, inputs, materialize_grads=True))
            chunk_losses.append(losses.detach())
    return torch.stack(chunk_losses).sum(0), gradients


def _accumulate(totals: Sequence[Tensor], terms: Sequence[Tensor]) -> None:
    for total, term in zip(totals, terms, strict=True):
        total.add_(term)


class _ChunkedLosses(torch.autograd.Function):
    """Computes the gradients of equally weighted losses in `forward`. Other weights take a second pass."""

    @staticmethod
    def forward(ctx: Any, chunks: Sequence[LossChunk], *inputs: Tensor) -> Tensor:
        losses, gradients = _compute_losses_and_gradients(chunks, inputs)
        ctx.chunks = chunks
        ctx.inputs = inputs
        ctx.save_for_backward(*gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_weights: Tensor) -> tuple[Tensor | None, ...]:
        if (loss_weights == loss_weights[0]).all():
            return None, *(gradient * loss_weights[0] for gradient in ctx.saved_tensors)
        _, gradients = _compute_losses_and_gradients(ctx.chunks, ctx.inputs, loss_weights)
        return None, *gradients


def sum_losses_in_chunks(chunks: Sequence[LossChunk], inputs: Sequence[Tensor]) -> Tensor:
    """A differentiable sum that holds the activations of only one chunk at a time.

    `inputs` are all the tensors that the chunks depend on. None of them may be computed from another.
    """
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    if not (inputs and torch.is_grad_enabled()):
        return torch.stack([chunk() for chunk in chunks]).sum(0)
    return _ChunkedLosses.apply(chunks, *inputs)
