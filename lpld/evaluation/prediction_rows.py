"""Parsing and validation of a predictions file, as far as it needs no dataset."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import FailFast, StrictFloat, StrictInt, StrictStr, TypeAdapter, ValidationError
from pydantic_core import from_json

from lpld.data.domain import pause_garbage_collection
from lpld.evaluation.voc import FloatArray, IndexArray
from lpld.utils.errors import LpldError

ROW_FORMAT_HINT = (
    'Write a list of rows like {"file_name": "a.jpg", "category": "car", "bbox": [x, y, w, h], "score": 0.9}.'
)
BOX_FORMAT_HINT = "Write each bbox as [x, y, width, height], in pixels of the original image."
MIN_SUBPROCESS_BYTES = 10 * 2**20  # a smaller file is parsed faster than a process starts
MAX_FILE_BYTES = 2 * 10**9  # parsing takes several times the file's size in memory


class KeyColumn(NamedTuple):
    """Each row's name, or its id if it has no name, in dictionary encoding."""

    path: Path
    name_field: str
    id_field: str
    unique_keys: list[str | int]
    codes: IndexArray  # per row, an index into `unique_keys`

    def resolve(self, get_index: Callable[[str | int], int]) -> IndexArray:
        """`get_index` of each row's key. A LookupError is reported with the key's first row."""
        indices = np.empty(len(self.unique_keys), np.int64)
        for code, key in enumerate(self.unique_keys):
            try:
                indices[code] = get_index(key)
            except LookupError as error:
                field = self.name_field if isinstance(key, str) else self.id_field
                first_row = int((self.codes == code).argmax())
                raise _create_row_error(self.path, first_row, f"{field} {key!r} {error}") from None
        return indices[self.codes]


class PredictionRows(NamedTuple):
    path: Path
    images: KeyColumn
    classes: KeyColumn
    boxes: FloatArray  # x, y, width, height
    scores: FloatArray


@pause_garbage_collection()
def read_rows(path: Path) -> PredictionRows:
    """Validate by column, which is several times faster than by row."""
    rows = _parse_json_rows(path)
    images = _read_key_column(path, rows, "file_name", "image_id")
    classes = _read_key_column(path, rows, "category", "category_id")
    box_type = tuple[StrictFloat, StrictFloat, StrictFloat, StrictFloat]
    box_values = _validate_column(path, [row.get("bbox") for row in rows], box_type, "bbox")
    boxes = np.fromiter(chain.from_iterable(box_values), float, 4 * len(rows)).reshape(-1, 4)
    scores = np.array(_validate_column(path, [row.get("score") for row in rows], StrictFloat, "score"), float)

    limit = np.finfo(np.float32).max / 2  # x + width must fit in fp32
    for is_valid, message in (
        (abs(scores) < limit, "score is not a finite number. Remove the row, or fix its producer."),
        (abs(boxes) < limit, "bbox is not finite. Remove the row, or fix its producer."),
        (boxes[:, 2:] >= 0, f"bbox has a negative size. {BOX_FORMAT_HINT}"),
    ):
        if not is_valid.all():
            raise _create_row_error(path, int(np.argwhere(~is_valid)[0, 0]), message)
    return PredictionRows(path, images, classes, boxes, scores)


@contextmanager
def read_rows_in_background(path: Path) -> Iterator[Callable[[], PredictionRows]]:
    """Yield a function that returns the rows. A large file is parsed in a subprocess meanwhile."""
    if path.is_file() and path.stat().st_size > MIN_SUBPROCESS_BYTES:
        with ProcessPoolExecutor(1) as pool:
            yield pool.submit(read_rows, path).result
    else:
        yield partial(read_rows, path)


def _parse_json_rows(path: Path) -> list[dict[str, Any]]:
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise LpldError(
                f"{path}: has {size / 1e9:.1f} GB, and the limit is {MAX_FILE_BYTES / 1e9:g} GB. "
                "Keep only the test split's rows and the 100 highest scores per image, or evaluate weights=."
            )
        rows = from_json(path.read_bytes().removeprefix(BOM_UTF8))
    except OSError as error:
        raise LpldError(f"{path}: cannot be read ({error.strerror}). Check predictions=.") from error
    except ValueError as error:
        raise LpldError(f"{path}: is not JSON in UTF-8 ({error}). {ROW_FORMAT_HINT}") from error
    if not isinstance(rows, list):
        raise LpldError(f"{path}: holds no list of detections. {ROW_FORMAT_HINT}")
    if set(map(type, rows)) - {dict}:
        row_index = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise _create_row_error(path, row_index, f"is not an object. {ROW_FORMAT_HINT}")
    return rows


def _read_key_column(path: Path, rows: list[dict[str, Any]], name_field: str, id_field: str) -> KeyColumn:
    keys = _validate_column(path, [row.get(name_field) for row in rows], StrictStr | None, name_field)
    if None in keys:
        # The id of a row that has a name is not read, so it may have any type.
        ids = [row.get(id_field) if key is None else 0 for row, key in zip(rows, keys, strict=True)]
        ids = _validate_column(path, ids, StrictInt, f"it has no {name_field}, and its {id_field}")
        keys = [row_id if key is None else key for key, row_id in zip(keys, ids, strict=True)]
    code_by_key = {key: code for code, key in enumerate(dict.fromkeys(keys))}
    codes = np.fromiter(map(code_by_key.__getitem__, keys), np.int64, len(keys))
    return KeyColumn(path, name_field, id_field, list(code_by_key), codes)


def _validate_column(path: Path, values: list[Any], value_type: Any, subject: str) -> list[Any]:
    try:
        return TypeAdapter(Annotated[list[value_type], FailFast()]).validate_python(values)
    except ValidationError as error:
        row_index = int(error.errors()[0]["loc"][0])
        problem = "missing" if values[row_index] is None else f"malformed: {values[row_index]!r:.80}"
        raise _create_row_error(path, row_index, f"{subject} is {problem}. {ROW_FORMAT_HINT}") from None


def _create_row_error(path: Path, row_index: int, message: str) -> LpldError:
    return LpldError(f"{path}, row {row_index + 1}: {message}")
