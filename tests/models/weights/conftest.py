import pytest
import torch

from lpld.models.export import export_model
from lpld.models.model_file import save_model
from tests.models.weights.helpers import build_random_model, compose_architecture


@pytest.fixture(scope="package")
def small_model():
    return build_random_model(compose_architecture("demo", "head.width=32", "pixels.short_side=64"))


@pytest.fixture(scope="package")
def small_export(small_model, tmp_path_factory):
    """The state dict of `small_model` under Detectron2's names, and the path of its config."""
    weights_path, config_path, _ = export_model(small_model, "detectron2", tmp_path_factory.mktemp("export"))
    return torch.load(weights_path)["model"], config_path


@pytest.fixture
def run_directory(small_model, tmp_path):
    (tmp_path / "run").mkdir()
    save_model(small_model, tmp_path / "run/model.safetensors")
    return tmp_path / "run"
