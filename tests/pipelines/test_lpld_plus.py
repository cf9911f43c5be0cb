from dataclasses import replace

import pytest

import lpld
from lpld.data.images import find_images, load_image
from lpld.models.model_file import read_model, save_model
from lpld.models.norm_statistics import measure_moments
from tests.helpers import STORED_MODEL, have_identical_weights, read_metric, read_results, read_weights

STEM_NORM = "backbone.stem.norm.weight"


@pytest.fixture(scope="module")
def plus_arguments(short_run_arguments, clear, tmp_path_factory):
    """LPLD+ from the stored model, with its source's BatchNorm moments."""
    model = read_model(STORED_MODEL)
    views = [model.detector.resize(load_image(path)) for path in find_images(clear)]
    path = tmp_path_factory.mktemp("plus") / "source.safetensors"
    save_model(replace(model, moments=measure_moments(model.detector, views)), path)
    return [*short_run_arguments, "method=lpld_plus", f"weights={path}"]


def test_preparation_runs_once_and_resume_is_exact(
    run_cli, run_until_signal, plus_arguments, finished_run, tmp_path
):
    arguments = [*plus_arguments, "method.prototype.min_agreement=0.01", "method.prototype.min_examples=2"]
    assert run_cli("train", *arguments, f"out={tmp_path / 'whole'}") == 0
    assert not read_weights(tmp_path / "whole")[STEM_NORM].equal(read_weights(STORED_MODEL)[STEM_NORM])
    assert read_results(tmp_path / "whole")["source"] == read_results(finished_run)["source"]
    assert read_metric(tmp_path / "whole", "loss/soft_labels")
    assert not read_metric(tmp_path / "whole", "loss/roi_class")

    run_until_signal(3, *arguments, f"out={tmp_path / 'resumed'}")
    assert run_cli("train", f"resume={tmp_path / 'resumed'}") == 0
    assert have_identical_weights(tmp_path / "whole", tmp_path / "resumed")

    assert run_cli("train", *plus_arguments, "method.prototypes=false", f"out={tmp_path / 'without'}") == 0
    assert not have_identical_weights(tmp_path / "whole", tmp_path / "without")


def test_equals_lpld_with_all_parts_disabled(run_cli, plus_arguments, finished_run, tmp_path):
    disabled = [
        "method.align=false",
        "method.prototypes=false",
        "method.vary_geometry=false",
        "method.erase=true",
    ]
    disabled += ["method.terms.soft_labels=0", "method.terms.distillation=0.1", "method.append_hpl=false"]
    disabled += ["ema.keep=0.75", "ema.updates_per_epoch=1", "ema.slowdown=0"]
    assert run_cli("train", *plus_arguments, *disabled, f"out={tmp_path}") == 0
    assert have_identical_weights(tmp_path, finished_run)


def test_alignment_is_skipped_without_source_moments(run_cli, short_run_arguments, tmp_path, capsys):
    assert (
        run_cli("train", *short_run_arguments, "method=lpld_plus", "trainer.max_steps=1", f"out={tmp_path}")
        == 0
    )
    assert "Alignment is skipped" in capsys.readouterr().out
    assert read_weights(tmp_path)[STEM_NORM].equal(read_weights(STORED_MODEL)[STEM_NORM])


def test_python_api_selects_method_like_cli(run_cli, short_run_arguments, foggy, tmp_path):
    arguments = ["method=lpld_plus", "ema.keep=0.5", "trainer.max_epochs=1"]
    assert run_cli("train", *short_run_arguments, *arguments, f"out={tmp_path / 'cli'}") == 0
    model = lpld.load(STORED_MODEL)
    options = {"epochs": 1, "report": False, "precision": "fp32", "accelerator": "cpu"}
    lpld.adapt(model, foggy, tmp_path / "python", ema=lpld.Ema(keep=0.5), **options)
    assert have_identical_weights(tmp_path / "cli", tmp_path / "python")
    with pytest.raises(lpld.LpldError, match="Choose from irg, lpld, lpld_plus, mean_teacher"):
        lpld.adapt(model, foggy, tmp_path / "other", method="oracle")
    with pytest.raises(lpld.LpldError, match=r"lpl\.tau_lc: has no effect"):
        lpld.adapt(model, foggy, tmp_path / "other", method="lpld_plus", lpl=lpld.Lpl(tau_lc=0.5))
