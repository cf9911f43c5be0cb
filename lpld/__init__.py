"""Source-free domain adaptation of object detectors. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lpld.api import (
        Ema,
        Guard,
        Hpl,
        Logger,
        Lpl,
        LpldError,
        Method,
        Model,
        Optimizer,
        Prediction,
        Run,
        Scores,
        adapt,
        evaluate,
        export,
        load,
        predict,
        save,
    )

__version__ = "0.1.0"
__all__ = [
    "Ema",
    "Guard",
    "Hpl",
    "Logger",
    "Lpl",
    "LpldError",
    "Method",
    "Model",
    "Optimizer",
    "Prediction",
    "Run",
    "Scores",
    "adapt",
    "evaluate",
    "export",
    "load",
    "predict",
    "save",
]


def __getattr__(name: str) -> Any:
    # On first use, since the command line must not wait for PyTorch. Submodules import as usual.
    if name in __all__:
        return getattr(import_module("lpld.api"), name)
    raise AttributeError(f"module 'lpld' has no attribute {name!r}")
