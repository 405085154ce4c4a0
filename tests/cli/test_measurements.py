"""Object measurements (objects=true) and the output formats of masks."""

import csv
import io

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from rasterio.crs import CRS
from rasterio.transform import Affine, from_origin
from scipy import ndimage
from skimage.io import imread

from jcas_torch import Segmenter
from jcas_torch.io.legend import Legend
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_file_tree,
    read_json,
    run_infer_command,
)
from tests.data.builders import save_image
from tests.maps import GRID_TRANSFORM, UTM_CRS, save_geotiff
from tests.scenes import make_scene, read_image_array

IMAGE, MASK = make_scene(7)


def read_object_rows(output_directory):
    return list(csv.DictReader(io.StringIO((output_directory / "objects.csv").read_text("utf-8-sig"))))


def find_largest_object(output_directory, class_name):
    return max(
        (row for row in read_object_rows(output_directory) if row["class"] == class_name),
        key=lambda row: int(row["pixels"]),
    )


def save_model_with_legend(run_directory, directory, names, values=(0, 1, 2)):
    model = Segmenter.load(run_directory / "model.safetensors")
    model.legend = Legend(names=names, values=values)
    model.save(directory / "model.safetensors")
    return directory


def test_objects_are_measured_in_file_units(run_directory, tmp_path, output_directory):
    tifffile.imwrite("a.tif", IMAGE, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    model_directory = save_model_with_legend(run_directory, tmp_path, ("background", "=brick", "étang"))
    assert_success(run_infer_command(model_directory, "a.tif", output_directory, "objects=true"))
    instance_map = imread(output_directory / "objects/a.tif")
    labels = read_image_array(output_directory / "masks/a.png")
    rows = read_object_rows(output_directory)
    assert ((instance_map > 0) == (labels > 0)).all()
    assert len(rows) == instance_map.max()
    assert {row["class"] for row in rows} == {"'=brick", "étang"}
    for row in rows:
        object_mask = instance_map == int(row["object"])
        y, x = np.argwhere(object_mask).mean(0)
        assert (row["image"], row["unit"], float(row["area"])) == ("a.tif", "um", object_mask.sum() / 4)
        radius = ndimage.distance_transform_edt(np.pad(object_mask, 1)).max()
        assert float(row["thickness"]) <= float(row["max_thickness"]) == pytest.approx(radius, abs=0.75)
        assert [float(row[key]) for key in ("x", "y", "column")] == pytest.approx([x / 2, y / 2, x])
        assert [float(row[f"mean_{channel}"]) for channel in (1, 2, 3)] == pytest.approx(
            IMAGE[object_mask].mean(0)
        )


def test_object_table_is_updated_by_later_runs(run_directory, tmp_path, output_directory):
    save_image(IMAGE[..., 1], tmp_path / "in/a.png")
    assert_success(run_infer_command(run_directory, "in", output_directory))
    stdout = assert_success(run_infer_command(run_directory, "in", output_directory, "objects=true"))
    assert "Wrote 0 of 1 mask," in stdout
    assert "the objects of 1 image to" in stdout
    save_image(IMAGE, tmp_path / "in/b.png")
    assert "Wrote 1 of 2" in assert_success(
        run_infer_command(run_directory, "in", output_directory, "objects=true")
    )
    has_colour = {
        (row["image"], row["unit"], bool(row["mean_3"])) for row in read_object_rows(output_directory)
    }
    assert has_colour == {("a.png", "pixel", False), ("b.png", "pixel", True)}
    object_count = len(read_object_rows(output_directory))
    assert "Wrote 0 of 2" in assert_success(
        run_infer_command(run_directory, "in", output_directory, "objects=true", "split=[lawn]")
    )
    assert len(read_object_rows(output_directory)) > object_count


def test_split_option_is_validated_before_inference(run_directory, tmp_path, output_directory):
    save_image(IMAGE, tmp_path / "a.png")
    assert "objects=true" in assert_input_error(
        run_infer_command(run_directory, "a.png", output_directory, "split=true")
    )
    assert "objects=true" in assert_input_error(
        run_infer_command(run_directory, "a.png", output_directory, "min_size=5")
    )
    assert "lawn, brick, pond" in assert_input_error(
        run_infer_command(run_directory, "a.png", output_directory, "objects=true", "split=[cell]")
    )
    assert not output_directory.exists()


@pytest.mark.parametrize("values", [(0, 128, 255), (1, 2, 1000)])
def test_tiff_mask_stores_raw_values_and_replaces_png(run_directory, tmp_path, output_directory, values):
    model_directory = save_model_with_legend(run_directory, tmp_path, ("lawn", "brick", "pond"), values)
    save_image(IMAGE, tmp_path / "in/a.png")
    save_image(np.array(values, np.uint16)[MASK], tmp_path / "truth/a.png")
    assert_success(run_infer_command(model_directory, "in", output_directory))
    expected = read_image_array(output_directory / "masks/a.png")
    assert_success(run_infer_command(model_directory, "in", output_directory, "mask_format=tiff"))
    assert list(read_file_tree(output_directory / "masks")) == ["a.tif"]
    for actual in (
        imread(output_directory / "masks/a.tif"),
        cv2.imread(output_directory / "masks/a.tif", cv2.IMREAD_UNCHANGED),
    ):
        np.testing.assert_array_equal(actual, expected)
    assert "Wrote 0 of 1" in assert_success(
        run_infer_command(model_directory, "in", output_directory, "mask_format=tiff", "masks=truth")
    )
    assert read_json(output_directory / "metrics.json")["test"]["full"]["miou"] > 80


@pytest.mark.parametrize(
    ("crs", "transform", "pixel_area"),
    [
        (UTM_CRS, GRID_TRANSFORM, 100),
        (UTM_CRS, GRID_TRANSFORM @ Affine.rotation(30), 100),
        ("EPSG:2263", from_origin(1e6, 2e5, 2, 2), 4 * 0.3048006**2),
        ("+proj=laea +lat_0=12 +lon_0=34 +ellps=GRS80", from_origin(0, 0, 3, 2), 6),
        ("EPSG:4326", from_origin(10, 60, 1e-5, 1e-5), 1.1141 * 0.558),
    ],
)
def test_geotiff_outputs_keep_georeference(
    run_directory, tmp_path, output_directory, crs, transform, pixel_area
):
    source = save_geotiff(IMAGE, tmp_path / "a.tif", CRS.from_user_input(crs), transform)
    assert_success(run_infer_command(run_directory, source, output_directory, "objects=true"))
    with rasterio.open(source) as image, rasterio.open(output_directory / "masks/a.tif") as mask:
        assert (mask.crs, mask.transform, mask.nodata) == (image.crs, image.transform, 255)
        assert mask.colormap(1)[2][:3] == Legend.from_classes(3).colours[2]
        assert (mask.read(1) == MASK).mean() > 0.9
    pond_row = find_largest_object(output_directory, "pond")
    with rasterio.open(output_directory / "objects/a.tif") as instance_map:
        centre = np.argwhere(instance_map.read(1) == int(pond_row["object"])).mean(0)
        assert (float(pond_row["x"]), float(pond_row["y"])) == pytest.approx(
            instance_map.xy(*centre), rel=1e-10
        )
    assert pond_row["unit"] == "m"
    assert float(pond_row["area"]) == pytest.approx(int(pond_row["pixels"]) * pixel_area, rel=1e-3)


def test_object_area_and_lengths_follow_latitude_on_global_map(run_directory, tmp_path, output_directory):
    source = save_geotiff(IMAGE, tmp_path / "a.tif", CRS.from_epsg(4326), from_origin(0, 75, 2, 2))
    assert_success(run_infer_command(run_directory, source, output_directory, "resample=false"))
    correction = np.zeros_like(MASK)
    correction[6:9, 3:6] = correction[28:31, 3:6] = 2
    tifffile.imwrite(output_directory / "masks/a.tif", correction)
    assert_success(
        run_infer_command(run_directory, source, output_directory, "resample=false", "objects=true")
    )
    north, south = (row for row in read_object_rows(output_directory) if row["class"] == "pond")
    area_ratio = float(north["area"]) / float(south["area"])
    assert area_ratio == pytest.approx(np.cos(np.radians(60)) / np.cos(np.radians(16)), rel=0.02)
    for column in "perimeter", "major_axis", "thickness":
        assert float(north[column]) / float(south[column]) == pytest.approx(area_ratio**0.5, rel=1e-3)


def test_mask_format_png_applies_to_geotiff(run_directory, tmp_path, output_directory):
    assert_success(
        run_infer_command(
            run_directory, save_geotiff(IMAGE, tmp_path / "a.tif"), output_directory, "mask_format=png"
        )
    )
    assert list(read_file_tree(output_directory / "masks")) == ["a.png"]


def test_stale_staged_file_is_removed(run_directory, tmp_path, output_directory):
    stale_path = save_image(MASK, output_directory / "masks/.x.jcas-partial/a.png")
    assert_success(run_infer_command(run_directory, save_image(IMAGE, tmp_path / "a.png"), output_directory))
    assert not stale_path.parent.exists()
