"""Ranks and collective operations. Without a process group there is one rank."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lpld.utils.errors import LpldError

Value = TypeVar("Value")

_is_isolated = ContextVar("is_isolated", default=False)


def is_distributed() -> bool:
    return dist.is_initialized() and not _is_isolated.get()


def get_world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_main_process() -> bool:
    return get_rank() == 0


def all_gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank."""
    if get_world_size() == 1:
        return [value]
    values: list[Any] = [None] * get_world_size()
    dist.all_gather_object(values, value)
    return values


def all_reduce_max(value: int) -> int:
    if get_world_size() == 1:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return int(tensor)


def run_on_main_process(function: Callable[[], Value]) -> Value:
    """Run `function` on rank 0 with a world size of 1, and broadcast its result or its LpldError."""
    outcome: Value | LpldError | None = None
    if is_main_process():
        token = _is_isolated.set(True)
        try:
            outcome = function()
        except LpldError as error:
            outcome = error
        finally:
            _is_isolated.reset(token)
    result: Any = all_gather(outcome)[0]
    if isinstance(result, LpldError):
        raise result
    return result
