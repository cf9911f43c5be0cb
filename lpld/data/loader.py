"""A DataLoader over a function, whose LpldErrors arrive without a worker's traceback."""

import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Generator
from torch.utils.data import DataLoader, Dataset

from lpld.utils.errors import LpldError, capture_error
from lpld.utils.signals import STOP_SIGNALS

Key = TypeVar("Key")
Item = TypeVar("Item")


class _FunctionDataset(Dataset[Any]):
    def __init__(self, load: Callable[[Any], Any]) -> None:
        self.load = load

    def __getitem__(self, key: Any) -> Any:
        return capture_error(self.load, key)


def _ignore_stop_signals(worker_id: int) -> None:
    # Ctrl-C and schedulers signal every process, and the job needs its loader until its checkpoint.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class BatchLoader(Generic[Key, Item]):
    """`load` applied to each batch of keys, prefetched if there are workers."""

    load: Callable[[Key], Item]
    keys: Iterable[list[Key]]
    count: int
    workers: int
    pin: bool
    raises: bool = True  # if False, an item that fails is replaced by its LpldError

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[list[Item]]:
        loader = DataLoader(
            _FunctionDataset(self.load),
            batch_sampler=self.keys,
            collate_fn=list,
            num_workers=self.workers,
            pin_memory=self.pin,
            worker_init_fn=_ignore_stop_signals,
            generator=Generator(),  # does not advance the global RNG
        )
        for batch in loader:
            for item in batch:
                if self.raises and isinstance(item, LpldError):
                    raise item
            yield batch
