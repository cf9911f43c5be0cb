import json

import numpy as np
import pytest

from lpld.evaluation.prediction_rows import read_rows_in_background
from lpld.evaluation.predictions import group_rows_by_image, read_predictions, write_predictions
from lpld.evaluation.scores import score
from lpld.utils.errors import LpldError
from tests.evaluation.build import NORMAL, create_labels, create_prediction, create_split

LABELS = create_labels((0, 0, 0, 10, 10, NORMAL), (1, 20, 20, 30, 30, NORMAL))
NAMES = ["a/1.jpg", "b/1.jpg", "b/é.jpg"]
SPLIT = create_split(["car", "dog"], LABELS, create_labels(), LABELS, names=NAMES)
SPLIT_WITH_IDS = create_split(
    ["car", "dog"], *[LABELS] * 3, names=NAMES, image_ids=[7, 7, 9], category_ids=(3, 5)
)
ROW = {"file_name": "a/1.jpg", "category": "car", "bbox": [0, 0, 10, 10], "score": 0.5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "predictions.json"


def write_and_read(path, rows, split=SPLIT):
    path.write_text(json.dumps(rows))
    return read_predictions(path, split)


def test_values_round_trip_exactly(path):
    rng = np.random.default_rng(0)
    classes = ["dog", "boat", "car"]
    written = []
    for count in (50, 0, 20):
        boxes = np.sort(rng.uniform(0, 500, (count, 4)))
        written.append(
            create_prediction(*np.column_stack([rng.integers(3, size=count), boxes, rng.random(count)]))
        )
    assert write_predictions(path, zip(SPLIT.samples, written, strict=True), classes) == 70
    predictions, names = read_predictions(path, SPLIT)
    for expected, actual in zip(written, predictions, strict=True):
        np.testing.assert_array_equal(actual.boxes, expected.boxes, strict=True)
        np.testing.assert_array_equal(actual.scores, expected.scores, strict=True)
        assert [names[index] for index in actual.classes] == [classes[index] for index in expected.classes]


@pytest.mark.parametrize(("split", "ids"), [(SPLIT, [(2, 0), (2, 1)]), (SPLIT_WITH_IDS, [(9, 5), (9, 6)])])
def test_ids_come_from_the_dataset_or_are_indices(path, split, ids):
    predictions = [
        create_prediction(),
        create_prediction(),
        create_prediction((0, 1, 2, 4, 8, 0.5), (1, 1, 2, 4, 8, 0.5)),
    ]
    write_predictions(path, zip(split.samples, predictions, strict=True), ["dog", "boat"], split)
    rows = json.loads(path.read_bytes())
    assert [(row.pop("image_id"), row.pop("category_id")) for row in rows] == ids
    assert rows[0] == {"file_name": "b/é.jpg", "category": "dog", "bbox": [1, 2, 3, 6], "score": 0.5}


def test_failed_write_keeps_the_existing_file(path):
    assert write_predictions(path, [], ["car"]) == 0
    with pytest.raises(LpldError, match="not finite"):
        write_predictions(path, [(SPLIT.samples[0], create_prediction((0, 0, 0, np.nan, 1, 0.5)))], ["car"])
    assert list(path.parent.iterdir()) == [path]
    assert score(SPLIT, *read_predictions(path, SPLIT)).per_class == {"car": 0, "dog": 0}


@pytest.mark.parametrize("spelling", ["car", "Car"])
def test_class_without_rows_scores_zero(path, spelling):
    rows = [ROW | {"category": spelling, "file_name": name} for name in ("a/1.jpg", "b/é.jpg")]
    assert score(SPLIT, *write_and_read(path, rows)).per_class == {"car": 100, "dog": 0}


@pytest.mark.parametrize(
    "keys",
    [
        {"image_id": 9, "category_id": 5},
        {"file_name": "é.jpg", "category_id": 5},
        {"file_name": "b/e\u0301.jpg", "category_id": 5},
        {"file_name": "C:\\images\\é.jpg", "category": "dog"},
        {"file_name": "b/é.jpg", "category": "dog", "image_id": "other", "category_id": 3},
    ],
)
def test_image_and_class_key_variants(path, keys):
    predictions, names = write_and_read(
        path, [ROW, {"bbox": [1, 2, 3, 4], "score": 1, **keys}], SPLIT_WITH_IDS
    )
    assert [[names[index] for index in prediction.classes] for prediction in predictions] == [
        ["car"],
        [],
        ["dog"],
    ]
    assert predictions[2].boxes.tolist() == [[1, 2, 4, 6]]


@pytest.mark.parametrize(
    ("split", "change", "cause"),
    [
        (SPLIT, {"file_name": "2.jpg"}, "'2.jpg' matches no images"),
        (SPLIT, {"file_name": "1.jpg"}, "'1.jpg' matches 2 images"),
        (SPLIT, {"file_name": None, "image_id": 0}, "image_id 0 matches no images"),
        (SPLIT_WITH_IDS, {"file_name": None, "image_id": 7}, "image_id 7 matches 2 images"),
        (SPLIT, {"file_name": None}, "no file_name, and its image_id is missing"),
        (SPLIT, {"category": None, "category_id": 0}, "category_id 0 names no single class"),
        (SPLIT_WITH_IDS, {"category": None, "category_id": 4}, "its ids: 3, 5"),
        (SPLIT, {"category": 1}, "category is malformed"),
        (SPLIT, {"bbox": [1, 2, 3]}, "bbox is malformed"),
        (SPLIT, {"bbox": [1, 2, 3, float("inf")]}, "bbox is not finite"),
        (SPLIT, {"bbox": [1, 2, -3, 4]}, "negative size"),
        (SPLIT, {"score": None}, "score is missing"),
        (SPLIT, {"score": "high"}, "score is malformed"),
        (SPLIT, {"score": float("nan")}, "score is not a finite number"),
    ],
)
def test_invalid_row_is_reported_with_its_number(path, split, change, cause):
    with pytest.raises(LpldError, match=f"predictions.json, row 2: .*{cause}"):
        write_and_read(path, [ROW, ROW | change], split)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ({"annotations": [ROW]}, "no list"),
        ([ROW, [1, 2]], "row 2: is not an object"),
        ([ROW | {"category": "LABEL_0"}], "(?s:.*)LABEL_0"),
        (
            [ROW | {"file_name": f"{directory}/é.jpg"} for directory in ("train", "val")],
            "match the same image",
        ),
        ([ROW | {"bbox": [0.1, 0.1, 0.5, 0.5]}], "fractions"),
        ([ROW | {"bbox": [x, 0, x + 30, 30]} for x in range(0, 400, 40)], "two corners"),
    ],
)
def test_file_that_would_score_incorrectly_is_refused(path, rows, cause):
    with pytest.raises(LpldError, match=f"predictions.json.*{cause}"):
        write_and_read(path, rows)


def test_missing_or_truncated_file_is_refused(path):
    with pytest.raises(LpldError, match="cannot be read"):
        read_predictions(path, SPLIT)
    path.write_text(json.dumps([ROW])[:-5])
    with pytest.raises(LpldError, match=r"not JSON.*line 1"):
        read_predictions(path, SPLIT)


def test_subprocess_returns_the_rows_or_the_error(path, monkeypatch):
    monkeypatch.setattr("lpld.evaluation.prediction_rows.MIN_SUBPROCESS_BYTES", 0)
    path.write_text(json.dumps([ROW, ROW | {"file_name": "b/é.jpg", "score": 0.25}]))
    with read_rows_in_background(path) as get_rows:
        predictions, _ = group_rows_by_image(SPLIT, get_rows())
    assert [prediction.scores.tolist() for prediction in predictions] == [[0.5], [], [0.25]]
    path.write_text(json.dumps([ROW, ROW | {"score": "high"}]))
    with (
        read_rows_in_background(path) as get_rows,
        pytest.raises(LpldError, match="row 2: score is malformed"),
    ):
        get_rows()


@pytest.mark.parametrize(
    ("dataset_classes", "expected"),
    [(["car", "dog"], {"car": 100, "dog": 0}), (["car", "Car"], {"car": 50, "Car": 0})],
)
def test_spellings_are_one_class_unless_the_dataset_distinguishes_them(path, dataset_classes, expected):
    split = create_split(dataset_classes, LABELS, LABELS)
    rows = [ROW | {"file_name": "0.jpg"}, ROW | {"file_name": "1.jpg", "category": "Car"}]
    scores = score(split, *write_and_read(path, rows, split))
    assert scores.per_class_all_points == expected


@pytest.mark.parametrize(
    ("sample_directory", "row_directory"),
    [("val/", ""), ("", "val/"), ("", "/mnt/copy/"), ("", "images/"), ("val/", "D:\\copy\\")],
)
def test_equal_base_names_are_resolved_by_their_directories(path, sample_directory, row_directory):
    names = ["cam0/0.jpg", "cam1/0.jpg"]
    split = create_split(["car"], None, None, names=[sample_directory + name for name in names])
    rows = [ROW | {"file_name": row_directory + name, "score": index} for index, name in enumerate(names)]
    predictions, _ = write_and_read(path, rows[::-1], split)
    assert [prediction.scores.tolist() for prediction in predictions] == [[0], [1]]


def test_file_names_that_are_not_utf8_round_trip(path):
    names = [name.decode(errors="surrogateescape") for name in (b"caf\xe9.jpg", b"caf\xe8.jpg")]
    split = create_split(["car"], None, None, names=names)
    written = [create_prediction((0, 0, 0, 10, 10, value)) for value in (0.25, 0.5)]
    write_predictions(path, zip(split.samples, written, strict=True), ["car"])
    assert [row["file_name"] for row in json.loads(path.read_text("utf-8"))] == ["caf%E9.jpg", "caf%E8.jpg"]
    predictions, _ = read_predictions(path, split)
    assert [prediction.scores.tolist() for prediction in predictions] == [[0.25], [0.5]]


def test_oversized_file_is_refused_before_it_is_read(path):
    with path.open("wb") as file:
        file.truncate(5 * 10**9)  # sparse
    with pytest.raises(LpldError, match=r"predictions\.json: has 5\.0 GB, and the limit is 2 GB"):
        read_predictions(path, SPLIT)
