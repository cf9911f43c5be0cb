"""Standard directories, and writing files atomically without overwriting a user's."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from lpld.utils.errors import LpldError

MODEL_FILE = "model.safetensors"  # the delivered model, in a run directory
OUTPUT_MARKER = ".lpld-output"  # lists, one per line, the entries of its directory that lpld wrote


def get_config_directory() -> Path:
    """Inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def get_cache_directory(name: str) -> Path:
    directory = Path(os.environ.get("LPLD_CACHE") or user_cache_path("lpld")).expanduser() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def check_no_overwrite(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        if (directory / name).exists():
            raise LpldError(
                f"{directory / name}: exists already and is not overwritten. Choose another out=DIR."
            )


def create_output_directory(directory: Path, names: Iterable[str] = ()) -> None:
    """Create `directory` for the new entries `names`, and mark them so that they are never read as data."""
    names = list(names)
    check_no_overwrite(directory, names)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if names:
            with (directory / OUTPUT_MARKER).open("a", encoding="utf-8") as marker:
                marker.writelines(f"{name}\n" for name in names)
    except OSError as error:
        raise LpldError(
            f"{directory}: cannot be created ({error.strerror}). Choose another out=DIR."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once it is completely on disk."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise LpldError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Free some disk space or choose another directory. Files saved earlier are intact."
        ) from error
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: object) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
    with write_atomically(path) as temporary:
        # A file name that is not UTF-8 holds surrogates. Their backslash form is a valid JSON escape.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_format_version(path: Path, version: int, max_version: int) -> None:
    if version > max_version:
        raise LpldError(
            f"{path}: has format version {version}, and this lpld reads up to {max_version}. Upgrade lpld."
        )
