"""`lpld export`."""

from pathlib import Path

from lpld.config.commands import ExportConfig
from lpld.models.export import export_model
from lpld.models.loading import load_model


def run_export(config: ExportConfig) -> list[Path]:
    """Returns the files that were written."""
    model = load_model(config.weights, config.weights_config, config.classes, config.weights_key)
    return export_model(model, config.format, config.out)
