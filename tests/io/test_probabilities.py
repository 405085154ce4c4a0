"""Probabilities are written in their image's format, with its geometry and the classes as channels."""

import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import zarr

from jcas_torch.io.image import open_intensity_array
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import read_header, select_writer
from tests.maps import GRID_TRANSFORM, UTM_CRS, save_geotiff
from tests.volumes import AFFINE, save_imagej, save_ome, save_ome_zarr

LEGEND = Legend.from_classes(["background", "étang & <mare>", "c"])
VOXELS = np.zeros((2, 5, 18, 20), np.uint8)


def save_plain_zarr(path, version):
    names = ["z", "y", "x"]
    options = {"dimension_names": names} if version == 3 else {"attributes": {"_ARRAY_DIMENSIONS": names}}
    zarr.create_array(path, data=VOXELS[0], zarr_format=version, **options)


WRITERS_BY_FILENAME = {
    "imagej.tif": lambda path: save_imagej(VOXELS, path, "TZYX"),
    "depth_first.ome.tif": lambda path: save_ome(VOXELS, path, "ZTYX"),
    "shaped.tif": lambda path: tifffile.imwrite(path, VOXELS[0], metadata={"axes": "ZYX"}),
    "channels.zarr": lambda path: save_ome_zarr(np.stack([VOXELS] * 2, 1), path, "tczyx", 3),
    "volume2.zarr": lambda path: save_ome_zarr(VOXELS[0], path, "zyx", 2),
    "series3.zarr": lambda path: save_ome_zarr(VOXELS, path, "tzyx", 3),
    "plain2.zarr": lambda path: save_plain_zarr(path, 2),
    "plain3.zarr": lambda path: save_plain_zarr(path, 3),
    "series.nii.gz": lambda path: nibabel.Nifti1Image(VOXELS.T, AFFINE).to_filename(path),
}


def write_random_probabilities(image_path):
    writer = select_writer(image_path)
    slice_counts = [writer.header.stack.slice_count] if writer.header.stack else []
    maps = np.random.default_rng(0).random((3, *slice_counts, *writer.header.size), np.float32)
    writer.write_probabilities(
        path := image_path.with_name(f"out{writer.probabilities_suffix}"), maps, LEGEND
    )
    return path, maps


@pytest.mark.parametrize("name", WRITERS_BY_FILENAME)
def test_stack_probabilities_keep_geometry(tmp_path, name):
    WRITERS_BY_FILENAME[name](image_path := tmp_path / name)
    path, maps = write_random_probabilities(image_path)
    assert path.suffix == image_path.suffix
    assert read_header(path)._replace(channel_names=()) == read_header(image_path)._replace(channel_count=3)
    np.testing.assert_array_equal(open_intensity_array(path), np.moveaxis(maps, 0, -1))


def test_nifti_volume_has_classes_on_fourth_axis(tmp_path):
    nibabel.Nifti1Image(VOXELS[0].T, AFFINE).to_filename(tmp_path / "a.nii")
    path, maps = write_random_probabilities(tmp_path / "a.nii")
    select_writer(tmp_path / "a.nii").write_mask(tmp_path / "mask.nii", maps.argmax(0).astype(np.uint8))
    np.testing.assert_array_equal(nibabel.load(path).affine, AFFINE)
    np.testing.assert_array_equal(
        nibabel.load(path).get_fdata().argmax(3), nibabel.load(tmp_path / "mask.nii").dataobj
    )


def test_geotiff_probabilities_are_named_bands(tmp_path):
    path, maps = write_random_probabilities(save_geotiff(VOXELS[0, 0], tmp_path / "a.tif"))
    with rasterio.open(path) as file:
        assert (file.crs, file.transform, file.descriptions) == (UTM_CRS, GRID_TRANSFORM, LEGEND.names)
        np.testing.assert_array_equal(file.read(), maps)
