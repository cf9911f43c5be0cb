"""Construction of the objects that a config names with `_target_`."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from lpld.utils.errors import LpldError

HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")


def instantiate_target(key: str, target: str | None, arguments: Mapping[str, Any], *args: Any) -> Any:
    """Call `target(*args, **arguments)`. `key` is the config section, for errors."""
    try:
        return _instantiate_node({**arguments, "_target_": target}, *args)
    except (InstantiationException, ImportError, TypeError, ValueError) as error:
        raise LpldError(
            f"{key}._target_={target}: cannot be instantiated ({error.__cause__ or error}). "
            "Check its arguments, and that its module is installed or on PYTHONPATH."
        ) from error


def find_targets(config: Any) -> Iterator[Any]:
    """The value of every `_target_` in nested dicts and lists."""
    if isinstance(config, dict):
        if config.get("_target_") is not None:
            yield config["_target_"]
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from find_targets(item)


def _instantiate_node(node: Any, *args: Any) -> Any:
    if isinstance(node, list | tuple):
        return [_instantiate_node(item) for item in node]
    if not isinstance(node, dict):
        return node

    arguments = {name: value for name, value in node.items() if name not in HYDRA_KEYS}
    if node.get("_recursive_", True):
        arguments = {name: _instantiate_node(value) for name, value in arguments.items()}
    if node.get("_target_") is None:
        return arguments
    positional = args or _instantiate_node(node.get("_args_", []))
    # The arguments bypass Hydra, which would resolve an interpolation of a stored run into a new `_target_`.
    target = instantiate({"_target_": node["_target_"], "_partial_": True})
    constructor = partial(target, *positional, **arguments)
    return constructor if node.get("_partial_") else constructor()
