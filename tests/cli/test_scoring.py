"""The area and count errors of infer.py's `masks=`."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage

from jcas_torch import UNLABELLED
from jcas_torch.data.results.reader import read_results
from jcas_torch.geometry import Window
from jcas_torch.io.limits import use_limits
from tests.cli.commands import assert_success, read_json, run_infer_command
from tests.data.builders import save_image
from tests.large import IMAGE, MASK, SMALL_LIMITS
from tests.scenes import make_scene
from tests.volumes import make_volume, save_ome, save_plain_tiff


def count_objects(mask):
    object_ids, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    return int((np.bincount(object_ids.ravel())[1:] >= 4).sum())


def test_errors_match_brute_force_in_full_masks_only(run_directory, tmp_path):
    (volume, volume_mask), (image, mask), slide_mask = make_volume(0), make_scene(1), MASK.copy()
    mask[0, :4] = mask[-1, :4] = 1
    mask[-1, -3:] = 1  # Below `min_size`.
    slide_mask[:, 90:] = volume_mask[4] = UNLABELLED
    for name in "a.png", "scribbled.png":
        save_image(image, tmp_path / "photos" / name)
    save_image(mask, tmp_path / "masks/a.png")
    save_image(
        np.where(np.arange(40) == 9, mask, UNLABELLED).astype(np.uint8), tmp_path / "masks/scribbled.png"
    )
    save_ome(volume, tmp_path / "photos/b.tif", "ZYXS")
    save_plain_tiff(volume_mask, tmp_path / "masks/b.tif")
    tifffile.imwrite(tmp_path / "photos/c.tif", IMAGE, tile=(32, 32))
    tifffile.imwrite(tmp_path / "masks/c.tif", slide_mask, tile=(32, 32))
    with use_limits(SMALL_LIMITS):
        arguments = "masks=masks", "objects=true", "min_size=4"
        printed_text = assert_success(run_infer_command(run_directory, "photos", "out", *arguments))
        predictions = [result.open_labels() for result in read_results("out").results[:3]]
        predictions[2] = np.vstack(
            [predictions[2][Window.from_corner((top, 0), (32, 120))] for top in range(0, 128, 32)]
        )
    masks, metrics = (mask, volume_mask, slide_mask), read_json(tmp_path / "out/metrics.json")
    for quantity, measure_mask in ("area", np.sum), ("count", count_objects):
        true_values = np.array([measure_mask(labels == 1) for labels in masks])
        predicted_values = np.array(
            [
                measure_mask((labels == 1) & (mask != UNLABELLED))
                for labels, mask in zip(predictions, masks, strict=True)
            ]
        )
        image_errors = 100 * (predicted_values / true_values - 1)
        assert metrics[f"{quantity}_error"]["brick"] == pytest.approx(
            {
                "true": true_values.sum(),
                "predicted": predicted_values.sum(),
                "total": 100 * (predicted_values.sum() / true_values.sum() - 1),
                "lowest": image_errors.min(),
                "highest": image_errors.max(),
            }
        )
        assert image_errors.min() < 0
        assert f"{quantity} error" in printed_text
    assert_success(run_infer_command(run_directory, "photos/scribbled.png", "other", "masks=masks"))
    assert list(read_json(tmp_path / "other/metrics.json")) == ["test"]
