import json

import pytest

from lpld.evaluation.results import GuardSummary
from tests.report.build import ParsedPage, read_csv, remove_labels, write_run, write_split

ANALYSIS_KEYS = ["precision_recall", "proposals", "funnel", "sizes", "confidence"]
IMAGE_KEYS = ["most_changed", "detections", "pseudo_labels"]
SPECIAL_NAMES = ("<script>alert(1)</script>", "=1+1", "a_b$c$", '"><b x="')


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


def test_page_leads_with_the_delivered_score_and_is_self_contained(out, split):
    write_run(out, split, fields={"gain_interval": [-1.04, 40]})
    page = ParsedPage(out)
    assert page.figure_keys == ["per_class", "curves", *ANALYSIS_KEYS, *IMAGE_KEYS, "protocol"]
    headline = page.texts[page.texts.index("AP50 before") :]  # an intermediate epoch scored 99
    assert headline[:6] == ["AP50 before", "50.0", "AP50 after", "77.3", "Gain", "+27.3"]
    assert headline[6:8] == ["95% interval of the gain", "-1.0 to +40.0"]
    links = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("href", "src")
    ]
    assert links and all(link.startswith(("#", "data:image/jpeg")) for link in links)
    assert {path.stem for path in out.glob("analyses/*.csv")} == set(page.figure_keys) - {"curves"}
    rows = read_csv(out / "analyses/per_class.csv")
    gains = {row["Class"]: (row["Objects"], float(row["Gain"])) for row in rows}
    assert gains == {"a": ("2", 0), "b": ("2", pytest.approx(600 / 11))}
    assert "source model: 2 false negatives" in page and "lpld: 3 true positives" in page


def test_unlabelled_page_leads_with_counts_and_images(tmp_path, out):
    write_run(out, write_split(tmp_path / "images", labelled=False))
    page = ParsedPage(out)
    assert page.figure_keys == ["per_class", *IMAGE_KEYS, "curves", "confidence", "funnel", "protocol"]
    assert "HPL per class" in page and "AP50" not in page
    rows = read_csv(out / "analyses/per_class.csv")
    assert [list(row.values()) for row in rows] == [["a", "2", "2"], ["b", "0", "1"]]


def test_partly_labelled_page_scores_and_shows_only_labelled_images(out, split):
    write_run(out, remove_labels(split, 0))
    page = ParsedPage(out)
    assert "on 1 labelled image;" in page and "100.0" in page.texts
    assert {row["image"] for row in read_csv(out / "analyses/detections.csv")} == {"1.png"}


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("class_count", [1, 80])
def test_supervised_run_with_any_class_count(tmp_path, out, class_count, labelled):
    classes = [f"class {index}" for index in range(class_count)]
    write_run(out, write_split(tmp_path / "images", classes, labelled=labelled), classes, supervised=True)
    page = ParsedPage(out)
    assert "detections" in page.figure_keys and "most_changed" not in page.figure_keys
    assert ("the 8 most frequent of 80" in page) == (class_count == 80)
    assert ("class 60 and 58 more." in page) == (class_count == 80 and labelled)


@pytest.mark.parametrize("labelled", [True, False])
def test_page_lists_only_kept_classes(tmp_path, out, labelled):
    classes = ["a", "b", *["N/A"] * 89]
    write_run(out, write_split(tmp_path / "images", labelled=labelled), classes, kept_classes=(1,))
    assert [row["Class"] for row in read_csv(out / "analyses/per_class.csv")] == ["b"]
    assert ("Not scored, because keep_classes excludes it: a." in ParsedPage(out)) == labelled


def test_warnings_precede_the_headline(out, split):
    guard = GuardSummary(
        stop_reason="it collapsed",
        last_step=7,
        delivered_step=0,
        classes_without_pseudo_labels=["unused 0", "b"],
    )
    write_run(out, split, fields={"ap50": 10.0, "guard": guard})
    texts = ParsedPage(out).texts
    assert texts[: texts.index("AP50 before")][-3:] == [
        "The guard stopped this run at step 7: it collapsed.",
        "These classes have few or no pseudo labels, so their AP50 may decrease: b.",
        "The adapted model scores less than the source model.",
    ]


def test_names_are_escaped(tmp_path, run_cli):
    split = write_split(tmp_path / "images", SPECIAL_NAMES, ["<script>.png", "=1+1.png"])
    for seed, name in enumerate(["<b>", "=2"]):
        write_run(tmp_path / name, split, SPECIAL_NAMES, seed=seed)
    assert run_cli("report", f"runs={tmp_path}", f"out={tmp_path / 'comparison'}") == 0
    for directory in (tmp_path / "<b>", tmp_path / "comparison"):
        page = ParsedPage(directory)
        assert not {"script", "b"} & {tag for tag, _ in page.tags}
        assert {*SPECIAL_NAMES[:2], "<script>.png", "=1+1.png"} <= set(page.texts)
        rows = [row for path in directory.rglob("*.csv") for row in read_csv(path)]
        cells = [text for row in rows for text in (*row, *row.values())]
        assert "'=1+1" in cells and not any(cell.startswith("=") for cell in cells)
    assert set(SPECIAL_NAMES) <= set(ParsedPage(tmp_path / "<b>").texts)


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("analyses/analysis.json", json.dumps({"format_version": 99}), "Upgrade lpld"),
        ("analyses/analysis.json", json.dumps({"format_version": 1}), "without its analyses"),
        ("metrics.csv", "epoch,loss\n1,x\n", "without its curves"),
        ("config.yaml", "[", "delete it"),
    ],
)
def test_unreadable_file_is_reported_with_a_remedy(
    tmp_path, out, split, run_cli, capsys, name, content, remedy
):
    write_run(out, split)
    (out / name).write_text(content)
    assert run_cli("report", f"runs={out}", f"out={tmp_path / 'report'}") == 1
    error = capsys.readouterr().err
    assert str(out / name) in error and remedy in error
