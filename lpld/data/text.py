"""Reads text, JSON and YAML files within size limits. Errors name the file and the line."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from lpld.utils.errors import LpldError

MEGABYTE = 2**20
MAX_YAML_BYTES = MEGABYTE
MAX_LABEL_BYTES = 16 * MEGABYTE  # the labels of one image
MAX_LIST_BYTES = 256 * MEGABYTE
MAX_DOCUMENT_BYTES = 4096 * MEGABYTE  # the training labels of BDD100K and COCO are under 1.5 GB
MAX_NESTING_DEPTH = 100  # enforced for XML; the JSON and YAML parsers fail at a greater depth
MAX_NUMBER = 1e9
HEAD_BYTES = 16_384

TRUE_STRINGS = ("1", "1.0", "true", "yes")
FALSE_STRINGS = ("0", "0.0", "false", "no", "", "unspecified")


def create_parse_error(
    path: Path, line: int | None, cause: str, remedy: str = "Correct the file."
) -> LpldError:
    location = f"{path}, line {line}" if line else path
    return LpldError(f"{location}: {cause}. {remedy}")


def create_nesting_error(path: Path) -> LpldError:
    cause = f"is nested more than {MAX_NESTING_DEPTH} levels deep"
    return create_parse_error(path, None, cause, "Check that it is the right file.")


def _create_io_error(path: Path, error: OSError) -> LpldError:
    remedy = "Check the path and its permissions."
    return create_parse_error(path, None, f"cannot be read ({error.strerror})", remedy)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > max_bytes:
                cause = f"is larger than the limit of {max_bytes // MEGABYTE:,} MB for such a file"
                raise create_parse_error(path, None, cause, "Check that it is the right file, or split it.")
            return file.readall()
    except OSError as error:
        raise _create_io_error(path, error) from error


def read_head(path: Path) -> str:
    """Read the first HEAD_BYTES, to identify the format. Undecodable bytes and NULs are dropped."""
    try:
        with path.open("rb") as file:
            text = file.read(HEAD_BYTES).decode("utf-8-sig", errors="ignore")
    except OSError as error:
        raise _create_io_error(path, error) from error
    return "\n".join(text.replace("\0", "").splitlines())


def read_text(path: Path, max_bytes: int) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise create_parse_error(path, line, "is not UTF-8 text", "Save the file as UTF-8.") from error


def read_lines(path: Path, max_bytes: int = MAX_LIST_BYTES) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and the stripped text of each non-blank line."""
    for line, text in enumerate(read_text(path, max_bytes).splitlines(), 1):
        if "\0" in text:
            raise create_parse_error(path, line, "is not UTF-8 text", "Save the file as UTF-8.")
        if stripped := text.strip():
            yield line, stripped


def read_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(read_text(path, MAX_DOCUMENT_BYTES), object_hook=object_hook)
    except ValueError as error:
        cause = f"is not valid JSON ({getattr(error, 'msg', error)})"
        line = getattr(error, "lineno", None)
        raise create_parse_error(path, line, cause, "Export the labels again.") from error
    except RecursionError as error:
        raise create_nesting_error(path) from error


class _UniqueKeyLoader(yaml.BaseLoader):
    """Rejects a duplicate key, of which PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        keys = set()
        for key, _ in node.value:
            if key.value in keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value} occurs twice", problem_mark=key.start_mark)
            keys.add(key.value)
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a mapping, with lower-case keys. Scalars stay strings, so `no` and `007` are valid names."""
    try:
        content = yaml.load(read_text(path, MAX_YAML_BYTES), _UniqueKeyLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"is not valid YAML ({getattr(error, 'problem', None) or 'a control character'})"
        raise create_parse_error(path, mark.line + 1 if mark else None, cause) from error
    except RecursionError as error:
        raise create_nesting_error(path) from error
    if not isinstance(content, dict):
        raise create_parse_error(path, None, "holds no `key: value` lines")
    return {key.lower(): value for key, value in content.items() if value not in ("", "null", "~")}


def parse_number(value: Any) -> float:
    """Return a finite number, or raise a ValueError that quotes `value`."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < MAX_NUMBER:
        raise ValueError(f"{value!r:.40} is not a number such as 12 or 0.5")
    return number


def parse_numbers(values: Sequence[Any]) -> list[float]:
    """`parse_number` for each value, with a fast path for valid input."""
    try:
        numbers = list(map(float, values))
        if math.hypot(*numbers) < MAX_NUMBER:
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    return list(map(parse_number, values))


def parse_bool(value: Any) -> bool:
    if not value:
        return False
    text = str(value).strip().lower()
    if text not in TRUE_STRINGS and text not in FALSE_STRINGS:
        raise ValueError(f"{value!r:.40} is neither 0 nor 1")
    return text in TRUE_STRINGS
