"""Images whose intensity units or pixel size differ from those of the training files."""

import csv
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import tifffile
import torch
from affine import Affine

from jcas_torch import InputError, Segmenter
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.inference.resampling import resize_image, resize_labels
from jcas_torch.inference.source import FlatSource, SegmentationOptions
from jcas_torch.io.image import ImageMetadata, decode_raster, read_image
from tests.cli.commands import assert_success, read_json, read_summary, run_infer_command, run_train_command
from tests.data.builders import save_image
from tests.maps import save_geotiff
from tests.scenes import make_scene, read_image_array

RELEASED_CHECKPOINT = Path(__file__).parents[1] / "formats/3-hybrid.safetensors"


def test_other_bit_depths_give_same_mask_or_error(run_directory, tmp_path, output_directory):
    image = make_scene(7)[0]
    image_12_bit = np.rint(image * (4095 / 255)).astype(np.uint16)
    save_image(image, tmp_path / "new/bytes.png")
    tifffile.imwrite("new/stated.tif", image_12_bit, ome=True, metadata={"SignificantBits": 12})
    tifffile.imwrite("new/floats.tif", image.astype(np.float32), photometric="rgb")
    tifffile.imwrite("new/unstated.tif", image_12_bit)
    result = run_infer_command(run_directory, "new", output_directory)
    assert result.status == 1
    assert "unstated.tif: has uint16 values up to" in result.err
    for name in "stated", "floats":
        assert (
            read_image_array(output_directory / f"masks/{name}.png")
            == read_image_array(output_directory / "masks/bytes.png")
        ).mean() > 0.99
    # A tensor has no file metadata, but its value range is still validated.
    with pytest.raises(InputError, match="has uint16 values"):
        Segmenter.load(run_directory / "model.safetensors")(read_image("new/unstated.tif")[None])


def test_each_series_is_segmented_with_its_channels_matched_by_name(
    run_directory, tmp_path, output_directory
):
    model, names = Segmenter.load(run_directory / "model.safetensors"), ["DAPI", "CD8", "CD4"]
    model.standard = model.standard.model_copy(update={"channel_names": tuple(names)})
    model.save(tmp_path / "model.safetensors")
    channels = make_scene(7)[0].transpose(2, 0, 1)
    with tifffile.TiffWriter("a.ome.tif") as file:
        for values, series_names in (channels, names), (channels[::-1], names[::-1]), (channels, list("xyz")):
            file.write(
                values, photometric="minisblack", metadata={"axes": "CYX", "Channel": {"Name": series_names}}
            )
    result = run_infer_command(tmp_path, "a.ome.tif", output_directory, "objects=true")
    assert "a@2.ome.tif: has the channels 'x', 'y', 'z'" in result.err
    expected = model.label_file("a@2.ome.tif", match_channels=False)
    np.testing.assert_array_equal(model.label_file("a@1.ome.tif"), expected)
    for index in 0, 1:
        np.testing.assert_array_equal(
            read_image_array(output_directory / f"masks/a@{index}.ome.png"), expected
        )
    rows = list(csv.DictReader((output_directory / "objects.csv").read_text().splitlines()))
    assert [row["mean_1"] for row in rows[: len(rows) // 2]] == [
        row["mean_1"] for row in rows[len(rows) // 2 :]
    ]
    assert "Wrote 3 of 3" in assert_success(
        run_infer_command(tmp_path, "a.ome.tif", output_directory, "match_channels=false")
    )


def test_earlier_model_keeps_projected_pixel_size(run_directory, tmp_path):
    transform = Affine(10, 0, 0, 0, -10, 8.4e6)
    raster = decode_raster(path := save_geotiff(make_scene(7)[0], tmp_path / "a.tif", "EPSG:3857", transform))
    for checkpoint, expected in (run_directory / "model.safetensors", 5e6), (RELEASED_CHECKPOINT, 1e7):
        source = FlatSource(Segmenter.load(checkpoint), path, None, SegmentationOptions())
        assert source.convert_raster(raster)[1].pixel_size == pytest.approx((expected, expected), rel=0.01)


def test_upsampled_texture_keeps_its_fine_contrast_except_in_earlier_models(run_directory):
    texture = torch.from_numpy(skimage.data.gravel()[:128, :128] / np.float32(255)).expand(3, -1, -1)
    coarse_texture, metadata = resize_image(texture, (64, 64)), ImageMetadata(pixel_size=(2, 2))

    def measure_curvature(image):
        return apply_gaussian_blur(image, 1.0).diff(2).abs().mean()

    for checkpoint, expected in (run_directory / "model.safetensors", 1), (RELEASED_CHECKPOINT, 0.8):
        model = Segmenter.load(checkpoint)
        model.standard = model.standard.model_copy(update={"pixel_size": (1, 1), "units": ()})
        image = model.preprocessor.standardise_image(coarse_texture, metadata)
        assert measure_curvature(image) / measure_curvature(texture) == pytest.approx(expected, abs=0.06)


def write_striped_image(path, seed, magnification=1):
    """Save an image with stripes 4 μm wide in one class and 2 μm in the other, and return its mask."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((48 * magnification, 48 * magnification)) // magnification
    mask = (rows - 24) * np.cos(1.3 * seed) < (columns - 24) * np.sin(1.3 * seed)
    image = 60 + 120 * ((columns + seed) // np.where(mask, 2, 4) % 2) + rng.normal(0, 5, mask.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(
        path,
        image.astype(np.uint8),
        imagej=True,
        resolution=(magnification, magnification),
        metadata={"unit": "um"},
    )
    return mask.astype(np.uint8)


def test_different_magnification_is_resampled(tmp_path, output_directory):
    for seed, magnification in enumerate([1, 1, 1, 2, 2]):
        save_image(
            write_striped_image(tmp_path / f"data/images/{seed}.tif", seed, magnification),
            tmp_path / f"data/masks/{seed}.png",
        )
    (tmp_path / "data/test.txt").write_text("4")
    assert_success(run_train_command("data", model_directory := tmp_path / "run"))
    assert read_json(model_directory / "metrics.json")["test"]["full"]["accuracy"] > 85

    expected = write_striped_image(path := tmp_path / "new/a.tif", 8, magnification=2)
    assert_success(
        run_infer_command(model_directory, "new", output_directory, "overlays=true", "probabilities=true")
    )
    labels = read_image_array(output_directory / "masks/a.png")
    assert (labels == expected).mean() > 0.85
    assert np.load(output_directory / "probabilities/a.npy").shape[1:] == (96, 96)
    assert read_image_array(output_directory / "overlays/a.png").shape[1] == 96
    assert sum(int(row["pixels"]) for row in read_summary(output_directory)) == expected.size
    model = Segmenter.load(model_directory / "model.safetensors")
    assert (model(read_image(path)[None], pixel_size=0.5)[0].numpy() == labels).all()

    assert_success(run_infer_command(model_directory, "new", output_directory, "resample=false"))
    unresampled_labels = read_image_array(output_directory / "masks/a.png")
    assert (unresampled_labels == expected).mean() < 0.7
    assert np.array_equal(model.label_file(path), labels)
    assert np.array_equal(model.label_file(path, resample=False), unresampled_labels)


def test_thin_scribble_is_preserved_by_downsampling():
    scribbles = torch.full((40, 40), 255)
    scribbles[7] = 1
    assert (resize_labels(scribbles, (10, 10)) == 1).any(0).all()


def test_relative_intensity_model_ignores_display_colormap(run_directory, tmp_path):
    model, greyscale_image = Segmenter.load(run_directory / "model.safetensors"), make_scene(7)[0][..., 0]
    model.standard = ReferenceMetadata(relative=True)
    green_colormap = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(path := tmp_path / "a.tif", greyscale_image, imagej=True, colormap=green_colormap)
    image, _ = FlatSource(model, path, None, SegmentationOptions()).convert_raster(decode_raster(path))
    assert image.equal(read_image(path))
