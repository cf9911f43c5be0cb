"""Reads the headers of many images, in worker processes if there are enough of them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from lpld.data.images import ImageHeader, read_header
from lpld.utils.errors import LpldError, capture_error

MIN_IMAGES_FOR_PROCESSES = 10_000
MAX_PROCESSES = 4
IMAGES_PER_TASK = 500


@contextmanager
def prefetch_headers(images: Sequence[Path]) -> Iterator[Iterator[ImageHeader | LpldError]]:
    """Yield an iterator over the headers, in order. Workers read ahead while the caller parses labels."""
    file_names = map(str, images)  # strings are far cheaper to pickle than Path objects
    process_count = min(MAX_PROCESSES, (os.cpu_count() or 1) - 1)
    if len(images) < MIN_IMAGES_FOR_PROCESSES or not process_count:
        yield map(_try_read_header, file_names)
        return
    pool = ProcessPoolExecutor(process_count)
    try:
        yield pool.map(_try_read_header, file_names, chunksize=IMAGES_PER_TASK)
    finally:
        pool.shutdown(cancel_futures=True)


def _try_read_header(file_name: str) -> ImageHeader | LpldError:
    return capture_error(read_header, Path(file_name))
