"""Directory listings without hidden files and without the outputs of lpld itself."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path

from lpld.data.text import MAX_LIST_BYTES, read_bytes
from lpld.utils.errors import LpldError
from lpld.utils.files import OUTPUT_MARKER

HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")

# Earlier releases wrote no OUTPUT_MARKER. Each key is a set of names that identifies one command's output.
UNMARKED_OUTPUTS = {
    ("run.json", "config.yaml"): ("analyses", "checkpoints", "metrics.csv", "predictions.json", "wandb"),
    ("report.html", "analyses"): ("analyses",),
    ("predictions.json", "drawn"): ("drawn", "predictions.json"),
    ("predictions.json", "results.json"): ("predictions.json", "results.json"),
    ("check.json",): (
        "check.json",
        "source-train.png",
        "source-test.png",
        "target-train.png",
        "target-test.png",
    ),
}
UNMARKED_EXPORT_FILES = frozenset({"detectron2.pth", "torchvision.pth", "model.onnx"})


def list_directory(directory: Path, is_root: bool = True) -> list[os.DirEntry[str]]:
    """Return the sorted entries that may be data. `is_root` marks the directory that the user named."""
    try:
        with os.scandir(directory) as iterator:
            entries = {entry.name: entry for entry in iterator}
    except OSError as error:
        raise LpldError(
            f"{directory}: cannot be listed ({error.strerror}). Check the path and its permissions."
        ) from error
    output_names = _get_output_names(directory, entries.keys(), is_root)
    names = [name for name in entries if not name.startswith(HIDDEN_PREFIXES) and name not in output_names]
    names.sort(key=lambda name: unicodedata.normalize("NFC", name))
    return [entries[name] for name in names]


def list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the sorted files below the directory `path`, following symlinks."""
    return [path] if path.is_file() else list(_walk_directory(path, frozenset()))


def _walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    resolved = directory.resolve()
    if resolved in ancestors:  # symlink cycle
        return
    for entry in list_directory(directory, is_root=not ancestors):
        if entry.is_dir():
            yield from _walk_directory(directory / entry.name, ancestors | {resolved})
        else:
            yield directory / entry.name


def _get_output_names(directory: Path, names: Collection[str], is_root: bool) -> set[str]:
    output_names: set[str] = set()
    if OUTPUT_MARKER in names:
        marker = read_bytes(directory / OUTPUT_MARKER, MAX_LIST_BYTES)
        output_names.update(map(os.fsdecode, marker.splitlines()))
    for signature, outputs in UNMARKED_OUTPUTS.items():
        if all(name in names for name in signature):
            output_names.update(outputs)
    # In the root, classes.txt may be the dataset's file: an export never overwrites it.
    if not is_root and any(name in names for name in UNMARKED_EXPORT_FILES):
        output_names.add("classes.txt")
    return output_names
