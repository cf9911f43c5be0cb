"""The command table. Each function imports its pipeline on use, so that --help and refusals are fast."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lpld.cli.tables import get_exit_status, print_run_summary, print_scores
from lpld.config import commands as configs
from lpld.config.download import DownloadConfig
from lpld.config.training import TrainConfig
from lpld.utils.console import format_count, print_message
from lpld.utils.errors import LpldError


class Command(NamedTuple):
    description: str
    config_class: type[configs.CommandConfig]
    run: Callable[[Any], int]  # returns the exit status


def _run_train(config: TrainConfig) -> int:
    from lpld.pipelines.train import run_train

    results = run_train(config)
    print_run_summary(config.out, results)
    return get_exit_status(results)


def _run_evaluate(config: configs.EvaluateConfig) -> int:
    from lpld.pipelines.evaluate import RESULTS_FILE, run_evaluate

    if config.predictions:
        results = run_evaluate(config)
    else:
        from lpld.engine.launch import launch

        results = launch(run_evaluate, config)
    print_scores(results)
    print_message(f"Results: {config.out / RESULTS_FILE}")
    return 0


def _run_predict(config: configs.PredictConfig) -> int:
    from lpld.pipelines.predict import DATASET_DIRECTORY, DRAWN_DIRECTORY, PREDICTIONS_FILE, run_predict

    summary = run_predict(config)
    detections = format_count(summary.detection_count, "detection")
    print_message(
        f"{detections} in {format_count(summary.image_count, 'image')}: {config.out / PREDICTIONS_FILE}"
    )
    if config.draw and summary.image_count:
        print_message(f"Drawn, from a score of {config.draw_min_score}: {config.out / DRAWN_DIRECTORY}")
    if config.format:
        print_message(f"Model-labelled {config.format.upper()} dataset: {config.out / DATASET_DIRECTORY}")
    if summary.errors:
        raise LpldError(
            "\n".join([f"Skipped {format_count(len(summary.errors), 'image')}:", *summary.errors])
        )
    return 0


def _run_export(config: configs.ExportConfig) -> int:
    from lpld.pipelines.export import run_export

    for path in run_export(config):
        print_message(f"Written: {path}")
    return 0


def _run_check(config: configs.DatasetCommandConfig) -> int:
    from lpld.pipelines.check import run_check

    return run_check(config)


def _run_report(config: configs.ReportConfig) -> int:
    from lpld.pipelines.report import run_report

    return run_report(config)


def _run_thresholds(config: configs.ThresholdsConfig) -> int:
    from lpld.pipelines.thresholds import run_thresholds

    run_thresholds(config)
    return 0


def _run_download(config: DownloadConfig) -> int:
    from lpld.pipelines.download import run_download

    return run_download(config)


COMMANDS = {
    "train": Command(
        "adapt a detector to unlabelled images, or train one on labels", TrainConfig, _run_train
    ),
    "evaluate": Command("score weights or a predictions file", configs.EvaluateConfig, _run_evaluate),
    "predict": Command("detect objects in an image or a directory", configs.PredictConfig, _run_predict),
    "export": Command(
        "write a model for its original library or for ONNX", configs.ExportConfig, _run_export
    ),
    "check": Command("inspect a dataset for problems", configs.DatasetCommandConfig, _run_check),
    "download": Command("download a benchmark's datasets", DownloadConfig, _run_download),
    "report": Command("compare runs or a sweep", configs.ReportConfig, _run_report),
    "thresholds": Command(
        "the mining funnel over a grid of thresholds", configs.ThresholdsConfig, _run_thresholds
    ),
}
