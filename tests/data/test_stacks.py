"""Tests of reading stacks, volumes and their labels."""

import gzip
import shutil
import sys
from itertools import permutations

import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.data import folder
from jcas_torch.data.validation import check_dataset
from jcas_torch.io.image import decode_raster, load_stack
from jcas_torch.io.registry import open_file, read_header
from tests.data.builders import save_image
from tests.scenes import make_small_segmenter
from tests.volumes import (
    AFFINE,
    DEPTH,
    make_nifti,
    make_volume,
    save_imagej,
    save_nifti,
    save_ome,
    save_ome_zarr,
    save_plain_tiff,
)

IMAGE, MASK = make_volume(0)
GREY = IMAGE[..., 0]
TIME_SERIES = np.stack([IMAGE, IMAGE[::-1]])

STACK_WRITERS = {
    "imagej": lambda directory: save_imagej(np.moveaxis(TIME_SERIES, 4, 2), directory / "a.tif", "TZCYX"),
    "imagej rgb": lambda directory: save_imagej(TIME_SERIES, directory / "a.tif", "TZYXS"),
    "ome": lambda directory: save_ome(np.moveaxis(TIME_SERIES, 4, 1), directory / "a.ome.tif", "TCZYX"),
    "ome, depth first": lambda directory: save_ome(
        TIME_SERIES.swapaxes(0, 1), directory / "a.ome.tif", "ZTYXS"
    ),
    "zarr": lambda directory: save_ome_zarr(np.moveaxis(TIME_SERIES, 4, 1), directory / "a.zarr", "tczyx"),
}


@pytest.mark.parametrize("write_stack", STACK_WRITERS.values(), ids=STACK_WRITERS)
def test_all_stack_formats_yield_identical_slices(tmp_path, write_stack):
    write_stack(tmp_path / "images")
    if write_stack is STACK_WRITERS["ome, depth first"]:
        save_ome(np.stack([MASK, MASK]), tmp_path / "masks/a.tif", "TZYX")
    else:
        save_plain_tiff(np.stack([MASK, MASK]), tmp_path / "masks/a.tif")
    dataset = FolderDataset(tmp_path)
    assert dataset.stems[DEPTH + 1].endswith(" t2 z2")
    assert len(dataset) == 2 * DEPTH
    image, mask = dataset[DEPTH + 1]
    assert np.array_equal((255 * image).round().permute(1, 2, 0), IMAGE[-2])
    assert np.array_equal(mask, MASK[1])
    first_metadata, second_metadata = (dataset.metadata[index] for index in (1, DEPTH + 1))
    assert second_metadata.pixel_size == (0.5, 0.5)
    assert second_metadata.slice.volume.aspect_ratio == pytest.approx(4)
    assert second_metadata.slice.slice_index == 1
    assert len(second_metadata.slice.volume.slices) == DEPTH
    assert first_metadata.slice.volume is not second_metadata.slice.volume


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_nifti_decoding_is_independent_of_voxel_order(tmp_path, order):
    make_nifti(GREY).to_filename(tmp_path / "plain.nii")
    reoriented = make_nifti(GREY).as_reoriented(np.column_stack([order, (1, -1, -1)]))
    reoriented.to_filename(tmp_path / "reoriented.nii")
    original_stack, reoriented_stack = (
        load_stack(tmp_path / name) for name in ("plain.nii", "reoriented.nii")
    )
    assert original_stack.header == reoriented_stack.header
    assert np.array_equal(original_stack.raster.pixels, reoriented_stack.raster.pixels)
    slices = reoriented_stack.raster.pixels.reshape(DEPTH, *reoriented_stack.header.size)
    with open_file(tmp_path / "reoriented.nii") as file:
        restored_voxels = file.restore_axis_order(slices)
    assert np.array_equal(restored_voxels, reoriented.dataobj)


def test_nifti_slice_axis_has_largest_spacing(tmp_path):
    path = save_nifti(GREY, tmp_path / "a.nii.gz", AFFINE[[2, 1, 0, 3]])
    assert read_header(path).stack[:3] == (1, DEPTH, 4)


def make_scan(dark, bright, width=12):
    """Return a noisy two-class volume with mean values `dark` and `bright`, and its mask."""
    mask = np.zeros_like(MASK)
    mask[:, :, :width] = 1
    noise = np.random.default_rng(width).normal(1, 0.02, mask.shape)
    return (np.where(mask, bright, dark) * noise).astype(np.float32), mask


SCAN_CASES = {
    "MRI at two gains": ([make_scan(60, 90), make_scan(1200, 1800)], make_scan(6, 9, 13)),
    "MRI at close gains": ([make_scan(60, 90), make_scan(90, 135, 14)], make_scan(40, 60, 13)),
    "one MRI volume": ([make_scan(60, 90)], make_scan(42, 63, 13)),
    "CT": ([make_scan(-900, 40), make_scan(-800, 50)], make_scan(-850, 45, 30)),
    "CT, cropped": ([make_scan(400, 1800, 2), make_scan(400, 1800, 36)], make_scan(400, 1800, 20)),
    "PET without a lesion": ([make_scan(1, 3), make_scan(1.1, 9)], make_scan(1, 3, 0)),
    "PET with zero background": ([make_scan(0, 3), make_scan(0, 9)], make_scan(0, 5, 6)),
}


@pytest.mark.parametrize(("scans", "new_scan"), SCAN_CASES.values(), ids=SCAN_CASES)
def test_new_volume_is_mapped_to_the_training_intensities(tmp_path, scans, new_scan):
    for index, (image, mask) in enumerate([*scans, new_scan]):
        root = tmp_path / ("training" if index < len(scans) else "new")
        save_nifti(image, root / f"images/{index}.nii")
        save_nifti(mask, root / f"masks/{index}.nii")
    dataset, model = FolderDataset(tmp_path / "training"), make_small_segmenter()
    examples = model.prepare_training_examples(dataset)
    values = torch.cat([example.features.values[0] for example in examples])
    labels = torch.cat([example.mask for example in examples])
    threshold = (values[labels == 0].max() + values[labels == 1].min()) / 2
    metadata = load_stack(tmp_path / f"new/images/{len(scans)}.nii").metadata[0]
    new_values = model.extract_features(metadata.slice.image, None, metadata).values
    assert (new_values > threshold).float().mean() == pytest.approx(new_scan[1].mean(), abs=0.01)


def test_nifti_mask_with_scaled_integers_decodes_to_same_labels(tmp_path):
    save_nifti(GREY, tmp_path / "images/a.nii")
    path = save_nifti(MASK, tmp_path / "masks/a.nii")
    expected = torch.stack([labels for _, labels in FolderDataset(tmp_path)])
    make_nifti(MASK.astype(np.float32)).to_filename(path, dtype=np.int16)
    assert (nibabel.load(path).get_fdata() % 1).any()
    assert torch.stack([labels for _, labels in FolderDataset(tmp_path)]).equal(expected)


@pytest.mark.parametrize("skip_empty", [None, True])
def test_slices_with_only_first_class_scribbles_are_labelled(tmp_path, skip_empty):
    scribbles = np.zeros_like(MASK)
    scribbles[:, 3:5], scribbles[2, 15:17] = 1, 2
    save_imagej(GREY, tmp_path / "images/a.tif", "TYX")
    save_plain_tiff(scribbles, tmp_path / "scribbles/a.tif")
    dataset = FolderDataset(tmp_path, skip_empty=skip_empty)
    assert np.array_equal(torch.stack([labels for _, labels in dataset]), scribbles - 1)


@pytest.mark.parametrize("shape", [(3,), (4,), (2, 3)], ids=str)
def test_three_or_four_mask_slices_are_not_read_as_colour_channels(tmp_path, shape):
    image, mask = (np.resize(array[1:-1], (*shape, *array.shape[1:])) for array in (GREY, MASK))
    save_imagej(image, tmp_path / "images/a.tif", "TZYX"[-image.ndim :])
    (tmp_path / "masks").mkdir()
    tifffile.imwrite(tmp_path / "masks/a.tif", mask, photometric="rgb", planarconfig="separate")
    actual_labels = torch.stack([labels for _, labels in FolderDataset(tmp_path)])
    assert np.array_equal(actual_labels.reshape(mask.shape), mask)
    tifffile.imwrite(tmp_path / "masks/a.tif", mask[..., 1:], photometric="rgb", planarconfig="separate")
    with pytest.raises(InputError, match="the labels are 39×32"):
        FolderDataset(tmp_path)


def test_volume_channel_count_mismatch_is_reported(tmp_path):
    for channel_count in 2, 4:
        save_nifti(
            np.repeat(GREY[..., None, None], channel_count, -1), tmp_path / f"images/{channel_count}.nii"
        )
        save_nifti(MASK, tmp_path / f"masks/{channel_count}.nii")
    with pytest.raises(InputError, match="has 4 channels"):
        check_dataset(folder.load(tmp_path))


def test_dataset_contains_only_slices_with_scribbles(tmp_path):
    scribbles = np.zeros_like(MASK)
    scribbles[[1, 4], 15] = MASK[[1, 4], 15] + 1
    save_imagej(GREY, tmp_path / "images/a.tif")
    save_plain_tiff(scribbles.astype(np.int32), tmp_path / "scribbles/Labels.tif")
    dataset = FolderDataset(tmp_path)
    assert dataset.stems == ["a z2", "a z5"]
    assert np.array_equal(dataset[1][1], scribbles[4] - 1)


@pytest.mark.parametrize(
    ("labelled_slices", "skip_empty", "expected_slices"),
    [
        ([1, 3], None, [1, 3]),
        ([1, 3], False, range(DEPTH)),
        ([1, 2], None, range(DEPTH)),
        ([1, 2], True, [1, 2]),
        ([1, 2, 4], None, None),
    ],
)
def test_skip_empty_controls_unlabelled_slices(tmp_path, labelled_slices, skip_empty, expected_slices):
    mask = np.zeros_like(MASK)
    mask[labelled_slices] = MASK[labelled_slices]
    save_imagej(GREY, tmp_path / "images/a.tif")
    save_imagej(mask, tmp_path / "masks/a.tif")
    if expected_slices is None:
        with pytest.raises(InputError, match=r"beside 5 .*skip_empty"):
            FolderDataset(tmp_path)
    else:
        assert FolderDataset(tmp_path, skip_empty=skip_empty).stems == [
            f"a z{z + 1}" for z in expected_slices
        ]


@pytest.mark.parametrize("axis", [1, 2])
def test_masks_on_orthogonal_planes_are_read(tmp_path, axis):
    mask, plane = np.zeros_like(MASK), (slice(None),) * axis + (14,)
    mask[plane] = MASK[plane]
    save_imagej(GREY, tmp_path / "images/a.tif")
    save_imagej(mask, tmp_path / "masks/a.tif")
    actual_labels = torch.stack([labels for _, labels in FolderDataset(tmp_path)])
    assert np.array_equal(actual_labels[plane], MASK[plane])
    assert (actual_labels != UNLABELLED).sum() == MASK[plane].size


def test_stack_is_decoded_once_for_all_slices(tmp_path, monkeypatch):
    for name in "abc":
        save_nifti(GREY, tmp_path / f"images/{name}.nii.gz")
        save_nifti(MASK, tmp_path / f"masks/{name}.nii.gz")
    (tmp_path / "test.txt").write_text("c.nii.gz")
    splits = folder.load(tmp_path)
    with open_file(tmp_path / "images/a.nii.gz") as file:
        file_class = type(file)
    decoded_paths, read_raster = [], file_class.read_raster
    check_dataset(splits)
    monkeypatch.setattr(
        file_class, "read_raster", lambda file: decoded_paths.append(file.path) or read_raster(file)
    )
    assert len(list(splits.train)) == 2 * DEPTH
    assert decoded_paths
    assert len(decoded_paths) == len(set(decoded_paths))


@pytest.mark.parametrize(
    ("image_name", "write_mask", "error_pattern"),
    [
        (
            "a.tif",
            lambda directory: save_plain_tiff(MASK[1:], directory / "a.tif"),
            "stack of 5 slices, but .* of 6 slices",
        ),
        ("a.tif", lambda directory: save_plain_tiff(MASK[:, 1:], directory / "a.tif"), "40×31"),
        ("a.tif", lambda directory: save_image(MASK[2], directory / "a.png"), "is a 2D image, but"),
        ("a.png", lambda directory: save_plain_tiff(MASK, directory / "a.tif"), "is a 2D image"),
        ("a.nii", lambda directory: save_plain_tiff(MASK, directory / "a.tif"), "NIfTI"),
        (
            "a.nii",
            lambda directory: save_nifti(MASK, directory / "a.nii", AFFINE * [[-1], [1], [1], [1]]),
            "affine",
        ),
    ],
)
def test_mask_with_mismatched_geometry_is_rejected(tmp_path, image_name, write_mask, error_pattern):
    writers = {
        "a.tif": save_imagej,
        "a.nii": save_nifti,
        "a.png": lambda values, path: save_image(values[0], path),
    }
    writers[image_name](GREY, tmp_path / "images" / image_name)
    write_mask(tmp_path / "masks")
    with pytest.raises(InputError, match=f"masks.a.*{error_pattern}"):
        FolderDataset(tmp_path)


@pytest.mark.parametrize("retained_fraction", [0.02, 0.5, 0.9])
@pytest.mark.parametrize(
    ("write_stack", "name"),
    [(save_imagej, "a.tif"), (save_ome, "a.tif"), (save_nifti, "a.nii"), (save_nifti, "a.nii.gz")],
)
def test_truncated_stack_is_rejected(tmp_path, write_stack, name, retained_fraction):
    path = write_stack(GREY, tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        assert load_stack(path).metadata if read_header(path).stack else decode_raster(path)


def test_missing_slices_and_corrupt_chunks_are_rejected(tmp_path):
    path = save_ome(GREY, tmp_path / "a.tif")
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeZ="6"', 'SizeZ="9"'))
    with pytest.raises(InputError, match="slices are missing"):
        read_header(path)
    path = save_ome_zarr(GREY, tmp_path / "a.zarr")
    (path / "s0/c/0/0/0").write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"a\.zarr: cannot be read"):
        load_stack(path)
    shutil.rmtree(path / "s0")
    with pytest.raises(InputError, match=r"a\.zarr"):
        read_header(path)


def test_stack_size_limit_is_enforced_from_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30_000,) * 3)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    zarr.create_array(tmp_path / "a.zarr", shape=(9000,) * 3, dtype="u1", dimension_names=list("zyx"))
    tifffile.imwrite(
        tmp_path / "a.tif", shape=(200, 2000, 2000), dtype="u1", imagej=True, metadata={"axes": "ZYX"}
    )
    for name in "a.nii.gz", "a.zarr", "a.tif":
        with pytest.raises(InputError, match=f"{name}.*over the limit for a stack"):
            read_header(tmp_path / name)


def test_missing_nifti_extra_error_includes_install_command(tmp_path, monkeypatch):
    save_nifti(GREY, tmp_path / "images/a.nii.gz")
    save_nifti(MASK, tmp_path / "masks/a.nii.gz")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    monkeypatch.delitem(sys.modules, "jcas_torch.io.formats.nifti", raising=False)
    with pytest.raises(InputError, match=r'pip install "jcas-torch\[nifti\]"'):
        FolderDataset(tmp_path)


def test_mask_with_ambiguous_unnamed_axes_is_rejected(tmp_path):
    save_plain_tiff(np.stack([MASK, MASK], 1), tmp_path / "masks/a.tif")
    for image, axes, error_pattern in (
        (TIME_SERIES, "TZYXS", "of 2 slices"),
        (TIME_SERIES.swapaxes(0, 1), "ZTYXS", "name their axes"),
    ):
        save_ome(image, tmp_path / "images/a.tif", axes)
        with pytest.raises(InputError, match=error_pattern):
            FolderDataset(tmp_path)
