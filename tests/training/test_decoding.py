"""The number of times that training decodes each file."""

from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import nibabel
import pytest
from PIL.PngImagePlugin import PngImageFile
from torch.utils.data import Subset

from jcas_torch import FolderDataset, InputError
from jcas_torch.cli.train import command
from jcas_torch.data import folder
from jcas_torch.data.validation import check_dataset
from jcas_torch.runtime.memory import TensorSpool
from tests.cli.commands import assert_success, run_train_command
from tests.scenes import make_small_segmenter, write_dataset
from tests.volumes import make_volume, save_nifti


@pytest.fixture
def decode_counts(monkeypatch):
    """The number of decodes of each PNG file, by directory name and stem."""
    counts, load_prepare = Counter(), PngImageFile.load_prepare

    def count_decode(image_file):
        path = Path(image_file.filename or image_file.fp.name)
        counts[path.parent.name, path.stem] += 1
        load_prepare(image_file)

    monkeypatch.setattr(PngImageFile, "load_prepare", count_decode)
    return counts


def get_image_counts(decode_counts):
    return {stem: count for (directory, stem), count in decode_counts.items() if directory == "images"}


def test_fit_decodes_each_image_and_mask_once(tmp_path, decode_counts):
    write_dataset(tmp_path, train=3, val=1)
    data, validation = FolderDataset(tmp_path, "train"), FolderDataset(tmp_path, "val")
    decode_counts.clear()
    make_small_segmenter().fit(data, validation)
    assert decode_counts == {
        (directory, stem): 1 for directory in ("images", "masks") for stem in data.stems + validation.stems
    }


def test_train_command_decodes_each_image_once(tmp_path, decode_counts, monkeypatch):
    """The report, which reads a bounded sample, is left out. Scoring decodes a validation image again."""
    monkeypatch.setattr(command, "render_report", Mock(return_value=b""))
    assert_success(run_train_command(write_dataset(tmp_path / "data", 3, 1, 1), tmp_path / "out"))
    counts = get_image_counts(decode_counts)
    assert [counts[f"train{index}"] for index in range(3)] == [1, 1, 1]
    assert counts["val0"] == 2


def test_images_outside_subset_are_not_decoded(tmp_path, decode_counts):
    data = Subset(Subset(FolderDataset(write_dataset(tmp_path, test=0)), [3, 1, 0]), [0, 2])
    make_small_segmenter().prepare_training_examples(data)
    assert get_image_counts(decode_counts) == {"train3": 1, "train0": 1}


def test_images_over_cache_limit_are_decoded_again(tmp_path, decode_counts):
    splits = folder.load(write_dataset(tmp_path, train=3, test=0))
    check_dataset(splits, cache_bytes=6000)  # An image takes 3840 to 4560 bytes.
    make_small_segmenter().prepare_training_examples(splits.train)
    assert sorted(get_image_counts(decode_counts).values()) == [1, 3, 3]


def test_each_volume_is_decoded_once(tmp_path, monkeypatch):
    for seed in range(4):
        volume, mask = make_volume(seed)
        save_nifti(volume[..., 0], tmp_path / f"images/{seed}.nii")
        save_nifti(mask, tmp_path / f"masks/{seed}.nii")
    data, counts = FolderDataset(tmp_path), Counter()
    read_unscaled = nibabel.arrayproxy.ArrayProxy._get_unscaled

    def count_read(proxy, *arguments, **keywords):
        counts[Path(getattr(proxy.file_like, "name", proxy.file_like)).parts[-2:]] += 1
        return read_unscaled(proxy, *arguments, **keywords)

    monkeypatch.setattr(nibabel.arrayproxy.ArrayProxy, "_get_unscaled", count_read)
    make_small_segmenter().prepare_training_examples(data)
    assert [counts["images", f"{seed}.nii"] for seed in range(4)] == [1] * 4


def test_cache_is_released_before_each_image_is_stored(tmp_path, monkeypatch):
    data, cached_counts = FolderDataset(write_dataset(tmp_path, train=3, test=0)), []
    put_image, trim_heap = TensorSpool.put_image, Mock()

    def count_cached_samples(spool, image):
        cached_counts.append(sum(sample.cache.quota is not None for sample in data.samples))
        return put_image(spool, image)

    monkeypatch.setattr(TensorSpool, "put_image", count_cached_samples)
    monkeypatch.setattr("jcas_torch.training.examples.trim_heap", trim_heap)
    make_small_segmenter().prepare_training_examples(data)
    assert cached_counts == [2, 1, 0]
    trim_heap.assert_called_once()


def test_cache_is_released_after_success_and_after_error(tmp_path, decode_counts):
    data = FolderDataset(write_dataset(tmp_path, train=2, test=0))
    make_small_segmenter().prepare_training_examples(data)
    with pytest.raises(InputError, match=r"validation\[0\]"):
        make_small_segmenter().prepare_training_examples(data, [None])
    for sample in data.samples:
        assert sample.cache.quota is None
    decode_counts.clear()
    data[0], data[0]
    assert get_image_counts(decode_counts) == {"train0": 2}
