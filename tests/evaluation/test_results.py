import json

import pytest

from lpld.evaluation.results import RESULTS_FILE, Protocol, Results, SplitScores, read_results, write_results
from lpld.utils.errors import LpldError
from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["run-v1", "run-v2"])
def test_stored_results_round_trip_field_for_field(tmp_path, name):
    directory = ROOT / "tests/report" / name
    write_results(tmp_path, read_results(directory))
    expected = json.loads((directory / RESULTS_FILE).read_bytes())
    assert json.loads((tmp_path / RESULTS_FILE).read_bytes()) == expected


def test_unscored_results_have_only_the_null_score_fields():
    protocol = Protocol(checkpoint="as given", split="images", images=1)
    results = Results.create(SplitScores(), source=SplitScores(), student=None, protocol=protocol)
    unscored = {"ap50": None, "per_class": {}}
    assert results.to_dict() == unscored | {
        "source": unscored,
        "student": None,
        "protocol": protocol.to_dict(),
    }
    assert results.gain is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no results.json"),
        ('{"format_version": 1, "ap50": 1', "is damaged"),
        ('{"format_version": 1, "ap50": 1}', "is damaged"),
        ("[]", "is damaged"),
        ('{"format_version": 2}', "Upgrade lpld"),
    ],
)
def test_unreadable_results_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / RESULTS_FILE).write_text(content)
    with pytest.raises(LpldError, match=message):
        read_results(tmp_path)
