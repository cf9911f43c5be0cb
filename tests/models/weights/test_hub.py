"""`weights=hf://...`, against a directory that replaces the Hub's client."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import errors

from lpld.models.loading import load_model
from lpld.models.model_file import have_equal_weights
from lpld.utils.errors import LpldError
from tests.models.weights.helpers import CLASSES, save_checkpoint, write_file


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `hub.repository` as someone/fog, and records each download as (filename, revision)."""
    hub = SimpleNamespace(repository=tmp_path / "run", cache=tmp_path / "cache", downloads=[])
    hub.repository.mkdir(exist_ok=True)

    def download_file(repository, filename, revision):
        assert repository == "someone/fog"
        if not (hub.repository / filename).exists():
            raise errors.RemoteEntryNotFoundError("404", response=Mock(headers={}))
        hub.downloads.append((filename, revision))
        (hub.cache / filename).parent.mkdir(parents=True, exist_ok=True)
        (hub.cache / filename).symlink_to(hub.repository / filename)
        return str(hub.cache / filename)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    return hub


@pytest.mark.parametrize(
    ("suffix", "filename", "revision"),
    [
        ("", "model.safetensors", None),
        ("@v2", "model.safetensors", "v2"),
        ("/fog/v2.bin", "fog/v2.bin", None),
        ("@refs/pr/3/fog/v2.bin", "fog/v2.bin", "refs/pr/3"),
    ],
)
def test_model_file_is_downloaded(suffix, filename, revision, run_directory, hub):
    (run_directory / "fog").mkdir()
    (run_directory / "model.safetensors").rename(run_directory / filename)
    assert load_model(f"hf://someone/fog{suffix}").classes == CLASSES
    assert hub.downloads == [(filename, revision)]


def test_only_weights_and_configs_of_a_transformers_model_are_downloaded(hub, small_model, monkeypatch):
    save_checkpoint({}, hub.repository / "pytorch_model.bin")
    for name in ("config.json", "preprocessor_config.json", "modeling_detr.py", "model.onnx"):
        write_file({"model_type": "detr"}, hub.repository / name)
    get_family = Mock(return_value=Mock(import_weights=Mock(return_value=small_model)))
    monkeypatch.setattr("lpld.models.loading.get_family", get_family)

    load_model("hf://someone/fog@v2")
    assert hub.downloads == [
        ("pytorch_model.bin", "v2"),
        ("config.json", "v2"),
        ("preprocessor_config.json", "v2"),
    ]
    get_family.assert_called_once_with("transformers")
    assert get_family.return_value.import_weights.call_args.args[0].path == hub.cache


def test_detectron2_config_is_downloaded_with_its_checkpoint(hub, small_model, small_export):
    state_dict, config_path = small_export
    save_checkpoint({"model": state_dict}, hub.repository / "model_final.pth")
    write_file(config_path.read_text(), hub.repository / "config.yml")
    detector = load_model("hf://someone/fog/model_final.pth", classes=CLASSES).detector
    assert have_equal_weights(detector, small_model.detector)
    assert detector.resize.short_side == 64


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://fog", "names no repository"),
        ("hf://someone/fog", "no model.safetensors.*hf://someone/fog/FILE"),
    ],
)
def test_incomplete_url_is_refused(url, message, hub):
    with pytest.raises(LpldError, match=f"{url}: .*{message}"):
        load_model(url)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (OSError("connection reset"), "HF_TOKEN"),
        (OverflowError("timeout doesn't fit into C timeval"), "HF_HUB_ETAG_TIMEOUT"),
        (errors.LocalEntryNotFoundError("not cached"), "HF_HUB_OFFLINE"),
        (errors.RevisionNotFoundError("no revision", response=Mock(headers={})), "branch, tag or commit"),
    ],
)
def test_failed_download_names_cause_and_remedy(error, remedy, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(
        LpldError, match=rf"hf://someone/fog: could not be downloaded \({error}\).\n.*{remedy}"
    ):
        load_model("hf://someone/fog")
