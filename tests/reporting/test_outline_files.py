"""Exported outlines are valid polygons, and the annotation readers rasterise them back to the mask."""

import json

import numpy as np
import pyogrio
import pytest
import roifile
import shapely
from rasterio import features
from rasterio.crs import CRS
from rasterio.transform import Affine, from_origin

from jcas_torch import FolderDataset
from jcas_torch.io.georeference import MapGrid
from jcas_torch.io.legend import Legend
from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.io.raster import NO_HEADER
from jcas_torch.measurement.connected_components import label_objects
from jcas_torch.measurement.outlines import trace_outlines
from jcas_torch.reporting.outline_files import iterate_outlines, write_geojson, write_imagej_rois
from tests.data.builders import save_image
from tests.maps import GRID_TRANSFORM, UTM_CRS, save_geotiff

LEGEND = Legend.from_classes(["background", "grade-1", "grade-2", "é/b"])


def make_noisy_labels(seed, size=(24, 31)):
    """Return labels with holes, islands in holes, and pixels that share only a corner."""
    return np.random.default_rng(seed).choice(4, size, p=[0.25, 0.55, 0.1, 0.1]).astype(np.uint8)


def trace_labels(labels):
    return iterate_outlines([label_objects(labels, [1, 2, 3])], None, NO_HEADER)


def read_class_names(root, **options):
    dataset = FolderDataset(root, **options)
    return np.array(dataset.classes)[dataset[0][1].numpy()]


@pytest.mark.parametrize("block_size", [3, 100])
@pytest.mark.parametrize("seed", range(3))
def test_each_object_is_one_valid_geometry_with_its_pixels(block_size, seed):
    object_ids = label_objects(make_noisy_labels(seed), [1, 2, 3]).object_ids[...]
    with use_limits(SizeLimits(array_block_size=block_size)):
        outlines = list(trace_outlines(object_ids))
    ids, geometries = zip(*outlines, strict=True)
    assert sorted(ids) == list(range(1, object_ids.max() + 1))
    assert shapely.is_valid(geometries).all()
    assert shapely.area(geometries).tolist() == np.bincount(object_ids.ravel())[list(ids)].tolist()
    np.testing.assert_array_equal(
        features.rasterize(zip(geometries, ids, strict=True), object_ids.shape), object_ids
    )


def test_completed_objects_are_yielded_before_later_blocks_are_read():
    read_windows = []

    class RecordingArray(np.ndarray):
        def __getitem__(self, window):
            read_windows.append(window)
            return np.asarray(self)[window]

    object_ids = np.zeros((40, 20), np.uint16)
    object_ids[2:4, 2:4], object_ids[5:14, 5:14] = 1, 2
    with use_limits(SizeLimits(array_block_size=10)):
        read_counts = [len(read_windows) for _ in trace_outlines(object_ids.view(RecordingArray))]
    assert (read_counts, len(read_windows)) == ([1, 4], 8)


def test_object_over_vertex_limit_is_cut_into_parts():
    object_ids = (make_noisy_labels(0) == 1).astype(np.uint16)
    with use_limits(SizeLimits(array_block_size=8, max_outline_vertices=100)):
        geometries = [geometry for _, geometry in trace_outlines(object_ids)]
    assert shapely.get_num_coordinates(geometries).max() < 250
    assert shapely.area(geometries).sum() == object_ids.sum()
    np.testing.assert_array_equal(features.rasterize(geometries, object_ids.shape), object_ids)


@pytest.mark.parametrize("suffix", [".geojson", ".zip"])
@pytest.mark.parametrize("seed", range(3))
def test_pixel_outlines_are_read_back_exactly(tmp_path, suffix, seed):
    labels = make_noisy_labels(seed)
    path = save_image(labels, tmp_path / "images/a.png").with_suffix(suffix)
    if suffix == ".zip":
        write_imagej_rois(path, trace_labels(labels), LEGEND)
    else:
        write_geojson(path, trace_labels(labels), LEGEND, None)
    np.testing.assert_array_equal(read_class_names(tmp_path), np.array(LEGEND.names)[labels])


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (UTM_CRS, GRID_TRANSFORM @ Affine.rotation(30)),
        ("+proj=laea +lat_0=12 +lon_0=34 +ellps=GRS80", from_origin(0, 0, 3, 2)),
        ("EPSG:4326", from_origin(10, 60, 1e-6, 1e-6)),
    ],
)
def test_map_outlines_have_crs_and_are_read_back_exactly(tmp_path, crs, transform):
    labels, crs = make_noisy_labels(0), CRS.from_user_input(crs)
    image_path = save_geotiff(labels, tmp_path / "images/a.tif", crs, transform)
    write_geojson(path := tmp_path / "a.geojson", trace_labels(labels), LEGEND, MapGrid.from_path(image_path))
    assert CRS.from_user_input(pyogrio.read_info(path)["crs"]) == crs
    np.testing.assert_array_equal(read_class_names(tmp_path, background=True), np.array(LEGEND.names)[labels])


def test_outlines_carry_class_colour_and_object_id(tmp_path):
    labels = np.zeros((5, 70_000), np.uint8)
    labels[1:4, 1:4], labels[2, 2], labels[1:3, 69_000:69_004] = 1, 0, 2
    write_geojson(tmp_path / "a.geojson", trace_labels(labels), LEGEND, None)
    feature = json.loads((tmp_path / "a.geojson").read_bytes())["features"][0]
    assert feature["properties"]["classification"] == {"name": "grade-1", "color": list(LEGEND.colours[1])}
    assert feature["properties"]["measurements"] == {"object": 1}
    write_imagej_rois(tmp_path / "a.zip", trace_labels(labels), LEGEND)
    ring, box = roifile.roiread(tmp_path / "a.zip")
    assert (ring.name, ring.composite, ring.stroke_color[1:]) == ("grade-1-1", True, bytes(LEGEND.colours[1]))
    assert (box.name, box.composite) == ("grade-2-2", False)
    assert shapely.Polygon(box.coordinates()).equals(shapely.box(69_000, 1, 69_004, 3))
