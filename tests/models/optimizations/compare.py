"""Builds optimized modules and their references, and computes outputs with gradients."""

from copy import deepcopy

import torch

from lpld.models.optimizations import CPU_REPLACEMENTS, replace_modules


def build_optimized_copy(reference, replacements=CPU_REPLACEMENTS):
    module = deepcopy(reference)
    replace_modules(module, replacements)
    return module


def compute_with_gradients(output, inputs):
    """`output`, and the gradients of a fixed random projection of it."""
    projection = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return [output.detach(), *torch.autograd.grad(output, inputs, projection.to(output))]


def run_layer(layer, x):
    """The output, and the gradients of the input and of every trainable parameter."""
    parameters = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    return compute_with_gradients(layer(x), [x, *parameters])
