import pytest
import torch
from PIL import Image

from lpld.config.training import Guard
from lpld.data.demo import write_scenes
from lpld.methods.health import PseudoLabelStatistics, compute_statistics, get_teacher_status
from lpld.structures import Detections
from tests.helpers import STORED_MODEL, have_identical_weights, read_metric, read_results

DIVERGING = ["optimizer.lr=100", "optimizer.clip=null", "trainer.max_epochs=2"]
DECAYING = ["optimizer.weight_decay=2", "ema.keep=0.5", "trainer.max_epochs=12"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("target") / "scenes", train=8, test=20, fog=True, seed=13)


@pytest.mark.parametrize("overrides", [DIVERGING, DECAYING], ids=["divergence", "gradual loss of detections"])
def test_guard_stops_collapsing_run(run_cli, short_run_arguments, target, tmp_path, overrides, capsys):
    arguments = [
        *short_run_arguments,
        f"dataset.target={target}",
        "trainer.check_val_every_n_epoch=null",
        *overrides,
    ]
    assert run_cli("train", *arguments, "guard.enabled=false", f"out={tmp_path / 'unguarded'}") == 0
    assert run_cli("train", *arguments, f"out={tmp_path / 'guarded'}") == 3
    unguarded, guarded = read_results(tmp_path / "unguarded"), read_results(tmp_path / "guarded")
    assert unguarded["ap50"] < guarded["source"]["ap50"] - 20
    assert guarded["ap50"] >= guarded["source"]["ap50"] - 2
    assert guarded["status"] == "stopped"
    assert guarded["guard"]["stop_reason"] in capsys.readouterr().out
    assert guarded["guard"]["delivered_step"] < guarded["guard"]["last_step"]
    if overrides is DECAYING:
        assert len(read_metric(tmp_path / "guarded", "health/hpl")) > 3
    else:
        assert have_identical_weights(tmp_path / "guarded", STORED_MODEL)


def test_declining_last_teacher_is_not_delivered(run_cli, short_run_arguments, tmp_path, monkeypatch):
    counts = iter([100, 120, 100, 90])

    def create_statistics(*_):
        return PseudoLabelStatistics(6, [next(counts), *[0] * 5], [100, *[0] * 5], [0.9] * 6)

    monkeypatch.setattr("lpld.engine.callbacks.guard.compute_statistics", create_statistics)
    assert run_cli("train", *short_run_arguments, "trainer.max_epochs=3", f"out={tmp_path}") == 3
    guard = read_results(tmp_path)["guard"]
    assert (guard["delivered_step"], guard["last_step"]) == (6, 18)
    assert "decreased from 120 to 90" in guard["stop_reason"]


def test_source_model_without_pseudo_labels_is_refused(run_cli, short_run_arguments, tmp_path, capsys):
    (tmp_path / "blank").mkdir()
    for level in range(100, 104):
        Image.new("L", (256, 128), level).save(tmp_path / "blank" / f"{level}.png")
    output = f"out={tmp_path / 'run'}"
    assert run_cli("train", *short_run_arguments, f"dataset.target={tmp_path / 'blank'}", output) == 1
    assert "On 4 target images the initial teacher yields 0.00 pseudo labels" in capsys.readouterr().err
    assert (
        run_cli("train", *short_run_arguments, "trainer.max_steps=1", output) == 0
    )  # the directory is reusable


def test_short_run_uses_whole_probe_and_checks_within_epoch(
    run_cli, short_run_arguments, target, tmp_path, capsys
):
    arguments = [
        f"dataset.target={target}",
        "trainer.max_epochs=1",
        "ema.updates_per_epoch=4",
        f"out={tmp_path}",
    ]
    assert run_cli("train", *short_run_arguments, *arguments) == 0
    assert [step for step, _ in read_metric(tmp_path, "health/hpl")] == [0, 4, 8]
    output = capsys.readouterr().out
    assert "On 8 target images" in output
    rare_classes = read_results(tmp_path)["guard"]["classes_without_pseudo_labels"]
    assert "bus" in rare_classes
    assert output.index(", ".join(rare_classes)) < output.index("Adapting to")


@pytest.mark.parametrize(
    ("top_scores", "expected"), [([0.02, 0.2, 0.1], "healthy"), ([0.05, 0.05, 0.02], "collapsed")]
)
def test_classes_without_evidence_are_judged_together(top_scores, expected):
    source = PseudoLabelStatistics(64, [100, 0, 0, 0], [100, 0, 0, 0], [1, 0.16, 0.15, 0.1])
    current = PseudoLabelStatistics(64, [100, 0, 0, 0], [100, 0, 0, 0], [1, *top_scores])
    assert get_teacher_status(current, [source], dict(enumerate("abcd")), Guard()).level == expected


def test_statistics_match_by_location_and_class():
    def build_detections(lefts, classes, scores):
        boxes = torch.tensor([[left, 0.0, left + 10, 10] for left in lefts])
        return Detections(boxes, torch.tensor(scores), torch.tensor(classes))

    source = build_detections([0, 20, 40], [0, 0, 0], [1.0, 1, 1])
    teacher = build_detections([1, 26, 40, 60, 80], [0, 0, 1, 0, 2], [1.0, 1, 1, 1, 0.5])
    actual = compute_statistics([source], [teacher], threshold=0.7, class_count=3)
    assert actual == PseudoLabelStatistics(
        1, hpl=[3, 1, 0], retained=[1, 0, 0], top_score=[1, 1 / 3, 0.5 / 3]
    )


@pytest.mark.parametrize(
    ("count", "retained", "expected"),
    [
        (90, 40, "healthy"),
        (73, 40, "healthy"),
        (85, 34, "healthy"),
        (85, 30, "doubtful"),
        (65, 40, "declining"),
        (35, 35, "collapsed"),
        (200, 15, "collapsed"),
        (0, 0, "collapsed"),
    ],
)
def test_overall_status(count, retained, expected):
    history = [PseudoLabelStatistics(20, [total], [40], [0.9]) for total in (40, 80)]
    current = PseudoLabelStatistics(20, [count], [retained], [0.9])
    assert get_teacher_status(current, history, {0: "car"}, Guard()).level == expected


@pytest.mark.parametrize(
    ("source", "current", "expected"),
    [
        ((36, 0.86), (23, 0.8), "healthy"),
        ((36, 0.86), (9, 0.8), "collapsed"),
        ((0, 0.35), (0, 0.3), "healthy"),
        ((0, 0.35), (0, 0.2), "doubtful"),
        ((0, 0.35), (0, 0.15), "collapsed"),
        ((0, 0.05), (0, 0.0), "healthy"),
    ],
)
def test_common_class_does_not_hide_rare_class(source, current, expected):
    source, current = (
        PseudoLabelStatistics(64, [1000, count], [1000, count], [1, score])
        for count, score in (source, current)
    )
    level, reason = get_teacher_status(current, [source], {0: "common", 1: "rare"}, Guard())
    assert (level, "rare" in reason) == (expected, expected != "healthy")
    assert get_teacher_status(current, [source], {0: "common"}, Guard()).level == "healthy"
