"""CPU substitutes for the Triton kernel, cuDNN's fused convolutions and CUDA graphs."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import batched_nms

KERNELS_MODULE = "lpld.models.optimizations.cuda.kernels"
# They synchronize with the device or copy from the host, which a CUDA graph cannot capture.
UNCAPTURABLE_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "nms", "lift_fresh"}


@torch.library.custom_op("lpld_tests::compute_greedy_nms", mutates_args=())
def compute_greedy_nms(
    boxes: Tensor, groups: Tensor, valid_count: Tensor, iou_threshold: float, max_count: int
) -> Tensor:
    scores = -torch.arange(valid_count).float()
    indices = batched_nms(boxes[:valid_count], scores, groups[:valid_count], iou_threshold)[:max_count]
    return F.pad(indices, (0, max_count - len(indices)), value=-1)


def convolve_add_relu(x, weight, residual, alpha, bias, *geometry):
    return (F.conv2d(x, weight, bias, *geometry) + alpha * residual).relu()


class SimulatedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats the same operations on the same memory without running Python code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in UNCAPTURABLE_OPERATIONS, f"{name} cannot be captured"
        assert name != "index" or all(index.dtype != torch.bool for index in args[1] if index is not None)
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, result in self.calls:
            for static, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(static, Tensor) and static.data_ptr() != new.data_ptr():
                    static.data.copy_(new)


def simulate_gpu(patch):
    patch.setitem(sys.modules, KERNELS_MODULE, SimpleNamespace(compute_greedy_nms=compute_greedy_nms))
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    patch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: F.conv2d(*arguments).relu())
    patch.setattr(torch, "cudnn_convolution_add_relu", convolve_add_relu)
    for name in ("Stream", "current_stream", "graph_pool_handle"):
        patch.setattr(torch.cuda, name, MagicMock())
    patch.setattr(torch.cuda, "stream", nullcontext)
    patch.setattr(torch.cuda, "default_generators", {None: torch.default_generator})
    patch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    patch.setattr(torch.cuda, "graph", lambda graph, *_, **__: graph)
