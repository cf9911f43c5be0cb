"""Opens the source or the target domain of a `dataset=` config. Neither requires the other."""

from pathlib import Path

from lpld.config.dataset import DatasetConfig, Side
from lpld.data.benchmarks.layouts import open_benchmark
from lpld.data.discovery.directory import open_directory
from lpld.data.domain import Domain
from lpld.utils.errors import LpldError

__all__ = ["Domain", "open_domain", "open_source", "open_target"]


def open_source(config: DatasetConfig, data_root: Path | None) -> Domain:
    return open_domain(config, data_root, "source")


def open_target(config: DatasetConfig, data_root: Path | None) -> Domain:
    return open_domain(config, data_root, "target")


def open_domain(config: DatasetConfig, data_root: Path | None, side: Side) -> Domain:
    path = config.get_path(side)
    for key, value in ((side, path), (f"{side}_labels", config.get_labels(side))):
        if value and not value.exists():
            raise LpldError(f"dataset.{key}: {value} does not exist. Check the path.")
    if config.name not in ("demo", "custom"):
        return open_benchmark(config, data_root, side)
    if config.name == "demo":
        from lpld.data.demo import get_demo_directories

        source, target = get_demo_directories()
        path = source if side == "source" else target
    if path is None:
        alternative = ", or a trained model as weights=FILE" if side == "source" else ""
        raise LpldError(f"dataset={config.name} needs a {side}. Give dataset.{side}=DIR{alternative}.")
    return open_directory(path, config, side)
