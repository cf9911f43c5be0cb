import shutil
from itertools import product
from pathlib import Path

import pytest

from lpld.evaluation.results import GuardSummary, SplitScores
from tests.report.build import ParsedPage, read_csv, write_run, write_split


@pytest.fixture
def compare(run_cli, tmp_path):
    """Runs `lpld report`, and returns its page and the rows of table.csv."""

    def run_report(*directories):
        out = tmp_path / "report"
        assert run_cli("report", f"runs=[{','.join(map(str, directories))}]", f"out={out}") == 0
        return ParsedPage(out), read_csv(out / "table.csv")

    return run_report


@pytest.fixture
def sweep(tmp_path):
    return tmp_path / "sweep"


def write_jobs(sweep, split, *job_settings):
    for job, settings in enumerate(job_settings):
        write_run(sweep / str(job), split, report=False, **settings)


def get_columns(rows, *titles):
    return [tuple(row[title] for title in titles) for row in rows]


def test_sweep_is_averaged_over_seeds_and_plotted_over_thresholds(tmp_path, sweep, split, compare):
    for job, (tau_bg, tau_lc, seed) in enumerate(product((0.9, 0.99), (0.3, 0.5), (0, 1))):
        settings = {"lpl": {"tau_bg": tau_bg, "tau_lc": tau_lc}, "seed": seed, "report": False}
        write_run(sweep / str(job), split, fields={"ap50": 60.0 + 2 * job}, **settings)
    for job in "567":
        (sweep / job / "results.json").unlink()
    page, rows = compare(sweep)
    assert get_columns(rows, "Model", "Runs", "Remarks", "AP50", "Gain") == [
        ("source model", "1", "", "50.0", ""),
        ("lpld tau_bg=0.9 tau_lc=0.3", "2", "", "61.0", "11.0"),
        ("lpld tau_bg=0.9 tau_lc=0.5", "2", "", "65.0", "15.0"),
        ("lpld tau_bg=0.99 tau_lc=0.3", "1", "1 unfinished", "68.0", "18.0"),
        ("lpld tau_bg=0.99 tau_lc=0.5", "0", "2 unfinished", "", ""),
    ]
    assert (float(rows[1]["AP50 sd"]), rows[3]["AP50 sd"]) == (pytest.approx(2**0.5), "")
    assert page.figure_keys == ["scores", "sweep_curves", "sweep_maps", "gains", "curves", "runs"]
    assert "tau_bg=0.9: 65" in page and "3 of the 8 runs failed" in page
    assert "61.0 ± 1.4" in (tmp_path / "report/table.md").read_text(encoding="utf-8")
    assert r"61.0 $\pm$ 1.4" in (tmp_path / "report/table.tex").read_text(encoding="utf-8")


def test_method_without_mining_is_a_baseline_in_a_sweep(tmp_path, sweep, split, compare):
    write_jobs(
        sweep, split, {"lpl": {"tau_lc": 0.3}}, {"lpl": {"tau_lc": 0.5}}, {"method": {"name": "mean_teacher"}}
    )
    page, rows = compare(sweep)
    assert [row["Model"] for row in rows[1:]] == ["lpld tau_lc=0.3", "lpld tau_lc=0.5", "mean_teacher"]
    curve_rows = read_csv(tmp_path / "report/analyses/sweep_curves.csv")
    assert [row["lpl.tau_lc"] for row in curve_rows] == ["", "0.3", "0.5", ""]
    assert "sweep_maps" not in page.figure_keys and "mean_teacher: 77.27" in page


def test_auto_threshold_is_a_category_in_a_sweep(sweep, split, compare):
    write_jobs(sweep, split, {"hpl": {"threshold": 0.5}}, {"hpl": {"threshold": "auto"}})
    page, rows = compare(sweep)
    assert [row["Model"] for row in rows[1:]] == ["lpld hpl.threshold=0.5", "lpld hpl.threshold=auto"]
    assert "sweep_curves" in page.figure_keys and "auto" in page.texts


def test_typed_setting_is_read_from_run_json(sweep, split, compare):
    typed = {"ema": {"keep": 0.5}, "overrides": ["ema.keep=0.5"]}
    write_jobs(sweep, split, typed, {"method": {"name": "irg"}, "ema": {"keep": 0.9}})
    _, rows = compare(sweep)
    assert [row["Model"] for row in rows[1:]] == ["lpld ema.keep=0.5", "irg"]


def test_methods_are_compared_without_the_data(tmp_path, sweep, split, compare):
    guard = GuardSummary(stop_reason="it collapsed", last_step=7, delivered_step=0)
    write_run(
        sweep / "0", split, method={"name": "mean_teacher"}, fields={"status": "stopped", "guard": guard}
    )
    write_run(sweep / "1", split)
    write_run(sweep / "2", split, method={"name": "oracle"}, supervised=True)
    shutil.rmtree(tmp_path / "images")
    page, rows = compare(sweep, sweep / "0")  # a run that is named twice counts once
    models = ["source model", "mean_teacher", "lpld", "oracle"]
    assert get_columns(rows, "Model", "Remarks") == list(zip(models, ["", "1 stopped", "", ""], strict=True))
    gains = read_csv(tmp_path / "report/analyses/gains.csv")[0]
    assert [float(gains[model]) for model in models[1:]] == pytest.approx([600 / 11] * 3)
    boxes = read_csv(tmp_path / "report/analyses/detections.csv")
    assert list(dict.fromkeys(row["column"] for row in boxes)) == [*models, "labels"]
    assert {"proposals", "funnel", "sizes"} < set(page.figure_keys) and "it collapsed" in page


def test_only_runs_on_the_same_test_set_are_averaged(tmp_path, sweep, split, compare):
    splits = [
        split,
        write_split(tmp_path / "copy"),
        write_split(tmp_path / "other", names=["x.png", "y.png"]),
        write_split(tmp_path / "unlabelled", labelled=False),
    ]
    for seed, job_split in enumerate(splits):
        write_run(sweep / str(seed), job_split, seed=seed)
    page, rows = compare(sweep)
    actual = [(row["Test set"][0], row["Runs"], row["Remarks"]) for row in rows if row["Model"] == "lpld"]
    assert actual == [("1", "2", ""), ("2", "1", ""), ("3", "0", "1 without labels")]
    assert "3 different test sets" in page


def test_settings_that_affect_the_result_separate_runs(sweep, split, compare):
    write_jobs(
        sweep, split, {}, {"logger": {"name": "x"}}, {"ema": {"keep": 0.5}}, {"method": {"name": "lpld"}}
    )
    _, rows = compare(sweep)
    assert get_columns(rows[1:], "Model", "Remarks") == [
        ("lpld method.terms.distillation=0.1 ema.keep=0.75", "1 with a repeated seed"),
        ("lpld method.terms.distillation=0.1 ema.keep=0.5", ""),
        ("lpld ema.keep=0.75", ""),
    ]


def test_gain_is_relative_to_the_source_model_of_each_run(sweep, split, compare):
    source = SplitScores(ap50=20, ap50_all_points=20, per_class={"a": 40, "b": 0})
    write_run(sweep / "0", split, weights="x", fields={"ap50": 55.0})
    write_run(sweep / "1", split, weights="y", fields={"ap50": 30.0, "source": source})
    _, rows = compare(sweep)
    assert get_columns(rows, "Model", "AP50", "Gain") == [
        ("source model of lpld weights=x", "50.0", ""),
        ("source model of lpld weights=y", "20.0", ""),
        ("lpld weights=x", "55.0", "5.0"),
        ("lpld weights=y", "30.0", "10.0"),
    ]


def test_evaluations_are_named_after_their_directories(tmp_path, foggy, run_cli, compare):
    predictions = tmp_path / "empty.json"
    predictions.write_text("[]")
    arguments = ["dataset=custom", f"dataset.target={foggy}", f"predictions={predictions}"]
    for name in "ab":
        assert run_cli("evaluate", *arguments, f"out={tmp_path / 'scores' / name}") == 0
    _, rows = compare(tmp_path / "scores")
    assert get_columns(rows, "Model", "AP50") == [("scores/a", "0.0"), ("scores/b", "0.0")]


def test_run_of_format_version_1(compare):
    """Never regenerate the stored runs: add a directory for a new format."""
    page, rows = compare(Path(__file__).parent / "run-v1")
    assert {"sizes", "pseudo_labels"} < set(page.figure_keys) and "lpld: 3 true positives" in page
    assert float(rows[1]["Gain"]) == pytest.approx(300 / 11)


def test_run_of_format_version_2(tmp_path, compare):
    page, rows = compare(Path(__file__).parent / "run-v2")
    assert float(rows[1]["Gain"]) == pytest.approx(16.39, abs=0.01)
    assert "scores 97.5 on the source domain" in page
    protocol = {row["Key"]: row["Value"] for row in read_csv(tmp_path / "report/analyses/protocol.csv")}
    assert float(protocol["optimizer.lr"]) > 0  # `auto` in run.json


def test_invalid_directories_are_refused_and_nothing_is_overwritten(tmp_path, sweep, split, run_cli, capsys):
    finished = write_run(sweep / "finished", split).directory
    unfinished = write_run(sweep / "unfinished", split, report=False).directory
    (unfinished / "results.json").unlink()
    for runs, out, message in [
        (tmp_path / "absent", tmp_path / "out", "absent: is not a directory"),
        (tmp_path / "images", tmp_path / "out", "images: contains no run"),
        (unfinished, tmp_path / "out", "unfinished: has no results.json"),
        (finished, finished, "report.html: "),
    ]:
        assert run_cli("report", f"runs={runs}", f"out={out}") == 1
        assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists() and not (finished / "table.csv").exists()
