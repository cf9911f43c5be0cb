"""Starts a job's processes, or joins those that torchrun started."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from lpld.config.commands import ModelCommandConfig
from lpld.utils import distributed
from lpld.utils.console import console
from lpld.utils.errors import Interrupted, LpldError
from lpld.utils.signals import forward_requeue_signal, handle_stop_signals

Config = TypeVar("Config", bound=ModelCommandConfig)
Result = TypeVar("Result")

GRACE_PERIOD_SECONDS = 30  # for the other ranks to save, once one has ended
PROCESS_GROUP_TIMEOUT = timedelta(days=7)  # the other ranks wait while rank 0 trains a source model


def launch(job: Callable[[Config], Result], config: Config) -> Result:
    """Run `job` on every rank that `config.trainer` asks for."""
    trainer = config.trainer
    if dist.is_torchelastic_launched():
        if not dist.is_initialized():
            _init_process_group(config, "env://")
        return job(config.model_copy(update={"out": distributed.all_gather(config.out)[0]}))
    if trainer.num_nodes > 1:
        raise LpldError(
            f"trainer.num_nodes={trainer.num_nodes} needs a launcher on each node: torchrun "
            f"--nnodes={trainer.num_nodes} --nproc-per-node={trainer.devices} --rdzv-backend=c10d "
            "--rdzv-endpoint=HOST:PORT train.py …"
        )
    is_single_process = trainer.devices == 1 and trainer.strategy == "auto"
    return job(config) if is_single_process else _spawn_ranks(job, config)


def _init_process_group(config: ModelCommandConfig, rendezvous: str) -> None:
    on_gpus = config.trainer.accelerator != "cpu" and torch.cuda.is_available()
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if on_gpus else "gloo", rendezvous, PROCESS_GROUP_TIMEOUT, size, rank
    )
    console.quiet = rank != 0


def _spawn_ranks(job: Callable[[Config], Result], config: Config) -> Result:
    """Only the job runs in the new processes, not the script, so a sweep can start any number of them."""
    count = config.trainer.devices
    received: list[int] = []
    with tempfile.TemporaryDirectory() as directory:
        arguments = (job, config, Path(directory), max(1, torch.get_num_threads() // count))
        processes = torch.multiprocessing.start_processes(_run_rank, arguments, count, join=False)

        def forward_signal(number: int) -> None:
            received.append(number)
            processes.processes[0].terminate()  # rank 0 notifies the others

        try:
            with handle_stop_signals(forward_signal):
                while not processes.join(grace_period=GRACE_PERIOD_SECONDS):
                    pass
        except (ProcessExitedException, ProcessRaisedException) as failure:
            if not Path(directory, "error").exists():
                if received:
                    raise Interrupted("Stopped.", received[0]) from failure
                raise
        error = Path(directory, "error")
        outcome = pickle.loads((error if error.exists() else Path(directory, "result")).read_bytes())
    if isinstance(outcome, LpldError):
        for number in received[:1]:
            forward_requeue_signal(number)
        raise outcome
    return outcome


def _run_rank(
    rank: int, job: Callable[[Any], Any], config: ModelCommandConfig, directory: Path, threads: int
) -> None:
    count = config.trainer.devices
    environment = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": count,
        "LOCAL_WORLD_SIZE": count,
    }
    os.environ.update({name: str(value) for name, value in environment.items()})
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    torch.set_num_threads(threads)
    _init_process_group(config, (directory / "rendezvous").as_uri())
    try:
        result = job(config)
    except LpldError as error:
        # Only the first error is reported. Ranks that wait for this one are terminated.
        with suppress(FileExistsError), (directory / "error").open("xb") as file:
            pickle.dump(error, file)
        sys.exit(1)
    if rank == 0:
        (directory / "result").write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
