import pytest


@pytest.fixture(autouse=True)
def use_private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LPLD_CACHE", str(tmp_path_factory.mktemp("cache")))
