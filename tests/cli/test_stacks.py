"""Stacks and volumes through the commands: each mask has the format and axes of its input image."""

import nibabel
import numpy as np
import pytest
import roifile
import shapely
import tifffile
import torch
import zarr
from rasterio import features
from skimage.measure import regionprops

from jcas_torch import InputError, Segmenter
from tests.cli.commands import assert_success, read_json, read_summary, run_infer_command, run_train_command
from tests.cli.test_measurements import find_largest_object, read_object_rows
from tests.scenes import read_image_array
from tests.volumes import (
    AFFINE,
    make_volume,
    save_imagej,
    save_nifti,
    save_ome,
    save_ome_zarr,
    save_plain_tiff,
)

IMAGE, MASK = make_volume(9)
TIME_SERIES_IMAGE, TIME_SERIES_MASK = (np.stack([array, array[:, ::-1]]) for array in (IMAGE, MASK))


def matches_ground_truth(actual, expected):
    return actual.shape == expected.shape and np.mean(actual == expected) > 0.93


@pytest.fixture(scope="module")
def volume_run_directory(tmp_path_factory):
    """The output directory of training on two volumes and testing on a third. Its parent is the dataset."""
    root = tmp_path_factory.mktemp("volumes")
    for seed, name in enumerate("abc"):
        image, mask = make_volume(seed)
        save_imagej(image, root / f"images/{name}.tif", "ZYXS")
        save_plain_tiff(mask, root / f"masks/{name}.tif")
    (root / "test.txt").write_text("c")
    assert_success(run_train_command(root, root / "run"))
    return root / "run"


def test_training_scores_match_inference_scores(volume_run_directory, output_directory):
    root = volume_run_directory.parent
    for _ in "segmenting", "reading the mask again":
        assert_success(
            run_infer_command(
                volume_run_directory, root / "images/c.tif", output_directory, f"masks={root / 'masks'}"
            )
        )
        scores = read_json(output_directory / "metrics.json")["test"]["full"]
        assert scores == read_json(volume_run_directory / "metrics.json")["test"]["full"]
        assert scores["miou"] > 80


def test_volume_tensor_labels_match_file_labels(volume_run_directory, tmp_path, output_directory):
    assert_success(
        run_infer_command(
            volume_run_directory, save_imagej(IMAGE, tmp_path / "a.tif", "ZYXS"), output_directory
        )
    )
    model = Segmenter.load(volume_run_directory / "model.safetensors")
    tensor = torch.from_numpy(IMAGE).movedim(3, 0)
    assert np.array_equal(
        model.label_volume(tensor, (2, 0.5, 0.5)), tifffile.imread(output_directory / "masks/a.tif")
    )
    assert np.array_equal(
        model.label_file(tmp_path / "a.tif"), tifffile.imread(output_directory / "masks/a.tif")
    )
    assert matches_ground_truth(model(tensor[None, :, 2])[0].numpy(), MASK[2])
    with pytest.raises(InputError, match="voxel_size"):
        model.label_volume(tensor, (1, 1))


def test_imagej_hyperstack_outputs_preserve_axes_and_units(run_directory, tmp_path, output_directory):
    path = save_imagej(
        np.moveaxis(TIME_SERIES_IMAGE, 4, 2), tmp_path / "a.tif", "TZCYX", finterval=3.5, unit="\\u00B5m"
    )
    assert_success(
        run_infer_command(
            run_directory, path, output_directory, "objects=true", "overlays=true", "probabilities=true"
        )
    )
    with tifffile.TiffFile(output_directory / "masks/a.tif") as file:
        assert file.series[0].axes == "TZYX"
        assert matches_ground_truth(mask := file.asarray(), TIME_SERIES_MASK)
        assert file.pages.first.resolution == (2, 2)
        assert {"spacing": 2, "finterval": 3.5, "unit": "\\u00B5m"}.items() <= file.imagej_metadata.items()
    with tifffile.TiffFile(output_directory / "probabilities/a.tif") as file:
        assert (file.series[0].axes, file.imagej_metadata["spacing"]) == ("TZCYX", 2)
        assert file.imagej_metadata["Labels"][:4] == ["lawn", "brick", "pond", "lawn"]
        assert matches_ground_truth(file.asarray().argmax(2), mask)
    assert read_image_array(output_directory / "overlays/a.png").any()
    assert sum(int(row["pixels"]) for row in read_summary(output_directory)) == mask.size

    instance_map = tifffile.imread(output_directory / "objects/a.tif")
    rows = read_object_rows(output_directory)
    assert {row["time"] for row in rows} == {"0", "1"}
    row = max((row for row in rows if row["time"] == "1"), key=lambda row: int(row["pixels"]))
    (region,) = regionprops(
        (instance_map[1] == int(row["object"])).astype(int), TIME_SERIES_IMAGE[1], spacing=(2, 0.5, 0.5)
    )
    actual = [float(row[name]) for name in ("volume", "z", "y", "x", "major_axis", "mean_2")]
    expected = [region.area, *region.centroid, region.axis_major_length, region.intensity_mean[1]]
    assert row["unit"] == "um"
    assert actual == pytest.approx(expected, rel=1e-5)


def test_ome_tiff_mask_preserves_axis_order(run_directory, tmp_path, output_directory):
    assert_success(
        run_infer_command(
            run_directory,
            save_ome(TIME_SERIES_IMAGE.swapaxes(0, 1), tmp_path / "a.ome.tif", "ZTYXS"),
            output_directory,
        )
    )
    with tifffile.TiffFile(output_directory / "masks/a.ome.tif") as file:
        assert file.series[0].axes == "ZTYX"
        assert matches_ground_truth(file.asarray(), TIME_SERIES_MASK.swapaxes(0, 1))
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"], pixels["PhysicalSizeZUnit"]) == (
        0.5,
        2000,
        "nm",
    )


def test_time_points_are_segmented_independently(run_directory, tmp_path, output_directory):
    assert_success(
        run_infer_command(
            run_directory, save_imagej(IMAGE, tmp_path / "a.tif", "TYXS"), output_directory, "objects=true"
        )
    )
    expected = Segmenter.load(run_directory / "model.safetensors")(torch.from_numpy(IMAGE).movedim(3, 1))
    assert np.array_equal(tifffile.imread(output_directory / "masks/a.tif"), expected)
    assert {"time", "area"} <= read_object_rows(output_directory)[0].keys()


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_stack_mask_preserves_multiscale_metadata(
    run_directory, tmp_path, output_directory, version
):
    path = save_ome_zarr(np.moveaxis(TIME_SERIES_IMAGE, 4, 1), tmp_path / "a.zarr", "tczyx", version)
    assert_success(run_infer_command(run_directory, path, output_directory))
    source_metadata, mask_metadata = (
        dict(zarr.open_group(store).attrs) for store in (path, output_directory / "masks/a.zarr")
    )
    (source_metadata,), (mask_metadata,) = (
        store.get("ome", store)["multiscales"] for store in (source_metadata, mask_metadata)
    )
    assert mask_metadata == source_metadata | {"datasets": [source_metadata["datasets"][0] | {"path": "0"}]}
    assert matches_ground_truth(
        zarr.open_array(output_directory / "masks/a.zarr/0")[:], TIME_SERIES_MASK[:, None]
    )


def test_nifti_mask_preserves_affine(run_directory, tmp_path, output_directory):
    path = save_nifti(IMAGE[:, :, :, None], tmp_path / "a.nii.gz")
    assert_success(run_infer_command(run_directory, path, output_directory, "objects=true"))
    assert_success(run_infer_command(run_directory, path, output_directory, "outlines=imagej"))
    mask_image = nibabel.load(output_directory / "masks/a.nii.gz")
    assert np.array_equal(mask_image.affine, AFFINE)
    assert mask_image.header.get_zooms() == (0.5, 0.5, 2)
    assert mask_image.get_data_dtype() == np.uint8
    assert matches_ground_truth(np.asarray(mask_image.dataobj), MASK.T)
    drawn_labels = np.zeros(mask_image.shape[::-1], np.uint8)
    for roi in roifile.roiread(output_directory / "outlines/a.zip"):
        rings = map(shapely.Polygon, roi.coordinates(multi=True))
        is_inside = sum(features.rasterize([ring], drawn_labels.shape[1:]) for ring in rings) % 2 == 1
        drawn_labels[roi.z_position - 1][is_inside] = 1 + ["lawn", "brick", "pond"].index(
            roi.properties["class"]
        )
    assert np.array_equal(drawn_labels.T - 1, mask_image.dataobj)
    row = find_largest_object(output_directory, "pond")
    voxels = np.argwhere(
        nibabel.load(output_directory / "objects/a.nii.gz").get_fdata() == int(row["object"])
    )
    assert [float(row[name]) for name in "xyz"] == pytest.approx(
        nibabel.affines.apply_affine(AFFINE, voxels).mean(0)
    )
    assert (float(row["volume"]), row["unit"]) == (len(voxels) / 2, "mm")
    assert "1 image that did not change" in assert_success(
        run_infer_command(run_directory, path, output_directory, "objects=true")
    )


def test_corrected_pages_and_outlines_follow_depth_first_axes(run_directory, tmp_path, output_directory):
    path = save_ome(TIME_SERIES_IMAGE[:, :3].swapaxes(0, 1), tmp_path / "a.ome.tif", "ZTYXS")
    assert_success(run_infer_command(run_directory, path, output_directory))
    correction = np.zeros((3, 2, *MASK.shape[1:]), np.uint8)
    correction[1, 0, 3:6, 4:8] = 2
    save_plain_tiff(correction, output_directory / "masks/a.ome.tif")
    assert_success(
        run_infer_command(run_directory, path, output_directory, "objects=true", "outlines=geojson")
    )
    row = find_largest_object(output_directory, "pond")
    assert (row["time"], row["slice"], row["pixels"]) == ("0", "1", "12")
    (geometry,) = (
        feature["geometry"]
        for feature in read_json(output_directory / "outlines/a.ome.geojson")["features"]
        if feature["properties"]["classification"]["name"] == "pond"
    )
    assert (geometry["plane"], shapely.geometry.shape(geometry).bounds) == (
        {"c": -1, "z": 1, "t": 0},
        (4, 3, 8, 6),
    )


def test_invalid_stack_does_not_affect_other_images(run_directory, tmp_path, output_directory):
    save_imagej(IMAGE, tmp_path / "in/good.tif", "ZYXS")
    save_plain_tiff(IMAGE[..., 0], tmp_path / "in/unnamed.tif")
    (tmp_path / "in/damaged.nii.gz").write_bytes(b"no volume")
    result = run_infer_command(run_directory, tmp_path / "in", output_directory)
    assert "unnamed.tif: a stack of 6 pages" in result.err
    assert "damaged.nii.gz: cannot be read" in result.err
    assert [path.name for path in (output_directory / "masks").iterdir()] == ["good.tif"]


def test_change_in_unlabelled_slice_invalidates_model(tmp_path):
    scribbles, image = np.zeros_like(MASK), IMAGE[..., 0].copy()
    scribbles[[1, 3]] = MASK[[1, 3]] + 1
    save_plain_tiff(scribbles, tmp_path / "data/scribbles/a.tif")
    save_imagej(image, tmp_path / "data/images/a.tif")
    assert_success(run_train_command("data", "run"))
    image[2] //= 2
    save_imagej(image, tmp_path / "data/images/a.tif")
    assert "other data" in run_train_command("data", "run").err
