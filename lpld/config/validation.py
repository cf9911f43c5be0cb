"""Validation of plain values as a config, with errors that name the keys as the user types them."""

from difflib import get_close_matches
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lpld.config.base import TargetConfig, UnknownKeyError
from lpld.utils.errors import LpldError

Config = TypeVar("Config", bound=BaseModel)


def validate_config(config_class: type[Config], values: dict[str, Any]) -> Config:
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        known_keys = _list_keys(config_class)
        problems: dict[str, dict[str, None]] = {}
        for details in error.errors():
            subject, message = _describe_error(details, known_keys)
            problems.setdefault(subject, {})[message] = None
        lines = [f"{subject}: {', or: '.join(messages)}" for subject, messages in problems.items()]
        raise LpldError("\n".join(lines)) from None


def _list_keys(config_class: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in config_class.model_fields.items():
        keys.append(prefix + (field.alias or name))
        for field_type in (field.annotation, *get_args(field.annotation)):
            if isinstance(field_type, type) and issubclass(field_type, BaseModel):
                keys += _list_keys(field_type, f"{prefix}{name}.")
    if issubclass(config_class, TargetConfig):
        keys += [prefix + name for names in config_class.builtin_targets.values() for name in names]
    return keys


def _describe_error(details: ErrorDetails, known_keys: list[str]) -> tuple[str, str]:
    """The key that is at fault, with its value if that helps, and the cause."""
    path = [str(part) for part in details["loc"]]
    value = details["input"]
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKeyError):
        return _describe_unknown_key([*path, str(cause)], None, known_keys)
    if details["type"] == "extra_forbidden":
        return _describe_unknown_key(path, value, known_keys)

    while path and ".".join(path) not in known_keys:  # a list index, or the branch of a union
        path.pop()
    key = ".".join(path) or "Settings"
    if details["type"] == "missing" or (value is None and len(path) == 1):
        return key, "needs a value"
    message = details["msg"].removeprefix("Value error, ")
    return (key if isinstance(value, dict) else f"{key}={value}"), message


def _describe_unknown_key(path: list[str], value: Any, known_keys: list[str]) -> tuple[str, str]:
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        path.append(name)
    key = ".".join(path)
    matches = get_close_matches(key, [known for known in known_keys if known != key], 1)
    return key, "there is no such key. " + (f"Did you mean {matches[0]}?" if matches else "See --help")
