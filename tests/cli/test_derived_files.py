"""Reuse of the stored object ids by the derived files that a later run adds."""

import numpy as np
import pytest
import zarr

from jcas_torch.cli.infer.derived_files import DerivedFiles
from jcas_torch.cli.infer.output_directory import INSTANCE_MAPS_DIRECTORY, OVERLAYS_DIRECTORY
from jcas_torch.data.results.manifest import ObjectOptions
from jcas_torch.geometry import Window
from jcas_torch.io.legend import Legend
from jcas_torch.io.limits import get_limits, use_limits
from jcas_torch.io.registry import read_header, select_writer
from tests.cli.test_out_of_core import TILED_TIFF_OPTIONS, save_tiff
from tests.data.builders import save_image
from tests.large import IMAGE, SMALL_LIMITS
from tests.maps import save_geotiff
from tests.volumes import save_imagej, save_nifti, save_ome, save_ome_zarr, save_plain_tiff

SERIES = np.zeros((2, 3, 9, 11), np.uint8)
"""T×Z×H×W. Three slices could be mistaken for colours."""

WRITERS_BY_FILENAME = {
    "photo.png": lambda path: save_image(IMAGE, path),
    "map.tif": lambda path: save_geotiff(IMAGE, path),
    "large_map.tif": lambda path: save_geotiff(IMAGE, path),
    "large.tif": lambda path: save_tiff(IMAGE, path, **TILED_TIFF_OPTIONS),
    "large.zarr": lambda path: zarr.create_array(path, data=IMAGE, chunks=(32, 32, 3)),
    "pages.tif": lambda path: save_plain_tiff(np.concatenate(SERIES), path),
    "volume.tif": lambda path: save_imagej(SERIES[0], path),
    "video.tif": lambda path: save_imagej(SERIES[0], path, "TYX"),
    "hyperstack.tif": lambda path: save_imagej(SERIES, path, "TZYX"),
    "depth_first.ome.tif": lambda path: save_ome(SERIES, path, "ZTYX"),
    "volume.ome.zarr": lambda path: save_ome_zarr(SERIES, path, "tzyx"),
    "volume.nii.gz": lambda path: save_nifti(SERIES[0], path),
}


@pytest.mark.parametrize("name", WRITERS_BY_FILENAME)
def test_stored_object_ids_restore_object_maps(tmp_path, name):
    WRITERS_BY_FILENAME[name](image_path := tmp_path / name)
    with use_limits(SMALL_LIMITS if name.startswith("large") else get_limits()):
        header = read_header(image_path)
        shape = (header.stack.slice_count, *header.size) if header.stack else IMAGE.shape[:2]
        labels = np.random.default_rng(0).choice(3, shape, p=(0.8, 0.1, 0.1)).astype(np.uint8)
        arguments = (
            image_path,
            name,
            labels,
            Legend.from_classes(["background", "a", "b"]),
            ObjectOptions(min_size=2),
        )
        original = DerivedFiles(*arguments)
        ids_path = tmp_path / f"ids{select_writer(image_path).object_id_writer.suffix}"
        original.get_writer(INSTANCE_MAPS_DIRECTORY)(ids_path)
        restored = DerivedFiles(*arguments, object_ids_path=ids_path)
        for actual, expected in zip(restored.object_maps, original.object_maps, strict=True):
            assert expected.object_count > 1
            np.testing.assert_array_equal(actual.labels, expected.labels)
            for window in Window.from_size(expected.object_ids.shape).split_blocks(64):
                np.testing.assert_array_equal(actual.object_ids[window], expected.object_ids[window])
        original.get_writer(OVERLAYS_DIRECTORY)(expected_path := tmp_path / "expected.png")
        restored.get_writer(OVERLAYS_DIRECTORY)(actual_path := tmp_path / "actual.png")
        assert actual_path.read_bytes() == expected_path.read_bytes()
