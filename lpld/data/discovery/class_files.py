"""Finds the class names of YOLO labels."""

from collections.abc import Sequence
from pathlib import Path

from lpld.data.classes import YAML_SUFFIXES, read_class_names
from lpld.data.discovery.dataset_yaml import has_class_names
from lpld.data.formats.yolo import YoloReader
from lpld.data.paths import count_common_prefix
from lpld.data.text import read_yaml
from lpld.utils.errors import LpldError

# In order of precedence, after YAML files: label directories often hold a stale classes.txt.
CLASS_FILE_ENDINGS = (".names", "classes.txt", "_darknet.labels", "labels.txt")


class ClassFileFinder:
    def __init__(self, files: Sequence[Path], dataset_yaml: Path | None) -> None:
        """`dataset_yaml` is the file that the user named or that defines the splits. It takes precedence."""
        self.dataset_yaml = dataset_yaml if dataset_yaml and has_class_names(dataset_yaml) else None
        self._precedence: dict[Path, int] = {}
        for file in files:
            name = file.name.lower()
            if name.endswith(CLASS_FILE_ENDINGS):
                self._precedence[file] = [name.endswith(ending) for ending in CLASS_FILE_ENDINGS].index(True)
            elif name.endswith(YAML_SUFFIXES) and has_class_names(file):
                self._precedence[file] = -2 if file.stem.lower() == "data" else -1
        self._names: dict[Path, tuple[str, ...]] = {}

    def create_reader(self, label_files: Sequence[Path]) -> YoloReader:
        """Return the reader for `label_files`, which are in one directory."""
        class_file = self.dataset_yaml or self._find_class_file(label_files[0].parent)
        content = read_yaml(class_file) if class_file.suffix.lower() in YAML_SUFFIXES else {}
        return YoloReader(
            label_files,
            self._read_names(class_file),
            has_keypoints="kpt_shape" in content,
            has_polygons=content.get("task") in ("segment", "obb"),
        )

    def _find_class_file(self, directory: Path) -> Path:
        """Prefer files in `directory` or above it by their kind, and other files by their distance."""
        if not self._precedence:
            raise LpldError(
                f"{directory}: its YOLO labels come without class names. "
                "Add a data.yaml with `names:`, or a classes.txt with one name per line."
            )
        ranks = {}
        for file, precedence in self._precedence.items():
            depth = count_common_prefix(file.parent.parts, directory.parts)
            is_above = depth == len(file.parent.parts)
            ranks[file] = (0, precedence, -depth) if is_above else (1, -depth, precedence)
        best_rank = min(ranks.values())
        best, *tied = [file for file, rank in ranks.items() if rank == best_rank]
        for other in tied:
            if self._read_names(other) != self._read_names(best):
                raise LpldError(
                    f"{directory}: both {best} and {other} could name its classes, and they differ. "
                    "Add a data.yaml with `names:` to that directory."
                )
        return best

    def _read_names(self, path: Path) -> tuple[str, ...]:
        if path not in self._names:
            self._names[path] = read_class_names(path)
        return self._names[path]
