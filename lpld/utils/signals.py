"""The signals on which a job saves a checkpoint and stops."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# submitit sends SIGUSR2 before Slurm preempts the job.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def handle_stop_signals(callback: Callable[[int], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    previous_handlers = {
        number: signal.signal(number, lambda received, _: callback(received)) for number in numbers
    }
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def forward_requeue_signal(number: int) -> None:
    """Invoke submitit's handler, which requeues the job. Call this after saving the checkpoint."""
    if number not in (signal.SIGINT, signal.SIGTERM) and callable(signal.getsignal(number)):
        signal.raise_signal(number)
