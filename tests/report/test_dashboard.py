import json

import pytest

from lpld.config.training import TrainConfig
from lpld.engine.loggers import open_loggers
from lpld.report.dashboard import log_run
from lpld.report.run_page import build_run_page
from tests.report.build import write_run, write_split
from tests.report.offline import read_records


@pytest.mark.parametrize("images", [False, True])
def test_offline_run_has_the_results_and_no_private_data(tmp_path, tmp_path_factory, monkeypatch, images):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):  # where W&B stages tables
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("staging")))
    split = write_split(tmp_path / "private-directory", names=["private-0.png", "private-1.png"])
    run = write_run(tmp_path / "run", split, lpl={"tau_lc": 0.8})
    config = TrainConfig.model_validate({"out": tmp_path, "dataset": {}, "lpl": {"tau_lc": 0.8}})
    with open_loggers(config.logger, tmp_path, "id", config.model_dump(mode="json")) as loggers:
        loggers.log_metrics(0, 0, {"ap50/teacher": 99.0})
        log_run(loggers.wandb_run, run, build_run_page(run).figures, images)

    records = list(read_records(tmp_path))
    summary = {item.key: item.value_json for record in records for item in record.summary.update}
    assert float(summary["result/gain"]) == pytest.approx(300 / 11)
    logged_config = {item.key: item.value_json for record in records for item in record.run.config.update}
    assert json.loads(logged_config["lpl"])["tau_lc"] == 0.8
    keys = {item.key or item.nested_key[0] for record in records for item in record.history.item}
    assert {"ap50/teacher", "tables/per_class", "tables/funnel", "figures/proposals", "figures/sizes"} < keys
    assert {"images/pseudo_labels" in keys, "figures/detections" in keys} == {images}

    (files,) = tmp_path.glob("wandb/offline-run-*/files")
    table = json.loads(next(files.rglob("per_class*.table.json")).read_text())
    assert (table["columns"][2:], table["data"][1]) == (["Before", "After", "Gain"], ["a", 2, 100, 100, 0])
    payload = repr(records).encode() + b"".join(
        path.read_bytes() for path in files.rglob("*") if path.is_file()
    )
    assert b"private-directory" not in payload and str(tmp_path).encode() not in payload
    assert {b"private-0" in payload, b"image/jpeg" in payload, any(files.rglob("*.png"))} == {images}
    layers = [json.loads(path.read_text())["box_data"] for path in files.rglob("*.boxes2D.json")]
    expected_box = {
        "position": {"minX": 0.5, "minY": 0.5, "maxX": 0.7, "maxY": 0.7},
        "class_id": 1,
        "box_caption": "b",
        "scores": {"score": 0.982},
    }
    assert any(expected_box in layer for layer in layers) == images
