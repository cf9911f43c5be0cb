import pytest

from tests.report.build import write_split


@pytest.fixture
def split(tmp_path):
    return write_split(tmp_path / "images")
