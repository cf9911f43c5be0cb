import shutil
from unittest.mock import patch

import pytest

from lpld.models.base import Detector
from tests.helpers import STORED_MODEL
from tests.report.build import ParsedPage, read_csv


@pytest.mark.parametrize("labelled", [True, False])
def test_grid_is_mined_from_one_inference_pass(tmp_path, foggy, run_cli, capsys, labelled):
    target = foggy if labelled else shutil.copytree(foggy / "JPEGImages", tmp_path / "unlabelled")
    out = tmp_path / "out"
    arguments = ["dataset=custom", f"dataset.target={target}", f"weights={STORED_MODEL}", "max_images=4"]
    arguments += [
        "grid.tau_iou=[0.4,1]",
        "grid.tau_bg=[1,0.99]",
        "grid.tau_lc=[0,0.9,0.9]",
        "hpl.threshold=0.1",
    ]
    with patch.object(Detector, "predict", autospec=True, side_effect=Detector.predict) as predict:
        assert run_cli("thresholds", *arguments, f"out={out}") == 0
    assert predict.call_count == 4

    rows = read_csv(out / "analyses/grid.csv")
    lpl_per_image = {(row["tau_iou"], row["tau_bg"], row["tau_lc"]): float(row["LPL"]) for row in rows}
    funnel = [float(row["Per image"]) for row in read_csv(out / "analyses/funnel.csv")]
    assert len(rows) == 8
    assert lpl_per_image["1.0", "1.0", "0.0"] == funnel[0] > lpl_per_image["0.4", "0.99", "0.9"] == funnel[-1]
    assert ("agreement" in ParsedPage(out).figure_keys) == labelled
    assert capsys.readouterr().out.count("After τ_IoU") == 1
