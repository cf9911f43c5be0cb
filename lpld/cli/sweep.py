"""`-m`: validates every job before the first one starts, and ends with one table."""

from collections.abc import Callable
from pathlib import Path

from lpld.cli.commands import Command
from lpld.cli.invocation import Invocation
from lpld.cli.job_config import build_job_config
from lpld.cli.overrides import get_override_key, is_hydra_key
from lpld.cli.tables import FAILED, get_exit_status, print_sweep_summary
from lpld.config.commands import EvaluateConfig
from lpld.config.training import TrainConfig
from lpld.pipelines.run_directory import RESULTS_FILE, RUN_FILE, check_run_directory
from lpld.utils.files import check_no_overwrite, create_output_directory


def run_sweep(
    command: Command, invocation: Invocation, start_hydra: Callable[[Path, list[str]], None]
) -> int:
    """`start_hydra(directory, swept_keys)` runs the jobs. Returns the highest exit status."""
    jobs = [
        [override for override in job if not is_hydra_key(get_override_key(override))]
        for job in invocation.expand_jobs()
    ]
    shared = set(jobs[0]).intersection(*jobs)
    swept = [[override.lstrip("+") for override in job if override not in shared] for job in jobs]
    swept_keys = list(map(get_override_key, swept[0]))

    composed = list(map(invocation.compose_config, jobs))
    directory = Path(composed[0].out).expanduser().absolute()
    configs = []
    for index, job in enumerate(jobs):
        composed[index].out = str(directory).replace("${", r"\${")
        config = build_job_config(command.config_class, composed[index], job, index, swept_keys)
        if not isinstance(config, TrainConfig):
            check_no_overwrite(config.out, [RESULTS_FILE])
        elif not config.resume:
            check_run_directory(config)
        configs.append(config)
    check_no_overwrite(directory, [RUN_FILE, RESULTS_FILE])
    create_output_directory(directory)

    if command.config_class not in (TrainConfig, EvaluateConfig):
        start_hydra(directory, swept_keys)
        return 0
    from lpld.evaluation.results import read_results  # imports NumPy

    try:
        start_hydra(directory, swept_keys)
    finally:
        results = [
            read_results(config.out) if (config.out / RESULTS_FILE).exists() else None for config in configs
        ]
        print_sweep_summary(directory, swept, results)
    # A launcher's jobs run in other processes, so their statuses follow from their files.
    lacks_report = any(
        getattr(config, "report", False) and not (config.out / "report.html").exists() for config in configs
    )
    return max(FAILED if lacks_report else 0, *map(get_exit_status, results))
