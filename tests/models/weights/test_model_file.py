import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from lpld.models import registry
from lpld.models.loading import load_model
from lpld.models.model_file import Model, have_equal_weights, read_model, save_model
from lpld.utils.errors import LpldError
from tests.helpers import STORED_MODEL
from tests.models.weights.helpers import CLASSES, write_file


def read_header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["lpld"])


def update_header(path, changes):
    save_file(load_file(path), path, {"lpld": json.dumps(read_header(path) | changes)})


def test_round_trip_keeps_every_field(small_model, tmp_path):
    detector = small_model.detector.clone()
    detector.kept_classes = (0, 2)
    detector.intensity_range = (7000.0, 8200.5)
    adaptation = small_model.adaptation.model_copy(update={"epochs": 3})
    moments = {"backbone.stem": torch.rand(2, 64)}
    save_model(Model(detector, adaptation, ({"event": "trained"},), moments), tmp_path / "a.safetensors")

    model = read_model(tmp_path / "a.safetensors")
    assert have_equal_weights(model.detector, detector)
    assert model.detector.get_config() == detector.get_config()
    assert model.classes == CLASSES
    assert model.detector.kept_classes == (0, 2)
    assert model.detector.intensity_range == (7000.0, 8200.5)
    assert model.adaptation == adaptation
    assert model.history == ({"event": "trained"},)
    assert model.moments["backbone.stem"].equal(moments["backbone.stem"])


def test_tied_tensors_are_saved_under_each_name(small_model, tmp_path):
    detector = small_model.detector.clone()
    detector.head.fcs[1].bias = detector.head.fcs[0].bias
    save_model(replace(small_model, detector=detector), tmp_path / "a.safetensors")
    assert have_equal_weights(read_model(tmp_path / "a.safetensors").detector, detector)


def test_version_1_is_migrated(tmp_path):
    old_header = read_header(STORED_MODEL)
    assert old_header["format_version"] == 1
    save_model(read_model(STORED_MODEL), tmp_path / "a.safetensors")

    header = read_header(tmp_path / "a.safetensors")
    assert header["format_version"] == 2
    assert header["family"] == "faster_rcnn"
    assert header["classes"] == old_header["classes"]
    assert header["history"] == old_header["history"]
    assert header["adaptation"].items() >= old_header["adaptation"].items()
    assert header["config"]["backbone"].items() >= old_header["architecture"]["trunk"].items()
    expected = {
        name.replace("trunk.", "backbone."): tensor for name, tensor in load_file(STORED_MODEL).items()
    }
    torch.testing.assert_close(load_file(tmp_path / "a.safetensors"), expected, rtol=0, atol=0)


def test_version_1_moments_follow_their_layers(tmp_path):
    tensors = load_file(STORED_MODEL) | {"moments/trunk.stem": torch.ones(2, 64)}
    save_file(tensors, tmp_path / "a.safetensors", {"lpld": json.dumps(read_header(STORED_MODEL))})
    model = read_model(tmp_path / "a.safetensors")
    assert "backbone.stem" in model.moments.keys() & model.detector.get_norm_layers().keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format version 3.*Upgrade lpld"),
        ({"family": "user_module"}, "'user_module' is unknown"),
        ({"config": {"_target_": "user_module.Detector"}}, "not a complete lpld model file"),
        ({"kept_classes": [3]}, "exceeds the 3 classes"),
        ({"classes": ["car"]}, "the tensor classifier.weight has the shape"),
    ],
)
def test_invalid_header_is_refused_without_an_import(changes, message, run_directory, monkeypatch):
    write_file("", run_directory / "user_module.py")
    monkeypatch.syspath_prepend(run_directory)
    update_header(run_directory / "model.safetensors", changes)
    with pytest.raises(LpldError, match=f"(?s){message}"):
        load_model(run_directory)
    assert "user_module" not in sys.modules


def test_missing_extra_is_named_with_its_install_command(run_directory, monkeypatch):
    write_file("import package_that_is_not_installed", run_directory / "mock_adapter.py")
    monkeypatch.syspath_prepend(run_directory)
    monkeypatch.setitem(registry.FAMILY_MODULES, "ultralytics", "mock_adapter")
    update_header(run_directory / "model.safetensors", {"family": "ultralytics"})
    with pytest.raises(LpldError, match=r"package_that_is_not_installed.*pip install ultralytics"):
        load_model(run_directory)


def test_truncated_file_is_refused(run_directory):
    path = run_directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    for load in (read_model, load_model):
        with pytest.raises(LpldError, match=r"model.safetensors: .*truncated"):
            load(path)
