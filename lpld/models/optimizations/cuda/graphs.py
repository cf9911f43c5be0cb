"""CUDA graphs. At batch size 1 kernel launches dominate, so recurring calls are captured and replayed."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.func import functional_call

from lpld.models.optimizations.torch_internals import (
    clone_tensors,
    copy_tensors_,
    get_version,
    tree_flatten,
    tree_unflatten,
)
from lpld.models.optimizations.weight_cache import CachingModule


class CapturePolicy(NamedTuple):
    capture_at_call: int  # with the same key; a capture takes as long as several calls
    max_graphs: int


class CudaGraphCache:
    """Calls functions of a module's tensors, and replays those whose argument shapes recur.

    A function must not synchronize with the device. It takes and returns nested tensors, and every argument
    that is not a tensor or a generator is part of the key. All graphs share one memory pool, so only the
    latest call can be differentiated.
    """

    def __init__(self, module: nn.Module, policy: CapturePolicy) -> None:
        self.module = module
        self.policy = policy
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self.call_counts: Counter[Hashable] = Counter()
        self.replay_count = 0  # of forward and backward graphs
        self.trainable = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self.frozen = [
            value for value in (*module.parameters(), *module.buffers()) if not value.requires_grad
        ]
        self.frozen_versions: list[int] = []
        device = next(module.parameters()).device
        self.pool = torch.cuda.graph_pool_handle()
        self.stream = torch.cuda.Stream(device)
        self.generator = torch.cuda.default_generators[device.index]  # registered with every graph

    @cached_property
    def static_gradients(self) -> list[Tensor]:
        return [torch.empty_like(parameter) for parameter in self.trainable.values()]

    def call(self, function: Callable[..., Any], mode: Hashable, *arguments: Any) -> Any:
        """`function(*arguments)`. `mode` holds any other state that selects what the function computes."""
        leaves, structure = tree_flatten(arguments)
        key = (function.__name__, mode, structure, torch.is_grad_enabled(), *map(_get_signature, leaves))
        graph = self.graphs.get(key)
        if graph is None:
            self.call_counts[key] += 1
            if (
                self.call_counts[key] < self.policy.capture_at_call
                or len(self.graphs) >= self.policy.max_graphs
            ):
                return function(*arguments)
        generator_state = self.generator.get_state()
        try:
            self._refresh_weight_caches()
            if graph is None:
                graph = self.graphs[key] = CapturedGraph(self, function, arguments)
            self.replay_count += 1
            return graph.replay(leaves)
        finally:
            self.generator.set_state(generator_state)

    @contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        gc_was_enabled = gc.isenabled()
        gc.disable()  # freeing another graph would invalidate the capture
        try:  # thread_local, since the data loader pins memory in another thread
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                yield
        finally:
            if gc_was_enabled:
                gc.enable()

    def _refresh_weight_caches(self) -> None:
        versions = [get_version(tensor) for tensor in self.frozen]
        if versions != self.frozen_versions:
            for layer in self.module.modules():
                if isinstance(layer, CachingModule):
                    layer.weight_cache.refresh(layer)
            self.frozen_versions = versions


def _get_signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    return Generator if isinstance(leaf, Generator) else leaf


class _FunctionModule(nn.Module):
    """Exposes a function of a module's tensors as `forward`, which is all that `functional_call` can call."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class CapturedGraph:
    """The forward and backward graphs of one function call, with their static inputs and outputs."""

    def __init__(self, cache: CudaGraphCache, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.cache = weakref.proxy(cache)  # a reference cycle would keep the memory pool alive
        leaves, input_structure = tree_flatten(arguments)
        self.inputs = [self._create_static_input(leaf) for leaf in leaves]
        # Autograd ties the parameters themselves to the main stream and to DDP's hooks.
        aliases = {
            f"module.{name}": value.detach().requires_grad_() for name, value in cache.trainable.items()
        }
        wrapper = _FunctionModule(cache.module, function)

        def run_forward() -> None:
            result = functional_call(wrapper, aliases, tree_unflatten(self.inputs, input_structure))
            self.outputs, self.output_structure = tree_flatten(result)
            self.differentiable = [index for index, output in enumerate(self.outputs) if output.requires_grad]

        def run_backward() -> None:
            outputs = [self.outputs[index] for index in self.differentiable]
            gradients = torch.autograd.grad(
                outputs, list(aliases.values()), self.grad_outputs, materialize_grads=True
            )
            copy_tensors_(cache.static_gradients, gradients)

        # Warm up, since libraries allocate workspaces and select kernels on a stream's first use.
        cache.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(cache.stream):
            run_forward()
            self.grad_outputs = [torch.zeros_like(self.outputs[index]) for index in self.differentiable]
            if self.differentiable:
                run_backward()
        self.forward_graph = torch.cuda.CUDAGraph()
        self.backward_graph = torch.cuda.CUDAGraph()
        with cache.capture(self.forward_graph):
            run_forward()
        if self.differentiable:
            with cache.capture(self.backward_graph):
                run_backward()
        self.outputs = [output.detach() for output in self.outputs]

    def _create_static_input(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return self.cache.generator if isinstance(leaf, Generator) else leaf

    def replay(self, leaves: Sequence[Any]) -> Any:
        for static_input, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static_input.copy_(leaf)
            elif isinstance(leaf, Generator):
                static_input.set_state(leaf.get_state())
        self.forward_graph.replay()
        for static_input, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(leaf, Generator):
                leaf.set_state(static_input.get_state())
        parameters = self.cache.trainable.values() if self.differentiable else ()
        return tree_unflatten(_GraphOutputs.apply(self, *parameters), self.output_structure)


class _GraphOutputs(torch.autograd.Function):
    """Copies of a graph's static outputs, whose backward pass replays the backward graph."""

    @staticmethod
    def forward(ctx: Any, graph: CapturedGraph, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.replay_count = graph.cache.replay_count
        outputs = [output.clone() for output in graph.outputs]
        constants = [output for index, output in enumerate(outputs) if index not in graph.differentiable]
        ctx.mark_non_differentiable(*constants)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        if ctx.replay_count != graph.cache.replay_count:
            raise RuntimeError(
                "With gpu_shortcuts, a detector's losses must be differentiated once, before its next call."
            )
        graph.cache.replay_count += 1
        copy_tensors_(graph.grad_outputs, [grad_outputs[index] for index in graph.differentiable])
        graph.backward_graph.replay()
        return None, *clone_tensors(graph.cache.static_gradients)
