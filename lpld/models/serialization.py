"""Reading of other frameworks' weight files. Nothing that a file names is imported or executed."""

import codecs
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from numpy._core import multiarray, numeric
from safetensors.torch import load_file

from lpld.utils.errors import LpldError

FileFormat = Literal["safetensors", "torch_zip", "torch_legacy", "pickle"]

FORMAT_SIGNATURES: dict[FileFormat, bytes] = {
    "safetensors": rb".{4}\0{4}\{",  # the header's length in 8 bytes, then its JSON
    "torch_zip": rb"PK\x03\x04",
    "torch_legacy": rb"\x80\x02\x8a\x0al\xfc\x9c",
    "pickle": rb"\x80[\x02-\x05]",
}
USE_TRAINING_CHECKPOINT = "Adaptation needs trainable weights: give the checkpoint that it was exported from."
UNSUPPORTED_SIGNATURES = {
    rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x3a]": f"is an ONNX model. {USE_TRAINING_CHECKPOINT}",
    rb".{4}TFL3": f"is a TensorFlow Lite model. {USE_TRAINING_CHECKPOINT}",
    rb"\x89HDF": "is an HDF5 file, as Keras writes. Give a PyTorch detector that docs/weights.md lists.",
    rb"\x1f\x8b": "is a gzip archive. Extract it, and give the weights file.",
    rb"version https://git-lfs": "is a Git LFS pointer, not a weights file. Run `git lfs pull`.",
    rb"(?i)\s*<(!doctype|html)": "is a web page, not a weights file. Download the file with a browser.",
}
UNSUPPORTED_ZIP_MEMBERS = {
    "constants.pkl": f"is a TorchScript model. {USE_TRAINING_CHECKPOINT}",
    "archive_format": f"is a torch.export archive. {USE_TRAINING_CHECKPOINT}",
}
DAMAGED = "is not a weights file, or is truncated or damaged. Copy or download it again."
# torch.load stores items only in built-in dictionaries, so subclasses of dict are read as OrderedDict.
DICT_SUBCLASS = re.compile(r"(?i)(?!torch\.nn\.).*(dict|CfgNode|Munch|\.Box)")


class PickledObject(list[Any]):
    """An inert record of an object whose class is not imported. A list subclass's items are its items."""

    global_name: ClassVar[str]
    arguments: tuple[Any, ...] = ()  # of the constructor
    state: Any = None  # usually the object's __dict__

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __bool__(self) -> bool:
        return True


class _PickledDict:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


class _PickledArray(np.ndarray):
    """Pickles only name the array class. Calling it would interpret raw bytes as object pointers."""

    def __new__(cls, *arguments: object) -> Self:
        raise pickle.UnpicklingError("GLOBAL numpy.ndarray")


SAFE_GLOBALS: dict[str, Any] = {
    "numpy.ndarray": _PickledArray,
    "numpy.dtype": np.dtype,
    "_codecs.encode": codecs.encode,
    "collections.OrderedDict": OrderedDict,
}
for _package in ("numpy.core", "numpy._core"):  # NumPy 1 and 2
    SAFE_GLOBALS[f"{_package}.multiarray._reconstruct"] = multiarray._reconstruct
    SAFE_GLOBALS[f"{_package}.multiarray.scalar"] = multiarray.scalar
    SAFE_GLOBALS[f"{_package}.numeric._frombuffer"] = numeric._frombuffer  # type: ignore[attr-defined]
NUMPY_DTYPES = [type(np.dtype(code)) for code in "?bBhHiIqQlLefdUO"]
# The globals of a file in torch's legacy format cannot be listed in advance.
LEGACY_PLACEHOLDERS = ("argparse.Namespace", "pathlib.PosixPath", "pathlib._local.PosixPath")


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        global_name = f"{module}.{name}"
        if global_name not in SAFE_GLOBALS:
            raise pickle.UnpicklingError(f"GLOBAL {global_name}")  # the wording of torch.load
        return SAFE_GLOBALS[global_name]


def detect_file_format(path: Path) -> FileFormat:
    """Recognise a weights file by its content. The error for any other file says what it is."""
    try:
        with path.open("rb") as file:
            header = file.read(64)
    except OSError as error:
        raise LpldError(
            f"{path}: cannot be read ({error.strerror}). Give a weights file, a model's or a finished "
            "run's directory, or hf://OWNER/NAME."
        ) from error
    for file_format, signature in FORMAT_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            if file_format == "torch_zip":
                _check_zip_members(path)
            return file_format
    for signature, message in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            raise LpldError(f"{path}: {message}")
    raise LpldError(f"{path}: {DAMAGED}")


def _check_zip_members(path: Path) -> None:
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        members = {name.rpartition("/")[2] for name in archive.namelist()}
    for member, message in UNSUPPORTED_ZIP_MEMBERS.items():
        if member in members:
            raise LpldError(f"{path}: {message}")
    if "data.pkl" not in members:
        raise LpldError(f"{path}: is a zip archive, not a checkpoint. Extract it, and give the weights file.")


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged pickle can raise anything
        if match := re.search(r"GLOBAL ([\w.]+)", str(error)):
            cause = f"holds a Python object ({match[1]}), and loading that could run code"
        elif re.search(r"Unsupported operand 149|Can only |unrecognized function", str(error)):
            cause = "uses a pickle protocol or an object that torch.load(weights_only=True) does not support"
        else:
            raise LpldError(f"{path}: {DAMAGED}") from error
        raise LpldError(
            f"{path}: {cause}. Where the model was trained, save its tensors alone: "
            "torch.save(model.state_dict(), FILE)."
        ) from None


def list_pickled_globals(path: Path) -> list[str]:
    """The classes and functions that a `torch.save` archive names, apart from tensors and containers."""
    if not zipfile.is_zipfile(path):
        return []
    with _translate_errors(path):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def _create_placeholder(global_name: str) -> type:
    base = _PickledDict if DICT_SUBCLASS.fullmatch(global_name) else PickledObject
    return type(base.__name__, (base,), {"global_name": global_name})


def load_torch_file(path: Path, extra_globals: Mapping[str, Any] | None = None) -> Any:
    """Read a `torch.save` file. An object of any class outside `extra_globals` becomes a `PickledObject`."""
    names = {*LEGACY_PLACEHOLDERS, *list_pickled_globals(path)}
    allowed = {name: _create_placeholder(name) for name in names} | SAFE_GLOBALS | dict(extra_globals or {})
    entries: list[Any] = [*NUMPY_DTYPES, *((value, name) for name, value in allowed.items())]
    with _translate_errors(path), path.open("rb") as file, torch.serialization.safe_globals(entries):
        return torch.load(file, map_location="cpu", weights_only=True)


def load_weights_file(path: Path) -> Any:
    """The content of a safetensors file, a `torch.save` file, or a pickle of NumPy arrays."""
    file_format = detect_file_format(path)
    if file_format in ("torch_zip", "torch_legacy"):
        return load_torch_file(path)
    with _translate_errors(path):
        if file_format == "safetensors":
            return load_file(path)
        with path.open("rb") as file:
            return _RestrictedUnpickler(file, encoding="latin1").load()


def serialize_with_torch(content: object) -> bytes:
    buffer = BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()
