"""Nodata pixels do not affect the intensity scale, training, neighbouring predictions or measured areas."""

import numpy as np
import pytest
import rasterio
import torch

from jcas_torch import UNLABELLED, InputError, Segmenter
from jcas_torch.io.image import read_image
from jcas_torch.preprocessing.nodata import fill_nodata
from tests.cli.commands import assert_success, read_json, read_summary, run_infer_command, run_train_command
from tests.data.builders import save_image
from tests.maps import save_geotiff
from tests.scenes import SCENE_SIZE, make_labelled_images, make_scene, make_small_segmenter, read_image_array

NODATA_MASK = np.add.outer(*map(np.arange, SCENE_SIZE)) < 22
IMAGE, MASK = make_scene(7)


def insert_nodata(image, value, dtype):
    return np.where(NODATA_MASK[..., None], np.array(value, dtype), image.astype(dtype))


@pytest.mark.parametrize(
    ("value", "dtype", "declared_nodata"),
    [
        (-9999, "int16", -9999),
        (0, "uint8", 0),
        (65535, "uint16", 65535),
        (np.nan, "float32", None),
        (np.finfo("f4").min, "float32", -3.40282e38),
        (-np.inf, "float64", -np.inf),
    ],
)
def test_nodata_is_read_as_nan(tmp_path, value, dtype, declared_nodata):
    pixels = insert_nodata(IMAGE, value, dtype)
    pixels[-1, -1, 0] = value
    expected = NODATA_MASK.copy()
    expected[-1, -1] = value != 0
    image = read_image(save_geotiff(pixels, tmp_path / "a.tif", nodata=declared_nodata))
    assert (image.isnan().numpy() == expected).all()


def test_geotiff_alpha_and_mask_band_mark_nodata(tmp_path):
    alpha = np.uint8(255) * ~NODATA_MASK
    alpha_path = save_geotiff(np.dstack([IMAGE, alpha]), tmp_path / "a.tif", photometric="RGB", alpha="YES")
    masked_paths = save_geotiff(IMAGE, tmp_path / "b.tif"), save_geotiff(IMAGE[..., 0], tmp_path / "grey.tif")
    for path in masked_paths:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as file:
            file.write_mask(alpha)
    for path in alpha_path, *masked_paths:
        assert (read_image(path).isnan().numpy() == NODATA_MASK).all()


def test_nodata_is_filled_by_reflection():
    row = torch.tensor([1, 2, 3, torch.nan, torch.nan, torch.nan])
    assert fill_nodata(row.expand(2, 3, 6)).tolist() == [[[1, 2, 3, 2, 1, 1]] * 3] * 2


def test_nodata_values_affect_neither_model_nor_outputs(tmp_path):
    for name, value, nodata_label in ("one", -9999, 0), ("other", 30000, 2):
        for seed in range(4):
            image, mask = make_scene(seed)
            pixels = insert_nodata(image, value, "int16") if seed else np.full(image.shape, value, "int16")
            save_geotiff(pixels, tmp_path / name / f"images/{seed}.tif", nodata=value)
            save_image(
                np.where(NODATA_MASK, np.uint8(nodata_label), mask), tmp_path / name / f"masks/{seed}.png"
            )
        assert_success(run_train_command(tmp_path / name, tmp_path / name / "run"))
    first_state, second_state = (
        Segmenter.load(f"{name}/run/model.safetensors").state_dict() for name in ("one", "other")
    )
    assert all(first_state[key].equal(second_state[key]) for key in first_state if key != "_extra_state")

    output_directory = tmp_path / "out"
    extra_arguments = ("masks=one/masks", "overlays=true", "probabilities=true", "objects=true")
    assert_success(run_infer_command(tmp_path / "one/run", "one/images", output_directory, *extra_arguments))
    with (
        rasterio.open(output_directory / "masks/1.tif") as mask,
        rasterio.open(output_directory / "masks/0.tif") as empty_mask,
    ):
        assert (mask.read(1, masked=True).mask == NODATA_MASK).all()
        assert not empty_mask.read_masks().any()
    assert sum(int(row["pixels"]) for row in read_summary(output_directory)) == 3 * (~NODATA_MASK).sum()
    assert read_json(output_directory / "metrics.json")["test"]["full"]["accuracy"] > 90
    with rasterio.open(output_directory / "probabilities/1.tif") as probabilities:
        assert (probabilities.read(masked=True).mask == NODATA_MASK).all()
    assert not read_image_array(output_directory / "overlays/1.png")[NODATA_MASK.nonzero()].any()
    assert not read_image_array(output_directory / "objects/1.tif")[NODATA_MASK].any()


def test_nodata_preserves_neighbouring_predictions(run_directory):
    model, image = Segmenter.load(run_directory / "model.safetensors"), make_labelled_images([7])[0][0]
    complete_labels, masked_labels = model(
        torch.stack([image, image.masked_fill(torch.from_numpy(NODATA_MASK), torch.nan)])
    ).numpy()
    assert (masked_labels[NODATA_MASK] == UNLABELLED).all()
    assert (masked_labels == complete_labels)[~NODATA_MASK].mean() > 0.97


def test_nodata_probabilities_are_nan_on_other_device(run_directory, device):
    image = make_labelled_images([7])[0][0].masked_fill(torch.from_numpy(NODATA_MASK), torch.nan)
    probabilities = (
        Segmenter.load(run_directory / "model.safetensors").to(device).probabilities(image[None].to(device))
    )
    assert (probabilities.cpu().isnan().numpy() == NODATA_MASK).all()


def test_all_nodata_dataset_is_rejected():
    with pytest.raises(InputError, match="no pixel has data"):
        make_small_segmenter().fit(
            [(image * torch.nan, mask) for image, mask in make_labelled_images(range(2))]
        )
