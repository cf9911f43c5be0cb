"""Reading of `weights_config=` for the adapters in which it holds a library's keyword arguments."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, create_model

from lpld.config.validation import validate_config
from lpld.data.text import read_yaml
from lpld.utils.errors import LpldError


def read_arguments(path: Path, *schemas: type[BaseModel]) -> dict[str, Any]:
    """The values that the YAML or JSON file `path` sets, validated against the fields of `schemas`."""
    schema = create_model("Arguments", __base__=schemas)
    stated = read_yaml(path)
    if unknown := sorted(stated.keys() - schema.model_fields.keys()):
        raise LpldError(
            f"{path}: {unknown[0]} is not a supported setting. "
            f"For these weights, weights_config= may set {', '.join(schema.model_fields)}."
        )
    try:
        return validate_config(schema, stated).model_dump(mode="json", exclude_unset=True)
    except LpldError as error:
        raise LpldError(f"{path}: {error}. Correct the file.") from None
