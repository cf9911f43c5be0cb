"""Terminal messages and progress bars. Markup is disabled, so file and class names print literally."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from tqdm import tqdm

Item = TypeVar("Item")

MAX_LISTED_CLASSES = 20  # in a message

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_message(message: str) -> None:
    printable = message.encode(console.encoding, "backslashreplace").decode(console.encoding)
    with tqdm.external_write_mode():
        console.print(printable)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_class_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_LISTED_CLASSES]) or "none"
    return text if len(names) <= MAX_LISTED_CLASSES else f"{text} and {len(names) - MAX_LISTED_CLASSES} more"


def create_progress_bar(
    label: str, total: int | None, initial: int = 0, unit: str = "image", enabled: bool = True
) -> tqdm:
    """If the output is not a terminal, the bar is redrawn only every 30 seconds."""
    interval = 0.2 if console.is_terminal else 30
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        unit=unit,
        leave=False,
        disable=console.quiet or not enabled,
        mininterval=interval,
        maxinterval=max(interval, 10),
        delay=1,
        dynamic_ncols=True,
    )


def track_progress(
    items: Iterable[Item], label: str, total: int | None, enabled: bool = True
) -> Iterator[Item]:
    with create_progress_bar(label, total, enabled=enabled) as bar:
        for item in items:
            yield item
            bar.update()
