"""Every use of a private PyTorch API by the fast paths. None of these has a public equivalent."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._pytree import register_dataclass, tree_flatten, tree_unflatten

__all__ = [
    "clone_tensors",
    "copy_tensors_",
    "get_version",
    "register_dataclass",
    "tree_flatten",
    "tree_unflatten",
]


def get_version(tensor: Tensor) -> int:
    """A counter that every in-place operation on `tensor` increments."""
    return tensor._version


def copy_tensors_(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in a few kernel launches."""
    torch._foreach_copy_(list(targets), list(sources))


def clone_tensors(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Clone floating-point tensors in a few kernel launches."""
    return torch._foreach_mul(list(tensors), 1)
