"""The errors that are shown to users without a traceback."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class LpldError(Exception):
    """Invalid input or configuration. The message names the file, the cause and the remedy."""

    def __str__(self) -> str:
        return str(self.args[0])  # subclasses keep further arguments in `args`, so that they can be pickled


class ImageReadError(LpldError):
    def __init__(self, message: str, path: Path) -> None:
        super().__init__(message, path)
        self.path = path


class Interrupted(LpldError):
    """A signal stopped the job after it saved a checkpoint."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.signal = signal


def capture_error(function: Callable[[Key], Item], key: Key) -> Item | LpldError:
    """Return an LpldError as a value, to skip the item or to pass the error between processes unwrapped."""
    try:
        return function(key)
    except LpldError as error:
        return error
