"""Format detection, mask writers, and the pages of multi-page masks."""

import pickle

import numpy as np
import pytest
import tifffile

from jcas_torch import FolderDataset, InputError
from jcas_torch.data.masks.reader import MaskSource, count_pages
from jcas_torch.io.formats.base import ImageFile
from jcas_torch.io.image import decode_raster, open_intensity_array, read_image
from jcas_torch.io.registry import MASK_FORMATS, FileFormat, detect_format, open_file, select_writer
from tests.data.builders import save_image
from tests.maps import save_geotiff
from tests.volumes import DEPTH, make_volume, save_imagej, save_nifti, save_ome_zarr, save_plain_tiff

IMAGE, MASK = make_volume(0)
GREY = IMAGE[..., 0]


@pytest.mark.parametrize("file_format", MASK_FORMATS, ids=lambda file_format: file_format.class_name)
def test_registry_entry_resolves_to_image_file_class(tmp_path, file_format):
    assert issubclass(file_format.load_class(tmp_path), ImageFile)


def test_format_is_detected_by_signature_regardless_of_suffix(tmp_path):
    tifffile.imwrite(tmp_path / "a.png", GREY[0])
    save_image(GREY[0], tmp_path / "b.tif", format="PNG")
    for name in "a.png", "b.tif":
        np.testing.assert_array_equal(decode_raster(tmp_path / name).pixels[..., 0], GREY[0])


def test_one_entry_registers_a_format(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        np.save(file, MASK[1])
    formats = [FileFormat("numpy:NumpyFile", (".bin",), (b"\x93NUMPY",))]
    assert detect_format(path, formats) == formats[0]
    np.testing.assert_array_equal(decode_raster(path, formats=formats).pixels[..., 0], MASK[1])


def test_numpy_file_is_not_accepted_as_image(tmp_path):
    np.save(tmp_path / "a.npy", GREY[0])
    with pytest.raises(InputError, match=r"a\.npy: is in the unsupported NumPy format"):
        read_image(tmp_path / "a.npy")


def test_open_file_wraps_errors_and_closes_file(tmp_path):
    path = save_plain_tiff(MASK, tmp_path / "a.tif")
    with pytest.raises(InputError, match=r"a\.tif: cannot be read"), open_file(path) as file:
        file.read_page(DEPTH)
    assert file.file.filehandle.closed


@pytest.mark.parametrize(
    ("save_file", "slices", "name", "mask_format", "expected_suffixes"),
    [
        (save_image, 1, "a.jpg", "auto", (".png", ".tif")),
        (save_image, 1, "a.jpg", "tiff", (".tif", ".tif")),
        (save_plain_tiff, 1, "a.tiff", "auto", (".png", ".tif")),
        (save_geotiff, 1, "a.gtif", "auto", (".tif", ".tif")),
        (save_geotiff, 1, "a.gtif", "png", (".png", ".tif")),
        (save_imagej, slice(None), "a.tiff", "png", (".tif", ".tif")),
        (save_nifti, slice(None), "a.nii.gz", "tiff", (".nii.gz", ".nii.gz")),
        (save_ome_zarr, slice(None), "a.zarr", "png", (".zarr", ".zarr")),
    ],
)
def test_selected_writer_round_trips_mask(tmp_path, save_file, slices, name, mask_format, expected_suffixes):
    image_path = save_file(GREY[slices], tmp_path / name)
    writer = pickle.loads(pickle.dumps(select_writer(image_path, mask_format)))
    assert (writer.suffix, writer.object_id_writer.suffix) == expected_suffixes
    mask = (open_intensity_array(image_path)[..., 0] > 128).astype(np.uint8)
    writer.write_mask(mask_path := tmp_path / f"mask{writer.suffix}", mask)
    np.testing.assert_array_equal(open_intensity_array(mask_path)[..., 0], mask)


@pytest.mark.parametrize(("name", "suffix"), [("a.nii", ".nii"), ("a.zarr", ".zarr"), ("a.tif", ".png")])
def test_writer_is_selected_for_missing_file(tmp_path, name, suffix):
    assert select_writer(tmp_path / name).suffix == suffix


@pytest.mark.parametrize(("name", "save_file"), [("a.tif", tifffile.imwrite), ("a.npy", np.save)])
def test_mask_source_reads_one_page(tmp_path, name, save_file):
    save_file(path := tmp_path / name, GREY)
    assert count_pages(path) == DEPTH
    for page_index in range(DEPTH):
        np.testing.assert_array_equal(
            MaskSource(path, page_index).read_raster().pixels[..., 0], GREY[page_index]
        )


def test_page_error_names_file_and_page_number(tmp_path):
    for index in range(DEPTH):
        save_image(GREY[index], tmp_path / f"images/{index}.png")
    masks = MASK.astype(np.float32)
    masks[2, 0, 0] = 0.5
    save_plain_tiff(masks, tmp_path / "masks/stack.tif")
    with pytest.raises(InputError, match=r"stack\.tif \(page 3\): a mask must contain integers"):
        FolderDataset(tmp_path)
