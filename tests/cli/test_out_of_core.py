"""Out-of-core images, which are read and written in windows."""

import json
import sys

import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from numcodecs import Pickle
from rasterio.features import rasterize
from rasterio.transform import Affine
from skimage.measure import label

from jcas_torch import UNLABELLED, FolderDataset, InputError, Segmenter
from jcas_torch.data.results.reader import read_results
from jcas_torch.geometry import Window
from jcas_torch.io.image import decode_raster
from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.io.registry import read_header
from jcas_torch.reporting.overlay_image import render_result_overlay
from tests.cli.commands import (
    assert_success,
    read_file_tree,
    read_json,
    read_summary,
    run_infer_command,
    run_train_command,
)
from tests.cli.ranks import run_ranks
from tests.cli.test_measurements import read_object_rows
from tests.data.builders import save_image
from tests.large import IMAGE, MASK, SMALL_LIMITS
from tests.maps import GRID_TRANSFORM, make_box, save_geotiff, save_shapes
from tests.scenes import read_image_array

TILED_TIFF_OPTIONS = {"tile": (32, 32), "compression": "zlib"}
TEST_WINDOW = Window.from_corner((30, 5), (40, 94))

BLOCK_LOGGING_SCRIPT = """
import sys
from jcas_torch.cli.infer.command import main
from jcas_torch.inference.out_of_core import OutOfCoreSource

segment = OutOfCoreSource._segment_block
OutOfCoreSource._segment_block = lambda self, block: sys.stderr.write("block\\n") and segment(self, block)
main()
"""
"""Runs infer.py, and writes a line to stderr for each block that it segments."""


@pytest.fixture
def small_limits(run_directory):
    with use_limits(SMALL_LIMITS):
        yield


def save_tiff(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, **options)
    return path


def save_ome_zarr(path, version):
    group = zarr.open_group(path, mode="w", zarr_format=version)
    group.create_array("s0", data=IMAGE.transpose(2, 0, 1)[None, :, None], chunks=(1, 1, 1, 32, 32))
    spatial_axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    transformations = [
        {"type": "scale", "scale": [1, 1, 1, 500, 250]},
        {"type": "translation", "translation": [0, 0, 0, 7, 9]},
    ]
    multiscale = {
        "axes": [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}, *spatial_axes],
        "datasets": [{"path": "s0", "coordinateTransformations": transformations}],
    }
    ome = {"multiscales": [multiscale | ({"version": "0.4"} if version == 2 else {})]}
    group.attrs.update(ome if version == 2 else {"ome": ome | {"version": "0.5"}})
    return multiscale


def save_pyramid_tiff(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(IMAGE, subifds=1, **TILED_TIFF_OPTIONS)
        file.write(IMAGE[::2, ::2], subfiletype=1, **TILED_TIFF_OPTIONS)


WRITERS_BY_FILENAME = {
    "tiled.tif": lambda path: save_tiff(IMAGE, path, **TILED_TIFF_OPTIONS),
    "pyramid.ome.tif": save_pyramid_tiff,
    "strips.tif": lambda path: save_tiff(IMAGE, path, rowsperstrip=8, compression="lzw"),
    "plain.tif": lambda path: save_tiff(IMAGE.astype(">u2"), path, byteorder=">", photometric="rgb"),
    "pages.tif": lambda path: save_tiff(
        IMAGE.transpose(2, 0, 1),
        path,
        ome=True,
        photometric="minisblack",
        metadata={"axes": "CYX"},
        **TILED_TIFF_OPTIONS,
    ),
    "opaque.tif": lambda path: save_tiff(
        np.dstack([IMAGE, np.full_like(MASK, 255)]), path, **TILED_TIFF_OPTIONS
    ),
    "plain.zarr": lambda path: zarr.create_array(path, data=IMAGE, chunks=(32, 32, 3)),
    "named.zarr": lambda path: zarr.create_array(path, data=IMAGE.T, dimension_names=["band", "x", "y"]),
    "old.ome.zarr": lambda path: save_ome_zarr(path, 2),
}


@pytest.mark.parametrize("name", WRITERS_BY_FILENAME)
@pytest.mark.usefixtures("small_limits")
def test_window_read_matches_image_crop(tmp_path, name):
    WRITERS_BY_FILENAME[name](path := tmp_path / name)
    assert read_header(path).is_large
    np.testing.assert_array_equal(decode_raster(path, TEST_WINDOW).pixels, IMAGE[TEST_WINDOW.spans])
    with pytest.raises(InputError, match="decoded whole"):
        decode_raster(path)


@pytest.mark.usefixtures("small_limits")
def test_band_that_is_zero_in_one_window_is_not_treated_as_alpha(tmp_path):
    infrared = IMAGE[..., 0].copy()
    infrared[TEST_WINDOW] = 0
    path = save_tiff(np.dstack([IMAGE, infrared]), tmp_path / "a.tif", **TILED_TIFF_OPTIONS)
    assert decode_raster(path, TEST_WINDOW).pixels.shape[2] == 4


def test_pixel_size_is_read_from_aperio_description(tmp_path):
    description = "Aperio Image Library v12\r\n120x128 (32x32) |AppMag = 20|MPP = 0.4990|Left = 2"
    path = save_tiff(IMAGE, tmp_path / "a.svs", description=description, metadata=None, **TILED_TIFF_OPTIONS)
    assert read_header(path).pixel_size == (0.499, 0.499)


def test_out_of_core_geotiff_results_match_in_memory_results(run_directory, tmp_path, request):
    nodata_mask = np.add.outer(*map(np.arange, MASK.shape)) < 90
    pixels = np.where(nodata_mask[..., None], np.uint8(0), IMAGE)
    save_geotiff(pixels, tmp_path / "in/a.tif", nodata=0, tiled=True, blockxsize=32, blockysize=32)
    save_geotiff(MASK, tmp_path / "truth/a.tif")
    extra_arguments = "overlays=true", "objects=true", "masks=truth"
    in_memory_output, output_directory = tmp_path / "whole", tmp_path / "out"
    assert_success(run_infer_command(run_directory, "in", in_memory_output, *extra_arguments))
    request.getfixturevalue("small_limits")
    assert_success(run_infer_command(run_directory, "in", output_directory, *extra_arguments))

    with rasterio.open(output_directory / "masks/a.tif") as file:
        assert (file.transform, file.overviews(1), file.block_shapes) == (GRID_TRANSFORM, [4], [(32, 32)])
        labels = file.read(1)
    assert ((labels == 255) == nodata_mask).all()
    assert (labels == tifffile.imread(in_memory_output / "masks/a.tif")).mean() > 0.96
    assert {row["class"]: int(row["pixels"]) for row in read_summary(output_directory)} == {
        name: (labels == class_index).sum() for class_index, name in enumerate(("lawn", "brick", "pond"))
    }
    instance_map = tifffile.imread(output_directory / "objects/a.tif")
    rows = read_object_rows(output_directory)
    assert len(rows) == instance_map.max() == label(labels, background=255).max()
    assert float(rows[0]["mean_2"]) == pytest.approx(IMAGE[instance_map == 1, 1].mean())
    expected = render_result_overlay(IMAGE[::3, ::3], labels[::3, ::3], read_results(output_directory).legend)
    np.testing.assert_array_equal(read_image_array(output_directory / "overlays/a.png"), expected)
    scores = read_json(output_directory / "metrics.json")
    assert scores["test"]["full"]["accuracy"] == pytest.approx(100 * (labels == MASK)[~nodata_mask].mean())
    assert "Wrote 0 of 1" in assert_success(
        run_infer_command(run_directory, "in", output_directory, *extra_arguments)
    )
    assert read_json(output_directory / "metrics.json") == scores

    save_geotiff(MASK, output_directory / "masks/a.tif", tiled=True, blockxsize=32, blockysize=32)
    assert_success(run_infer_command(run_directory, "in", output_directory, "outlines=geojson"))
    assert len(read_object_rows(output_directory)) == label(MASK, background=255).max()
    shapes = [
        (feature["geometry"], 1 + ["lawn", "brick", "pond"].index(feature["properties"]["class"]))
        for feature in read_json(output_directory / "outlines/a.geojson")["features"]
    ]
    np.testing.assert_array_equal(rasterize(shapes, MASK.shape, transform=GRID_TRANSFORM), MASK + 1)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.usefixtures("small_limits")
def test_ome_zarr_mask_preserves_axes_and_spacing(run_directory, tmp_path, output_directory, version):
    source_multiscale = save_ome_zarr(tmp_path / "a.ome.zarr", version)
    assert_success(run_infer_command(run_directory, "a.ome.zarr", output_directory, "objects=true"))
    group = zarr.open_group(output_directory / "masks/a.ome.zarr", mode="r")
    (mask_multiscale,) = (group.attrs if version == 2 else group.attrs["ome"])["multiscales"]
    assert group.metadata.zarr_format == version
    assert mask_multiscale["axes"] == source_multiscale["axes"]
    finest, coarser = (level["coordinateTransformations"] for level in mask_multiscale["datasets"])
    assert finest == source_multiscale["datasets"][0]["coordinateTransformations"]
    assert coarser[0]["scale"] == [1, 1, 1, 2000, 1000]
    assert (group["1"][...] == group["0"][..., ::4, ::4]).all()
    assert group["0"].shape == (1, 1, 1, *MASK.shape)
    assert (group["0"][...] == MASK).mean() > 0.9
    row = read_object_rows(output_directory)[0]
    assert (row["unit"], float(row["area"])) == ("um", int(row["pixels"]) / 8)


def test_zarr_output_is_cached_replaced_or_preserved_as_one_file(run_directory, tmp_path, output_directory):
    image = zarr.create_array(tmp_path / "in/a.zarr", data=IMAGE[:32, :40])
    assert_success(run_infer_command(run_directory, "in", output_directory))
    assert "Wrote 0 of 1" in assert_success(run_infer_command(run_directory, "in", output_directory))
    image[...] = IMAGE[32:64, :40]
    assert "Wrote 1 of 1" in assert_success(run_infer_command(run_directory, "in", output_directory))
    mask = zarr.open_array(output_directory / "masks/a.zarr")
    assert (mask[...] == MASK[32:64, :40]).mean() > 0.9
    assert len(list((output_directory / "masks").iterdir())) == 1
    mask[0] = 2
    assert "Kept your corrections" in assert_success(run_infer_command(run_directory, "in", output_directory))
    assert (mask[0] == 2).all()
    image[...] = IMAGE[:32, :40]
    assert "Wrote 1 of 1" in assert_success(run_infer_command(run_directory, "in", output_directory))
    assert (mask[...] == MASK[:32, :40]).mean() > 0.9
    assert (zarr.open_array(output_directory / "previous-corrections/1/masks/a.zarr")[0] == 2).all()


def corrupt_tiles(path, tile_indices):
    content = bytearray(path.read_bytes())
    with tifffile.TiffFile(path) as file:
        for tile_index in tile_indices:
            start = file.pages.first.dataoffsets[tile_index]
            content[start : start + 8] = bytes(8)
    path.write_bytes(content)
    return path


@pytest.mark.usefixtures("small_limits")
def test_training_reads_only_windows_near_scribbles(tmp_path, output_directory):
    # Rows 160 to 352 cannot be decoded. They lie between the windows that sample the image's tone.
    tall_image = np.vstack([IMAGE] * 10)
    corrupt_tiles(save_tiff(tall_image, tmp_path / "data/images/a.tif", **TILED_TIFF_OPTIONS), range(20, 44))
    scribbles = np.zeros(tall_image.shape[:2], MASK.dtype)
    scribbles[2:60:3] = MASK[2:60:3] + 1
    zarr.create_array(tmp_path / "data/scribbles/a.zarr", data=scribbles, chunks=(32, 32))
    assert "8 of a" in assert_success(run_train_command(tmp_path / "data", tmp_path / "run"))
    assert_success(
        run_infer_command(
            tmp_path / "run", save_tiff(IMAGE, tmp_path / "a.tif", **TILED_TIFF_OPTIONS), output_directory
        )
    )
    assert (tifffile.imread(output_directory / "masks/a.tif") == MASK + 1).mean() > 0.85


def write_geopackage_labels(root):
    save_shapes([make_box(3, 4, 50, 70), make_box(100, 90, 110, 95)], root / "a.gpkg", label=["a", "b"])


def write_partial_mask(root):
    save_geotiff(
        MASK[20:70, 30:90], root / "masks/a.tif", transform=GRID_TRANSFORM @ Affine.translation(30, 20)
    )


def write_qupath_labels(root):
    rings = {"a": [[4, 3], [70, 3], [70, 50], [4, 50]], "b": [[90, 100], [95, 100], [95, 110], [90, 110]]}
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [ring]},
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name, ring in rings.items()
    ]
    (root / "a.geojson").write_text(json.dumps(features))


@pytest.mark.parametrize("write_labels", [write_geopackage_labels, write_partial_mask, write_qupath_labels])
def test_large_image_crops_cover_all_labels(tmp_path, request, write_labels):
    save_geotiff(IMAGE, tmp_path / "images/a.tif")
    write_labels(tmp_path)
    options = {"scribbles": True} if write_labels is write_qupath_labels else {}
    image, mask = FolderDataset(tmp_path, **options)[0]
    request.getfixturevalue("small_limits")
    dataset, merged_labels = FolderDataset(tmp_path, **options), np.full(MASK.shape, UNLABELLED)
    for labelled_image, (crop, labels) in zip(dataset.samples, dataset, strict=True):
        assert crop.equal(image[:, *labelled_image.window])
        assert (labels != UNLABELLED).any()
        merged_labels[labelled_image.window] = labels
    assert 1 < len(dataset) < 16
    assert (merged_labels == mask.numpy()).all()


def test_ranks_partition_image_and_all_abort_on_corrupt_tile(run_directory, tmp_path, small_limits):
    corrupt_tiles(save_tiff(IMAGE, tmp_path / "in/a.tif", tile=(16, 16), compression="zlib"), [63])
    save_tiff(IMAGE, tmp_path / "in/b.tif", **TILED_TIFF_OPTIONS)
    assert "a.tif: cannot be read" in run_infer_command(run_directory, "in", "one").err
    (script := tmp_path / "script.py").write_text(BLOCK_LOGGING_SCRIPT)
    results = run_ranks(
        script, f"checkpoint={run_directory / 'model.safetensors'}", "input=in", "output=two", "device=cpu"
    )
    stderr = "".join(result.stderr for result in results)
    assert stderr.count("a.tif: cannot be read") == 1
    assert "1 of 2 images failed" in stderr
    assert stderr.count("block\n") <= 2 * 9
    assert read_file_tree(tmp_path / "two/masks") == read_file_tree(tmp_path / "one/masks") != {}


def test_unsupported_large_images_are_rejected_from_header(run_directory, tmp_path, output_directory):
    directory = tmp_path / "in"
    zarr.create_array(directory / "vast.zarr", shape=(10**6, 10**6), dtype="u1", chunks=(512, 512))
    zarr.create_array(directory / "chunk.zarr", shape=(30_000, 30_000), dtype="u1", chunks=(30_000, 30_000))
    zarr.create_array(directory / "pickle.zarr", shape=(9, 9), dtype="u1", zarr_format=2, filters=[Pickle()])
    zarr.create_array(directory / "stack.zarr", shape=(20, 40, 40), dtype="u1")
    zarr.create_array(directory / "softmax.zarr", shape=(20_000, 20_000), dtype="u1", chunks=(512, 512))
    zarr.open_group(directory / "group.zarr", mode="w")
    (directory / "empty.zarr").mkdir()
    truncated_path = save_tiff(None, directory / "cut.tif", shape=(20_000, 20_000), dtype="u1")
    with truncated_path.open("r+b") as file:
        file.truncate(10_000)
    save_image(IMAGE[:32, :40], directory / "fine.png")
    result = run_infer_command(run_directory, directory, output_directory, "probabilities=true")
    errors_by_file = dict(
        line.removeprefix(f"error: {directory}/").split(": ", 1) for line in result.err.splitlines()
    )
    expected_causes = {
        "vast.zarr": "50 gigapixels",
        "chunk.zarr": "save it in tiles",
        "pickle.zarr": "pickle",  # Rejected by zarr: unpickling a chunk could execute code.
        "stack.zarr": "a stack of 20",
        "softmax.zarr": "probabilities",
        "group.zarr": "no OME image",
        "empty.zarr": "cannot be read",
        "cut.tif": "truncated",
    }
    for name, cause in expected_causes.items():
        assert cause in errors_by_file[name]
    assert result.status == 1
    assert list(read_file_tree(output_directory / "masks")) == ["fine.png"]


@pytest.mark.usefixtures("small_limits")
def test_missing_extra_error_includes_install_command(run_directory, tmp_path, output_directory, monkeypatch):
    WRITERS_BY_FILENAME["plain.zarr"](tmp_path / "in/a.zarr")
    WRITERS_BY_FILENAME["tiled.tif"](tmp_path / "in/b.tif")
    monkeypatch.setitem(sys.modules, "zarr", None)
    monkeypatch.delitem(sys.modules, "jcas_torch.io.formats.zarr", raising=False)
    assert (
        run_infer_command(run_directory, "in", output_directory).err.count('pip install "jcas-torch[large]"')
        == 2
    )


@pytest.mark.parametrize("name", ["a.png", "a.npy"])
def test_image_large_by_channel_count_accepts_in_memory_mask(tmp_path, name):
    save_tiff(IMAGE, tmp_path / "images/a.tif", **TILED_TIFF_OPTIONS)
    (tmp_path / "masks").mkdir()
    save_image(MASK, tmp_path / "masks" / name) if name == "a.png" else np.save(
        tmp_path / "masks" / name, MASK
    )
    with use_limits(SizeLimits(max_samples=2 * MASK.size, subimage_size=40, label_block_size=64)):
        dataset = FolderDataset(tmp_path)
        assert len(dataset) > 4
        for labelled_image, (_, labels) in zip(dataset.samples, dataset, strict=True):
            np.testing.assert_array_equal(labels, MASK[labelled_image.window])


@pytest.mark.usefixtures("small_limits")
def test_mask_preserves_axis_order_and_has_single_series(run_directory, tmp_path, output_directory):
    for name in "named.zarr", "pyramid.ome.tif":
        (tmp_path / "in").mkdir(exist_ok=True)
        WRITERS_BY_FILENAME[name](tmp_path / "in" / name)
    assert_success(run_infer_command(run_directory, "in", output_directory))
    with tifffile.TiffFile(output_directory / "masks/pyramid.ome.tif") as file:
        (series,) = file.series
        labels = series.asarray()
    transposed_mask = zarr.open_array(output_directory / "masks/named.zarr")
    assert transposed_mask.metadata.dimension_names == ("x", "y")
    assert np.array_equal(transposed_mask, labels.T)


@pytest.mark.usefixtures("small_limits")
def test_label_file_returns_lazy_array_equal_to_written_mask(run_directory, tmp_path, output_directory):
    path = save_tiff(IMAGE, tmp_path / "a.tif", **TILED_TIFF_OPTIONS)
    assert_success(run_infer_command(run_directory, path, output_directory))
    labels = Segmenter.load(run_directory / "model.safetensors").label_file(path)
    expected = tifffile.imread(output_directory / "masks/a.tif")
    assert isinstance(labels, zarr.Array)
    np.testing.assert_array_equal(labels[...], expected)
    np.testing.assert_array_equal(labels[30:70, 5:99], expected[30:70, 5:99])


def test_overlay_stride_may_exceed_block_size(run_directory, tmp_path, output_directory):
    path = save_tiff(IMAGE, tmp_path / "a.tif", **TILED_TIFF_OPTIONS)
    with use_limits(SMALL_LIMITS.model_copy(update={"max_overlay_size": 1})):
        assert_success(run_infer_command(run_directory, path, output_directory, "overlays=true"))
    overlay = read_image_array(output_directory / "overlays/a.png")
    assert 0 < overlay[0, 0].sum() < 3 * 255
    assert (overlay[0, 1:] == 255).all()
    assert (overlay[1] == 255).all()
