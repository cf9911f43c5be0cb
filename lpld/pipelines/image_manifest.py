"""images.json: the checksums of the images that a run adapts to, which a resumed run verifies."""

import json
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from lpld.utils.console import print_message, track_progress
from lpld.utils.errors import ImageReadError, LpldError
from lpld.utils.files import write_json


class ImageManifest:
    """Maps each image's path below `root` to its CRC-32, or to null if the image could not be decoded."""

    def __init__(self, path: Path, root: Path) -> None:
        self.path = path
        self.root = root

    def verify_images(self, images: Sequence[Path]) -> list[Path]:
        """Record `images`, or compare them with the record. Returns the images in the recorded order.

        An unreadable image may have been replaced or removed. If removed, another one fills its index, so
        that all others keep their steps and augmentations.
        """
        paths = {os.path.relpath(image, self.root): image for image in images}
        with ThreadPoolExecutor() as pool:
            checksums = pool.map(lambda image: zlib.crc32(image.read_bytes()), images)
            actual = dict(zip(paths, track_progress(checksums, "Hashing images", len(images)), strict=True))
        if not self.path.exists():
            write_json(self.path, actual)
            return list(images)
        expected = self._read_checksums()
        for name in expected | actual:
            if name not in expected or expected[name] not in (None, actual.get(name)):
                raise LpldError(
                    f"{self.path.parent}: the training data changed since the run began, at {name}. "
                    "Restore it, or start a new run."
                )
            if name not in actual:
                print_message(f"The unreadable image {name} was removed. The run continues without it.")
        return [paths.get(name, images[index % len(images)]) for index, name in enumerate(expected)]

    @contextmanager
    def record_unreadable_image(self) -> Iterator[None]:
        """Allow the image of an ImageReadError to change, since the error asks the user to change it."""
        try:
            yield
        except ImageReadError as error:
            checksums = self._read_checksums()
            if (name := os.path.relpath(error.path, self.root)) in checksums:
                write_json(self.path, checksums | {name: None})
            raise ImageReadError(
                f"{error} Then continue with resume={self.path.parent}", error.path
            ) from error

    def _read_checksums(self) -> dict[str, int | None]:
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise LpldError(f"{self.path}: is damaged. Restore it from a copy, or delete it.") from error
