"""A cache of the tensors that a layer computes from its frozen parameters and buffers."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lpld.models.optimizations.base import OptimizedModule
from lpld.models.optimizations.torch_internals import get_version

TensorPair = tuple[Tensor, Tensor]
Compute = Callable[..., TensorPair]


class _Entry:
    def __init__(self, sources: Sequence[Tensor], values: TensorPair) -> None:
        self.sources = sources
        self.addresses = [source.data_ptr() for source in sources]
        self.versions = [get_version(source) for source in sources]
        self.values = values


class WeightCache:
    """Entries follow in-place changes of their sources in place, since CUDA graphs hold their addresses."""

    def __init__(self) -> None:
        self._is_enabled = True
        self._entries: dict[tuple[Compute, tuple[Hashable, ...]], _Entry] = {}

    def get(
        self, layer: nn.Module, sources: Sequence[Tensor], compute: Compute, *arguments: Hashable
    ) -> TensorPair:
        """`compute(layer, *arguments)`, cached unless one of the `sources` that it reads is trainable."""
        if not self.can_cache(sources):
            return compute(layer, *arguments)
        entry = self._entries.get((compute, arguments))
        if entry is None or entry.addresses != [source.data_ptr() for source in sources]:
            with torch.inference_mode(False):  # a later training step may save the values for backward
                entry = self._entries[compute, arguments] = _Entry(sources, compute(layer, *arguments))
        else:
            self._update_entry(entry, sources, layer, compute, arguments)
        return entry.values

    def can_cache(self, sources: Sequence[Tensor]) -> bool:
        # A fused optimizer does not increment the versions of the parameters that it updates.
        is_trainable = any(source.requires_grad for source in sources)
        return not torch.compiler.is_compiling() and self._is_enabled and not is_trainable

    def refresh(self, layer: nn.Module) -> None:
        """Update every entry whose sources have changed in place."""
        for (compute, arguments), entry in self._entries.items():
            self._update_entry(entry, entry.sources, layer, compute, arguments)

    def set_enabled(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        if not is_enabled:
            self.clear()

    def clear(self) -> None:
        self._entries.clear()

    @staticmethod
    def _update_entry(
        entry: _Entry, sources: Sequence[Tensor], layer: nn.Module, compute: Compute, arguments: Any
    ) -> None:
        versions = [get_version(source) for source in sources]
        if versions == entry.versions:
            return
        with torch.no_grad():
            for cached, value in zip(entry.values, compute(layer, *arguments), strict=True):
                if cached is not value:  # otherwise it is one of the sources
                    cached.copy_(value)
        entry.versions = versions


class CachingModule(OptimizedModule):
    """A layer with a channels-last `weight` and a cache of tensors that are computed from it."""

    weight: Any

    def prepare(self) -> None:
        self.weight_cache = WeightCache()
        self.weight.data = self.weight.data.to(memory_format=torch.channels_last)
