import shutil

import pytest

from tests.cli.commands import assert_success, run_train_command
from tests.scenes import write_dataset


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    """Redirect the default output directories and the download cache to `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JCAS_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    """A labelled dataset directory. Tests must not modify it."""
    return write_dataset(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="session")
def run_directory(dataset_directory, tmp_path_factory):
    """The output directory of training on `dataset_directory`. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("trained")
    assert_success(run_train_command(dataset_directory, directory))
    return directory


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    """A copy of `dataset_directory` that a test may modify."""
    return shutil.copytree(dataset_directory, tmp_path / "data")


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"
