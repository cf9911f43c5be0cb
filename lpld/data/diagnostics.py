"""Counts what was clipped, skipped or assumed while a split was read."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lpld.utils.errors import LpldError


class Diagnostics:
    """With `collect_errors`, as in `lpld check`, an error is recorded instead of raised."""

    def __init__(self, collect_errors: bool = False) -> None:
        self.collect_errors = collect_errors
        self.errors: list[str] = []
        self.files: dict[str, Counter[Path]] = defaultdict(Counter)  # for each note, its count per file

    def add_note(self, note: str, file: Path) -> None:
        self.files[note][file] += 1

    def add_error(self, error: LpldError) -> None:
        if not self.collect_errors:
            raise error
        self.errors.append(str(error))

    @contextmanager
    def handle_errors(self) -> Iterator[None]:
        try:
            yield
        except LpldError as error:
            self.add_error(error)

    def format_notes(self) -> list[str]:
        lines = []
        for note, counts in self.files.items():
            example = next(iter(counts)).name
            lines.append(f"{note}: {counts.total():,} ({'first: ' if len(counts) > 1 else ''}{example})")
        return lines
