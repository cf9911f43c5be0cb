"""`lpld predict`, `evaluate` and `train` on the same directory."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from lpld.evaluation.results import read_results
from tests.helpers import ROOT, STORED_MODEL
from tests.report.build import ParsedPage

LABELLED_STEMS = ("cam0/0", "cam1/0", os.fsdecode(b"cam1/caf\xe9"))
MODEL_ARGUMENTS = (f"weights={STORED_MODEL}", "trainer.accelerator=cpu", "precision=fp32")


@pytest.fixture(scope="module")
def target(clear, tmp_path_factory):
    """Equal base names, a name that is not UTF-8, and one image without labels."""
    if sys.platform != "linux":
        pytest.skip("the file system refuses names that are not UTF-8")
    directory = tmp_path_factory.mktemp("cameras")
    for stem, image in zip((*LABELLED_STEMS, "cam1/1"), sorted(clear.glob("JPEGImages/*.jpg")), strict=False):
        (directory / stem).parent.mkdir(exist_ok=True)
        shutil.copy(image, directory / f"{stem}.jpg")
        if stem in LABELLED_STEMS:
            shutil.copy(clear / "Annotations" / f"{image.stem}.xml", directory / f"{stem}.xml")
    return directory


@pytest.fixture(scope="module")
def weights_results(run_cli, target, tmp_path_factory):
    out = tmp_path_factory.mktemp("evaluate")
    assert (
        run_cli("evaluate", "dataset=custom", f"dataset.target={target}", *MODEL_ARGUMENTS, f"out={out}") == 0
    )
    return read_results(out)


def test_output_of_predict_scores_like_the_weights_without_torch(tmp_path, run_cli, target, weights_results):
    assert run_cli("predict", f"images={target}", *MODEL_ARGUMENTS, "draw=false", f"out={tmp_path}") == 0
    predictions = tmp_path / "predictions.json"
    names = {row["file_name"] for row in json.loads(predictions.read_text("utf-8"))}
    assert names == {"cam0/0.jpg", "cam1/0.jpg", "cam1/1.jpg", "cam1/caf%E9.jpg"}

    out = tmp_path / "scores"
    arguments = ["dataset=custom", f"dataset.target={target}", f"predictions={predictions}", f"out={out}"]
    command = [sys.executable, "-X", "importtime", ROOT / "evaluate.py", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in modules and "torch" not in modules
    assert "on 3 images" in process.stdout
    results = read_results(out)
    assert results.per_class == weights_results.per_class and results.ap50 > 50
    assert (results.protocol.images, results.protocol.fingerprint) == (
        3,
        weights_results.protocol.fingerprint,
    )


def test_run_is_scored_and_reported(tmp_path, run_cli, short_run_arguments, target, weights_results):
    out = tmp_path / "run"
    overrides = [f"dataset.target={target}", "trainer.max_epochs=1", "report=true", f"out={out}"]
    assert run_cli("train", *short_run_arguments, *overrides) == 0
    results = read_results(out)
    assert (results.source.ap50, results.protocol.adapted_on_images) == (weights_results.ap50, 4)
    low, high = results.gain_interval
    assert low <= results.gain <= high
    page = ParsedPage(out)
    assert f"{low:+.1f} to {high:+.1f}" in page.texts
    assert "on 3 labelled images" in page and "cam1/caf%E9.jpg" in page.texts

    assert run_cli("report", f"runs={out}", f"out={tmp_path / 'report'}") == 0
    rebuilt = ParsedPage(tmp_path / "report")
    end = page.texts.index("Protocol and settings")
    assert rebuilt.texts[:end] == page.texts[:end]
