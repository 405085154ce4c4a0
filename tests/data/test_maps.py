"""Tests of georeferenced labels: masks with nodata or on a different grid, and polygons."""

import json
import sys

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio import warp
from rasterio.transform import Affine

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.io.limits import SizeLimits, use_limits
from tests.data.builders import CLASS_COLOURS, IMAGE_SIZE, IMAGES, MASKS, save_image, stack_labels
from tests.maps import GRID_TRANSFORM, UTM_CRS, make_box, save_geotiff, save_shapes

UNDEFINED_CRS = 'LOCAL_CS["Undefined Cartesian SRS",UNIT["metre",1]]'

MASK = MASKS[0]
VALID_COLUMNS = np.arange(IMAGE_SIZE[1]) < 50

BOXES = [(8, 10, 14, 16), (4, 6, 30, 28), (20, 40, 44, 60)]
"""The first box is contained in the second."""
SHAPES = [make_box(*bounds) for bounds in BOXES]


def rasterize_boxes(*classes, fill_value=UNLABELLED):
    mask = np.full(IMAGE_SIZE, fill_value)
    for (top, left, bottom, right), label in reversed(list(zip(BOXES, classes, strict=True))):
        mask[top:bottom, left:right] = label
    return mask[None]


@pytest.fixture
def root(tmp_path):
    save_geotiff(IMAGES[0], tmp_path / "images/a.tif")
    return tmp_path


@pytest.mark.parametrize(
    ("dtype", "nodata", "declared_nodata"), [("uint8", 0, 0), ("int16", 99, 99), ("float32", np.nan, None)]
)
def test_mask_nodata_is_unlabelled(root, dtype, nodata, declared_nodata):
    save_geotiff(
        np.where(VALID_COLUMNS, MASK + 1, nodata).astype(dtype), root / "masks/a.tif", nodata=declared_nodata
    )
    dataset = FolderDataset(root)
    assert dataset.legend.values == (1, 2, 3, 4)
    np.testing.assert_array_equal(stack_labels(dataset)[0], np.where(VALID_COLUMNS, MASK, UNLABELLED))


def test_class_values_start_at_one_if_nodata_is_zero(root):
    save_geotiff(np.where(MASK == 3, 0, MASK), root / "masks/a.tif", nodata=0)
    (root / "classes.txt").write_text("leaf\nstem\nfruit")
    assert FolderDataset(root).legend.values == (1, 2, 3)


@pytest.mark.parametrize("coloured", [False, True])
def test_single_class_with_nodata_error_suggests_background_option(root, coloured):
    binary_mask = (MASK == 2).astype(np.uint8)
    save_geotiff(CLASS_COLOURS[binary_mask] if coloured else binary_mask, root / "masks/a.tif", nodata=0)
    with pytest.raises(InputError, match=r"a\.tif.*dataset\.background=true"):
        FolderDataset(root)
    np.testing.assert_array_equal(stack_labels(FolderDataset(root, background=True))[0], binary_mask)


def test_mask_with_different_extent_and_resolution_is_aligned(root):
    upsampled_mask = MASK[:, 10:].repeat(2, 0).repeat(2, 1)
    transform = GRID_TRANSFORM @ Affine.translation(10, -3) @ Affine.scale(0.5)
    save_geotiff(np.pad(upsampled_mask, ((6, 0), (0, 30))), root / "masks/a.tif", transform=transform)
    expected = np.where(np.arange(IMAGE_SIZE[1]) < 10, UNLABELLED, MASK)
    np.testing.assert_array_equal(stack_labels(FolderDataset(root))[0], expected)


def test_mask_in_different_crs_is_reprojected(root):
    geographic_mask, transform = warp.reproject(
        MASK, src_transform=GRID_TRANSFORM, src_crs=UTM_CRS, dst_crs="EPSG:4326", dst_resolution=2e-5
    )
    save_geotiff(geographic_mask[0], root / "masks/a.tif", "EPSG:4326", transform)
    assert (stack_labels(FolderDataset(root))[0] == MASK).mean() > 0.99


def test_per_class_masks_are_aligned(root):
    for name, label in ("leaf", 1), ("stem", 2):
        class_mask = (label == MASK)[2:40, 3:50].astype(np.uint8)
        save_geotiff(
            class_mask,
            root / f"masks/{name}/a.tif",
            transform=GRID_TRANSFORM @ Affine.translation(3, 2),
            nodata=0,
        )
    np.testing.assert_array_equal(stack_labels(FolderDataset(root))[0], np.where(MASK == 3, 0, MASK))


def test_mask_without_overlap_is_rejected(root):
    save_geotiff(MASK, root / "masks/a.tif", transform=GRID_TRANSFORM @ Affine.translation(500, 0))
    with pytest.raises(InputError, match=r"masks/a\.tif.*extent"):
        FolderDataset(root)


@pytest.mark.parametrize(
    ("name", "crs"),
    [("polygons/a.shp", UTM_CRS), ("masks/a.geojson", "EPSG:4326"), ("survey.gpkg", "EPSG:3857")],
)
def test_polygons_are_rasterized_to_labels(root, name, crs):
    save_shapes(SHAPES, root / name, crs, id=[7, 8, 9], Class_Name=["pond", "lawn", "pond"])
    dataset = FolderDataset(root)
    assert dataset.classes == ["lawn", "pond"]
    assert dataset.legend.values == (1, 2)
    np.testing.assert_array_equal(stack_labels(dataset), rasterize_boxes(1, 0, 1))
    np.testing.assert_array_equal(
        stack_labels(FolderDataset(root, background=True)), rasterize_boxes(2, 1, 2, fill_value=0)
    )


def test_numeric_polygon_attribute_keeps_values_and_uses_table_names(root):
    save_shapes(SHAPES, root / "polygons/a.gpkg", height=[1.5, 2, 3], cover=[30, 10, 20])
    (root / "classes.txt").write_text("lawn\nbrick\npond")
    with pytest.raises(InputError, match=r"height, cover.*dataset\.attribute"):
        FolderDataset(root)
    with pytest.raises(InputError, match="whole number"):
        FolderDataset(root, attribute="height")
    dataset = FolderDataset(root, attribute="cover")
    assert dataset.classes == ["lawn", "brick", "pond"]
    assert dataset.legend.values == (10, 20, 30)
    np.testing.assert_array_equal(stack_labels(dataset), rasterize_boxes(2, 0, 1))


def test_per_class_polygon_files_label_all_overlapping_images(root):
    save_geotiff(IMAGES[1], root / "images/b.tif", transform=GRID_TRANSFORM @ Affine.translation(32, 0))
    save_geotiff(IMAGES[2], root / "images/far.tif", transform=GRID_TRANSFORM @ Affine.translation(900, 0))
    save_shapes(SHAPES[1:2], root / "polygons/lawn.geojson")
    with pytest.raises(InputError, match=r"dataset\.background=true"):
        FolderDataset(root)
    save_shapes(SHAPES[::2], root / "polygons/pond.geojson")
    dataset = FolderDataset(root)
    assert dataset.stems == ["a", "b"]
    assert dataset.classes == ["lawn", "pond"]
    np.testing.assert_array_equal(stack_labels(dataset)[1, :, :32], rasterize_boxes(1, 0, 1)[0, :, 32:])


def write_geojson(path, shapes):
    features = [
        {"type": "Feature", "geometry": shapely.geometry.mapping(shape), "properties": {"class": label}}
        for label, shape in enumerate(shapes)
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def compute_pixel_degrees(crs, transform):
    """Return the longitude, from 0 to 360, and the latitude of each pixel centre."""
    x, y = transform @ (np.indices(IMAGE_SIZE)[::-1].reshape(2, -1) + 0.5)
    longitudes, latitudes = np.reshape(warp.transform(crs, "EPSG:4326", x, y), (2, *IMAGE_SIZE))
    return longitudes % 360, latitudes


def test_long_edges_stay_straight_in_their_own_crs(root):
    latitudes = compute_pixel_degrees(UTM_CRS, GRID_TRANSFORM)[1]
    border = latitudes[20:22, 0].mean()
    write_geojson(root / "a.geojson", [shapely.box(-180, border, 180, 90), shapely.box(5, 40, 25, border)])
    np.testing.assert_array_equal(stack_labels(FolderDataset(root))[0], latitudes < border)


ANTIMERIDIAN_GRIDS = {
    "EPSG:32660": Affine(1000, 0, 790_000, 0, -1000, 1_900_000),
    "EPSG:4326": Affine(0.01, 0, 179.7, 0, -0.01, 17.2),
}


@pytest.mark.parametrize("crs", ANTIMERIDIAN_GRIDS)
@pytest.mark.parametrize("spans", [[(179.9, -179.9)], [(179.9, 180.1)], [(179.9, 180), (-180, -179.9)]])
def test_polygons_cross_the_antimeridian(tmp_path, crs, spans):
    save_geotiff(IMAGES[0], tmp_path / "images/a.tif", crs, ANTIMERIDIAN_GRIDS[crs])
    crossing_shape = shapely.MultiPolygon([shapely.box(west, 16, east, 18) for west, east in spans])
    write_geojson(tmp_path / "a.geojson", [crossing_shape, shapely.box(-179.8, 16, -179, 18)])
    longitudes = compute_pixel_degrees(crs, ANTIMERIDIAN_GRIDS[crs])[0]
    expected = np.select([np.abs(longitudes - 180) < 0.1, longitudes > 180.2], [0, 1], UNLABELLED)
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path))[0], expected)


@pytest.mark.parametrize("west", [179, -181])
def test_raster_mask_crosses_the_antimeridian(tmp_path, west):
    save_geotiff(IMAGES[0], tmp_path / "images/a.tif", "EPSG:32660", ANTIMERIDIAN_GRIDS["EPSG:32660"])
    mask = np.tile(np.arange(20, dtype=np.uint8) // 10, (20, 1))
    save_geotiff(mask, tmp_path / "masks/a.tif", "EPSG:4326", Affine(0.1, 0, west, 0, -0.1, 18))
    longitudes = compute_pixel_degrees("EPSG:32660", ANTIMERIDIAN_GRIDS["EPSG:32660"])[0]
    assert (stack_labels(FolderDataset(tmp_path))[0] == (longitudes > 180)).mean() > 0.99


@pytest.mark.parametrize("image_crs", [UTM_CRS, UNDEFINED_CRS, None])
def test_undefined_cartesian_polygons_are_in_image_coordinates(tmp_path, image_crs):
    if image_crs:
        save_geotiff(IMAGES[0], tmp_path / "images/a.tif", image_crs)
        shapes = SHAPES
    else:
        save_image(IMAGES[0], tmp_path / "images/a.png")
        shapes = [shapely.box(left, -bottom, right, -top) for top, left, bottom, right in BOXES]
    pyogrio.raw.write(
        tmp_path / "a.gpkg",
        shapely.to_wkb(shapes),
        [np.arange(3)],
        ["class"],
        crs=UNDEFINED_CRS,
        geometry_type="Polygon",
    )
    np.testing.assert_array_equal(stack_labels(FolderDataset(tmp_path)), rasterize_boxes(0, 1, 2))


def test_geojson_without_crs_uses_image_crs(root):
    write_geojson(root / "a.geojson", SHAPES)
    np.testing.assert_array_equal(stack_labels(FolderDataset(root)), rasterize_boxes(0, 1, 2))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["a.shp", "a.gpkg", "a.geojson"])
@pytest.mark.parametrize("retained_fraction", [0, 0.6])
def test_corrupt_polygon_file_error_includes_filename(root, name, retained_fraction):
    path = save_shapes(SHAPES, root / name, label=["a", "b", "c"])
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        FolderDataset(root)


def test_unalignable_ambiguous_or_oversized_polygon_files_are_rejected(root):
    path = save_shapes([make_box(900, 0, 910, 9)], root / "a.gpkg", label=["a"])
    with pytest.raises(InputError, match="none of its shapes lies on a"):
        FolderDataset(root)
    save_shapes(SHAPES, path, layer="more", label=["a", "b", "c"])
    with pytest.raises(InputError, match="has the layers a, more"):
        FolderDataset(root)
    with use_limits(SizeLimits(max_vector_file_bytes=10)), pytest.raises(InputError, match="over the limit"):
        FolderDataset(root)
    (root / "images/a.tif").unlink()
    save_image(IMAGES[0], root / "images/a.png")
    with pytest.raises(InputError, match="GeoTIFF"):
        FolderDataset(root)


def test_geotiff_without_geo_extra_gives_install_command(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "rasterio", None)
    monkeypatch.delitem(sys.modules, "jcas_torch.io.georeference", raising=False)
    save_geotiff(MASK, root / "masks/a.tif")
    with pytest.raises(InputError, match=r"pip install \"jcas-torch\[geo\]\""):
        FolderDataset(root)
