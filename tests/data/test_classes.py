import unicodedata

import pytest

from lpld.data.classes import COCO_CLASSES, VOC_CLASSES, match_classes, resolve_class_names
from lpld.utils.errors import LpldError
from tests.data.writers import write_file


def test_every_voc_class_matches_a_coco_class():
    expected = [4, 1, 14, 8, 39, 5, 2, 15, 56, 19, 60, 16, 17, 3, 0, 58, 18, 57, 6, 62]
    assert match_classes(VOC_CLASSES, resolve_class_names("coco")) == expected
    assert len(set(COCO_CLASSES)) == 80


def test_matching_ignores_case_and_normal_form():
    assert match_classes([unicodedata.normalize("NFD", "VÉLO"), "dog"], ["car", "vélo"]) == [1, None]
    assert match_classes(["stop\xa0sign", "Dining_Table"], ["diningtable", "stop sign"]) == [1, 0]


def test_exact_name_takes_precedence():
    assert match_classes(["sofa"], ["couch", "sofa"]) == [1]
    assert match_classes(["couch", "sofa"], ["sofa"]) == [None, 0]


def test_no_match_error_shows_both_lists_and_the_remedy():
    with pytest.raises(LpldError, match=r"(?s)auto, velo.*car.*dataset\.class_map"):
        match_classes(["auto", "velo"], ["car"])


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("names.txt", "\ufeffno\r\n\r\n007 \r\ntraffic light"),
        ("data.yaml", "nc: 3\nnames: [no, 007, traffic light]"),
        ("data.YML", "Names:\n  2: traffic light\n  0: no\n  1: 007\n"),
    ],
)
def test_class_names_in_files_stay_strings(file, text, tmp_path):
    assert resolve_class_names(str(write_file(tmp_path / file, text))) == ("no", "007", "traffic light")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("names: [car, Car]", "occurs twice"),
        ("names: {0: car, 2: bus}", "without gaps"),
        ("nc: 3\nnames: [car]", "`nc` disagrees"),
        ("names:\n  0: car\n  0: bus\n  1: van", "line 3.*twice"),
        ("names: [car\nnc: 1", "line 2"),
        ("names: " + "[" * 1000, "nested"),
        ("#" * 2**21, "limit of 1 MB"),
    ],
    ids=range(7),
)
def test_invalid_class_file_is_rejected(text, cause, tmp_path):
    with pytest.raises(LpldError, match=rf"data\.yaml.*{cause}"):
        resolve_class_names(str(write_file(tmp_path / "data.yaml", text)))


@pytest.mark.parametrize(("spec", "cause"), [(["a", "a"], "twice"), ([], "missing"), ("car", r"\[car\]")])
def test_invalid_class_list_is_rejected(spec, cause):
    with pytest.raises(LpldError, match=cause):
        resolve_class_names(spec)


def test_repeated_placeholders_get_unique_names():
    names = resolve_class_names(["__background__", "car", "N/A", "n/a"])
    assert names == ("__background__", "car", "unused 2", "unused 3")


def test_match_classes_skips_placeholders_and_repeated_model_names():
    assert match_classes(["N/A", "crane", "car"], ["N/A", "car", "crane", "N/A", "crane"]) == [None, 2, 1]


def test_comment_lines_in_a_class_file_are_ignored(tmp_path):
    path = write_file(tmp_path / "classes.txt", "# one per line\ncar\n#old\n#\n#1\n")
    assert resolve_class_names(str(path)) == ("car", "#", "#1")
