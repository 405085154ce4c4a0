import pytest


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    """An empty cache directory, which isolates tests from the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JCAS_CACHE", str(directory))
    return directory
