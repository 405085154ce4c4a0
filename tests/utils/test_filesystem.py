import pytest

from jcas_torch import InputError
from jcas_torch.utils.filesystem import (
    create_directory_atomically,
    replace_file_atomically,
    write_file_atomically,
)


def test_failed_write_keeps_previous_file_and_leaves_no_temporary_file(tmp_path):
    write_file_atomically(path := tmp_path / "output/a.bin", b"old")
    with (
        pytest.raises(InputError, match=r"a\.bin: cannot be written"),
        replace_file_atomically(path) as temporary_path,
    ):
        temporary_path.write_bytes(b"new")
        raise OSError("disk full")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_directory_of_first_concurrent_writer_is_kept(tmp_path):
    path = tmp_path / "cache/dataset"
    with create_directory_atomically(path) as slow_directory:
        (slow_directory / "slow").mkdir(parents=True)
        with create_directory_atomically(path) as fast_directory:
            (fast_directory / "fast").mkdir(parents=True)
            assert not path.exists()
    assert sorted(path.parent.rglob("*")) == [path, path / "fast"]


def test_directory_does_not_replace_file(tmp_path):
    (path := tmp_path / "dataset").write_text("content")
    with pytest.raises(OSError), create_directory_atomically(path) as temporary_directory:
        temporary_directory.mkdir()
    assert path.read_text() == "content"
