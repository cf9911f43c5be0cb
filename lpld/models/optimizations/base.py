"""The base class of the modules that replace a reference module in place."""

from torch import nn


class OptimizedModule(nn.Module):
    """An instance is made by assigning `__class__`, so it keeps the state of the reference module."""

    reference_class: type[nn.Module]

    def prepare(self) -> None:
        """Runs in place of `__init__`. The module may already have had another optimized class."""
