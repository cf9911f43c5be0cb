"""`lpld COMMAND key=value …`: composes the command's config with Hydra, validates it, and runs it."""

import os
import sys
from collections.abc import Callable, Sequence
from io import StringIO, TextIOWrapper
from pathlib import Path
from typing import Any, NoReturn

import hydra
from dotenv import dotenv_values
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from lpld.cli.commands import COMMANDS
from lpld.cli.invocation import parse_invocation
from lpld.cli.job_config import build_job_config
from lpld.cli.overrides import get_override_key, quote_text
from lpld.cli.sweep import run_sweep
from lpld.cli.tables import FAILED
from lpld.utils.console import print_message
from lpld.utils.errors import Interrupted, LpldError
from lpld.utils.files import get_config_directory

USAGE_ERROR = 2
MAX_ENV_FILE_BYTES = 1 << 20


def load_environment(path: Path) -> None:
    """Set the variables of a .env file that the environment does not set already."""
    if path.is_file():
        from lpld.data.text import read_text

        for name, value in dotenv_values(stream=StringIO(read_text(path, MAX_ENV_FILE_BYTES))).items():
            if value:
                os.environ.setdefault(name.upper(), value)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def call_with_error_handling(function: Callable[[], int]) -> int:
    """The exit status of `function`. A signal ends the process, and with it a sweep."""
    try:
        return function()
    except Interrupted as error:
        print(error, file=sys.stderr)
        sys.exit(128 + error.signal)
    except (LpldError, OSError) as error:  # an OSError also names its file and cause
        print(f"Error: {error}", file=sys.stderr)
        return FAILED


def _run_jobs(name: str, arguments: Sequence[str]) -> int:
    load_environment(Path(".env").absolute())
    command = COMMANDS[name]
    invocation = parse_invocation(name, arguments)
    statuses = [0]

    def start_hydra(sweep_directory: Path | None, swept_keys: list[str]) -> None:
        def run_job(composed: DictConfig) -> int:
            hydra_config: Any = HydraConfig.get()
            overrides = list(hydra_config.overrides.task)
            index = hydra_config.job.num if sweep_directory else None
            config = build_job_config(command.config_class, composed, overrides, index, swept_keys)
            if index is not None:
                print_message(f"Job {index}: {' '.join(override.lstrip('+') for override in overrides)}")
            return command.run(config)

        def record_job_status(composed: DictConfig) -> None:
            statuses.append(call_with_error_handling(lambda: run_job(composed)))

        overrides = invocation.overrides
        if sweep_directory:
            overrides = [override for override in overrides if get_override_key(override) != "out"]
            overrides.append(f"++out={quote_text(str(sweep_directory))}")
        config_directory = (
            [f"--config-dir={invocation.config_directory}"] if invocation.config_directory else []
        )
        sys.argv = [sys.argv[0], *overrides, *config_directory, *invocation.flags]
        hydra.main(str(get_config_directory()), invocation.config_name, version_base="1.3")(
            record_job_status
        )()

    if invocation.is_sweep and not invocation.is_informational:
        statuses.append(run_sweep(command, invocation, start_hydra))
    else:
        start_hydra(None, [])
    return max(statuses)


def run_command(name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that the output's encoding lacks
    try:
        sys.exit(
            call_with_error_handling(
                lambda: _run_jobs(name, sys.argv[1:] if arguments is None else arguments)
            )
        )
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> NoReturn:
    name, *arguments = sys.argv[1:] or [""]
    if name in COMMANDS:
        run_command(name, arguments)
    is_help = name in ("-h", "--help")
    lines = "\n".join(f"  {name:<12}{command.description}" for name, command in COMMANDS.items())
    usage = f"usage: lpld COMMAND [key=value …]\n\n{lines}\n\nlpld COMMAND --help lists a command's settings."
    print(usage, file=sys.stdout if is_help else sys.stderr)
    sys.exit(0 if is_help else USAGE_ERROR)
