"""The Ultralytics dataset YAML: `path`, the location of each split, and `names`."""

# ruff: noqa: PTH111  # unlike pathlib, os.path does not raise on an invalid path

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from lpld.data.classes import YAML_SUFFIXES
from lpld.data.discovery.roles import ROLES
from lpld.data.text import create_parse_error, read_head, read_yaml
from lpld.utils.errors import LpldError

NAMES_KEY = re.compile(r"""^\s*["']?names["']?\s*:""", re.IGNORECASE | re.MULTILINE)
SPLIT_KEY = re.compile(rf"""^["']?({"|".join(ROLES)})["']?\s*:""", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class DatasetYaml:
    path: Path
    root: Path  # the directory that holds the data
    locations: dict[str, list[Path]]  # for each split, its image directories and list files
    notes: list[str]


def has_class_names(file: Path) -> bool:
    """Whether `file` is a YAML file with a `names` key. It need not be valid."""
    return file.suffix.lower() in YAML_SUFFIXES and bool(NAMES_KEY.search(read_head(file)))


def find_dataset_yaml(files: Iterable[Path], root: Path) -> Path | None:
    """Return the topmost `data.yaml`, or else the only dataset YAML in `root`, if it defines splits."""
    candidates = [
        file
        for file in files
        if file.suffix.lower() in YAML_SUFFIXES
        and (file.stem.lower() == "data" or (file.parent == root and has_class_names(file)))
        and SPLIT_KEY.search(read_head(file))
    ]
    ranks = {file: (len(file.parts), file.stem.lower() != "data") for file in candidates}
    best = [file for file in candidates if ranks[file] == min(ranks.values())]
    if len({(file.parent, read_head(file)) for file in best}) > 1:
        raise LpldError(
            f"Both {best[0]} and {best[1]} define a dataset. Give the path of one of these files."
        )
    return best[0] if best else None


def read_dataset_yaml(path: Path, is_named: bool) -> DatasetYaml:
    """Locate the splits.

    Args:
        is_named: Whether the user named this file. If they named its directory instead, that directory
            takes precedence over a `path` that leaves it, because a copied dataset keeps a stale `path`.
    """
    content = read_yaml(path)
    entries = {
        key: value if isinstance(value, list) else [value] for key, value in content.items() if key in ROLES
    }
    for key, values in {"path": [content.get("path", ".")], **entries}.items():
        if not all(isinstance(value, str) and "\0" not in value for value in values):
            raise create_parse_error(path, None, f"`{key}` is not a path")

    notes = []
    declared_base = _find_base(path, content.get("path", "."), is_named)
    if declared_base is None:
        notes.append(
            f"{path.name} has `path: {content['path']}`, which does not exist; the file's directory is used"
        )
    base = declared_base or path.parent
    is_inside = base.resolve().is_relative_to(path.parent.resolve())
    bases = [base] if is_named or is_inside else [path.parent, base]

    locations: dict[str, list[Path]] = {}
    for key, values in entries.items():
        for value in values:
            if location := _locate_entry(path, value, bases, is_named):
                locations.setdefault(ROLES[key], []).append(location)
            else:
                notes.append(f"{path.name} has `{key}: {value}`, which does not exist")
    if is_named and entries and not locations:
        raise create_parse_error(
            path, None, f"none of its splits exists in {base}", "Correct `path`, or the splits."
        )
    return DatasetYaml(path, _find_root(base, locations.values()), locations, notes)


def _find_base(path: Path, value: str, is_named: bool) -> Path | None:
    """Resolve `path:` from the file's directory, or else, like Ultralytics, from the working directory."""
    written = os.path.expanduser(PureWindowsPath(value).as_posix())
    candidates = [_join_paths(path.parent, written)]
    if PureWindowsPath(value).name == path.parent.resolve().name:  # `path: coco8` inside coco8/
        candidates.append(path.parent)
    if is_named:
        candidates.append(_join_paths(Path.cwd(), written))
    return next(filter(os.path.isdir, candidates), None)


def _locate_entry(path: Path, entry: str, bases: Sequence[Path], is_named: bool) -> Path | None:
    """Try `entry` as written and without its leading components: Roboflow adds `../`, and copies move."""
    written = PureWindowsPath(entry)
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    suffixes = [bases[0].joinpath(*parts[start:]) for start in range(len(parts))]
    literal = [_join_paths(base, os.path.expanduser(written.as_posix())) for base in bases]
    existing = list(filter(os.path.exists, [*suffixes[:1], *literal, *suffixes[1:]]))
    if not existing:
        return None
    is_external = written.anchor and not existing[0].resolve().is_relative_to(bases[0].resolve())
    if is_external and not is_named and not existing[0].samefile(existing[-1]):
        cause = f"it names {entry}, but the file's directory has {existing[-1]}"
        raise create_parse_error(path, None, cause, "Write the path relative to this file.")
    return existing[0]


def _find_root(base: Path, locations: Iterable[Sequence[Path]]) -> Path:
    """Return `base`, or if the splits are elsewhere, the directory above their images and labels."""
    paths = [path for split_paths in locations for path in split_paths]
    if not paths or any(path.is_relative_to(base) for path in paths):
        return base
    directory = paths[0] if paths[0].is_dir() else paths[0].parent
    return next(
        (parent.parent for parent in (directory, directory.parent) if parent.name == "images"), directory
    )


def _join_paths(base: Path, path: str) -> Path:
    return Path(os.path.normpath(base / path))
