"""Finds the BatchNorm layers of another library's model that can be folded into a convolution."""

import copy
from collections import Counter
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from lpld.models.optimizations.convolution import FoldedConv2d, is_foldable


def fold_norms(root: nn.Module) -> None:
    """Fold each BatchNorm whose only input is a sibling convolution that has no other consumer."""
    reference_counts = Counter(child for parent in root.modules() for child in parent.children())
    for parent in root.modules():
        convs = [
            child for child in parent.children() if _accepts_norm(child) and reference_counts[child] == 1
        ]
        norms = [
            child for child in parent.children() if _is_batch_norm(child) and reference_counts[child] == 1
        ]
        if not (convs and norms):
            continue
        for conv, norm in _find_consecutive_children(parent):
            if conv in convs and norm in norms:
                vars(conv)["norm"] = norm  # not registered as a child, which would add state dict keys
                norm.forward = partial(_forward_unless_folded, norm)


def _forward_unless_folded(norm: nn.Module, x: Tensor) -> Tensor:
    return x if is_foldable(norm) else type(norm).forward(norm, x)


def _accepts_norm(module: nn.Module) -> bool:
    return isinstance(module, FoldedConv2d) and module.norm is None and module.padding_mode == "zeros"


def _is_batch_norm(module: nn.Module) -> bool:
    """By exact class, since a subclass such as timm's BatchNormAct2d also applies an activation."""
    if type(module) is not nn.BatchNorm2d and not type(module).__name__.endswith("FrozenBatchNorm2d"):
        return False
    names = ("weight", "bias", "running_mean", "running_var")
    return all(getattr(module, name, None) is not None for name in names)


def _find_consecutive_children(parent: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """The pairs of children that are each called once, the second as the only consumer of the first."""
    if type(parent).forward is nn.Sequential.forward:
        children = list(parent.children())
        return list(pairwise(children)) if len(children) == len(parent) else []  # type: ignore[arg-type]
    calls = [node for node in _trace_forward(parent).nodes if node.op == "call_module"]
    call_counts = Counter(node.target for node in calls)
    single_calls = {node: getattr(parent, node.target) for node in calls if call_counts[node.target] == 1}
    pairs = []
    for node, child in single_calls.items():
        consumers = list(node.users)
        if len(consumers) == 1 and consumers[0] in single_calls:
            pairs.append((child, single_calls[consumers[0]]))
    return pairs


def _trace_forward(module: nn.Module) -> fx.Graph:
    """The data flow of `module.forward(x)` with its children as leaves. Empty if it cannot be traced.

    `fx.symbolic_trace` would patch `nn.Module.__call__` for all threads.
    """
    graph = fx.Graph()
    tracer = GraphAppendingTracer(graph)

    def record_call(name: str, *args: Any, **kwargs: Any) -> fx.Proxy:
        return tracer.create_proxy("call_module", name, args, kwargs)

    shadow = copy.copy(module)
    vars(shadow).update({name: partial(record_call, name) for name, _ in module.named_children()})
    try:
        output = type(module).forward(shadow, tracer.create_proxy("placeholder", "x", (), {}))
        graph.output(tracer.create_arg(output))
    except Exception:  # several inputs, control flow that depends on tensors, or attributes of children
        return fx.Graph()
    return graph
