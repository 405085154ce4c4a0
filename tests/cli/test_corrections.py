"""Training on the masks that the user corrected in an output directory."""

import shutil

import numpy as np
import pytest
import tifffile
import zarr

from jcas_torch import UNLABELLED, FolderDataset, InputError, Segmenter
from jcas_torch.io.limits import use_limits
from tests import large
from tests.cli.commands import assert_success, run_infer_command, run_train_command
from tests.data.builders import save_image, stack_labels
from tests.scenes import make_scene, make_scribbles, write_dataset
from tests.volumes import make_volume, save_imagej, save_ome_zarr, save_plain_tiff

IMAGE, MASK = make_scene(20)


@pytest.fixture
def corrected_output(run_directory, tmp_path):
    """The output for two images, of which train0 is corrected. The dataset has another image of that name."""
    save_image(IMAGE, tmp_path / "new/train0.png")
    save_image(make_scene(21)[0], tmp_path / "new/b.tif")
    assert_success(run_infer_command(run_directory, "new", "out, 1"))
    save_image(MASK, tmp_path / "out, 1/masks/train0.png")
    return tmp_path / "out, 1"


def test_strokes_and_corrected_masks_train_together(corrected_output, tmp_path, monkeypatch):
    def encode_sparse_strokes(mask):
        return make_scribbles(mask) * (np.arange(mask.shape[1]) % 2).astype(np.uint8)

    def record_examples(model, examples, seed):
        sparse_flags.extend(example.is_sparse for example in examples)
        return fit_unary(model, examples, seed)

    root = write_dataset(tmp_path / "data", train=2, test=0, encode_mask=encode_sparse_strokes)
    (root / "masks").rename(root / "scribbles")
    sparse_flags, fit_unary = [], Segmenter.fit_unary
    monkeypatch.setattr(Segmenter, "fit_unary", record_examples)
    output = assert_success(run_train_command(root, "run", f"dataset.corrections={corrected_output}"))
    assert "corrected masks of train0.png (corrected)" in output
    assert sparse_flags == [True, False, True]


@pytest.mark.parametrize(
    ("class_list", "expected_labels"),
    [
        ("pond\nlawn\nbrick", [1, 2, 0]),
        ("lawn\nwall\npond", [0, 1, 2]),
        ("x\nlawn\npond", [1, UNLABELLED, 2]),
    ],
)
def test_corrected_classes_follow_reordering_renaming_and_deletion(
    corrected_output, dataset_copy, class_list, expected_labels
):
    (dataset_copy / "classes.txt").write_text(class_list)
    dataset = FolderDataset(dataset_copy, "train", corrections=corrected_output)
    assert len(dataset) == 5
    np.testing.assert_array_equal(dataset[1][1], np.array(expected_labels)[MASK])


def test_corrected_copy_of_dataset_image_fills_in_around_its_strokes(corrected_output, tmp_path):
    save_image(make_scribbles(MASK[::-1]), tmp_path / "data/scribbles/copy.png")
    shutil.copy(tmp_path / "new/train0.png", save_image(IMAGE, tmp_path / "data/images/copy.png"))
    (tmp_path / "data/classes.txt").write_text("lawn\nbrick\npond")
    expected = np.where(make_scribbles(MASK), MASK[::-1], MASK)
    np.testing.assert_array_equal(
        stack_labels(FolderDataset("data", corrections=corrected_output)), [expected]
    )


def test_corrected_test_image_is_neither_trained_on_nor_relabelled(corrected_output, dataset_copy):
    shutil.copy("new/train0.png", dataset_copy / "images/test0.png")
    save_image(np.full_like(MASK, UNLABELLED), dataset_copy / "masks/test0.png")
    assert len(FolderDataset(dataset_copy, "train", corrections=corrected_output)) == 4
    assert (FolderDataset(dataset_copy, "test", corrections=corrected_output)[0][1] == UNLABELLED).all()


def test_corrected_copy_of_zarr_test_image_is_not_trained_on(run_directory, dataset_copy, tmp_path):
    (dataset_copy / "images/test0.png").unlink()
    store = save_ome_zarr(IMAGE.transpose(2, 0, 1), dataset_copy / "images/test0.zarr", "cyx")
    shutil.copytree(store, tmp_path / "new/copy.zarr")
    assert_success(run_infer_command(run_directory, tmp_path / "new", output_directory := tmp_path / "out"))
    zarr.open_array(output_directory / "masks/copy.zarr/0", mode="r+")[0] = MASK[::-1]
    assert len(FolderDataset(dataset_copy, "train", corrections=output_directory)) == 4


def test_png_mask_of_tiff_image_is_read(corrected_output, dataset_directory):
    save_image(MASK, corrected_output / "masks/b.png")
    dataset = FolderDataset(dataset_directory, "train", corrections=corrected_output)
    assert dataset.stems[0] == "b"
    np.testing.assert_array_equal(dataset[0][1], MASK)


def test_correction_of_modified_image_is_rejected(corrected_output, dataset_directory, tmp_path):
    save_image(IMAGE[::-1], tmp_path / "new/train0.png")
    with pytest.raises(InputError, match=r"train0\.png.*moved or modified"):
        FolderDataset(dataset_directory, corrections=corrected_output)


def test_corrected_stack_and_large_image_give_slices_and_tiles(run_directory, dataset_directory, tmp_path):
    volume, volume_mask = make_volume(0)
    save_imagej(volume, tmp_path / "new/stack.tif", "ZYXS")
    tifffile.imwrite("new/slide.tif", large.IMAGE, tile=(32, 32))
    with use_limits(large.SMALL_LIMITS):
        assert_success(run_infer_command(run_directory, "new", "out"))
        assert len(FolderDataset(dataset_directory, "train", corrections="out")) == 4
        save_plain_tiff(volume_mask, tmp_path / "out/masks/stack.tif")
        tifffile.imwrite("out/masks/slide.tif", large.MASK, tile=(32, 32))
        dataset = FolderDataset(dataset_directory, "train", corrections="out")[:-4]
        tile_count = len(dataset) - len(volume_mask)
        np.testing.assert_array_equal(stack_labels(dataset[tile_count:]), volume_mask)
        assembled = np.full_like(large.MASK, UNLABELLED)
        for index, sample in enumerate(dataset.samples[:tile_count]):
            assembled[sample.window] = dataset[index][1]
    np.testing.assert_array_equal(assembled, large.MASK)
