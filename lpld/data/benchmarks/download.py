"""Resumable downloads, and unpacking that cannot write outside the destination."""

import hashlib
import shutil
import tarfile
import zipfile
import zlib
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from lpld.utils.console import create_progress_bar
from lpld.utils.errors import LpldError

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 2**20


class InvalidArchiveError(LpldError):
    """The downloaded bytes are wrong, so resuming from them cannot succeed."""


def download_file(url: str, path: Path) -> None:
    """Download `url` to `path`, continuing after the bytes that `path` already holds."""
    offset = path.stat().st_size if path.exists() else 0
    request = Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
    try:
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:  # the server sends the whole file
                offset = 0
            total = None if response.length is None else offset + response.length
            megabytes = None if total is None else total // CHUNK_BYTES
            progress = create_progress_bar(path.name, megabytes, offset // CHUNK_BYTES, "MB")
            with path.open("ab" if offset else "wb") as file, progress:
                while chunk := response.read(CHUNK_BYTES):
                    file.write(chunk)
                    progress.update()
        if total is not None and path.stat().st_size < total:
            raise ConnectionError(f"the connection closed after {path.stat().st_size:,} of {total:,} bytes")
    except (OSError, HTTPException) as error:
        if (
            offset
            and isinstance(error, HTTPError)
            and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        ):
            return  # the file was complete already
        raise LpldError(
            f"{url}: cannot be downloaded ({error}). Run the command again to resume, or set mirror=URL."
        ) from error


def verify_md5(path: Path, expected: str) -> None:
    with path.open("rb") as file:
        actual = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if actual != expected:
        raise InvalidArchiveError(f"its MD5 is {actual}, not {expected}")


def unpack_directory(path: Path, member: str, destination: Path) -> None:
    """Move the archive's directory `member` to `destination`, which appears only when it is complete."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".unpack.", dir=destination.parent) as temporary_directory:
        root = Path(temporary_directory)
        try:
            if path.suffix == ".zip":
                _extract_zip(path, root)
            else:
                _extract_tar(path, root)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise InvalidArchiveError(f"it cannot be unpacked: {str(error).splitlines()[0]}") from error
        if not (root / member).is_dir():
            raise InvalidArchiveError(f"it has no directory {member}")
        (root / member).rename(destination)


def _extract_zip(path: Path, root: Path) -> None:
    with zipfile.ZipFile(path) as archive:  # it creates no links, and removes `..` from names
        _check_free_space(root, sum(info.file_size for info in archive.infolist()))
        archive.extractall(root)


def _extract_tar(path: Path, root: Path) -> None:
    with tarfile.open(path) as archive:
        members = archive.getmembers()
        for info in members:
            if not info.isfile() and not info.isdir():
                raise tarfile.TarError(f"{info.name} is a link or a device")
        _check_free_space(root, sum(info.size for info in members))
        archive.extractall(root, filter="data")


def _check_free_space(directory: Path, required_bytes: int) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise LpldError(
            f"{directory.parent}: unpacking needs {required_bytes // CHUNK_BYTES:,} MB, and "
            f"{free_bytes // CHUNK_BYTES:,} MB are free. Free some disk space and run the command again."
        )
