"""Near-duplicates: detection, grouping into one fold, and exclusion of training copies from scoring."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from jcas_torch.model_selection import near_duplicates
from jcas_torch.model_selection.cross_validation import split_folds
from jcas_torch.model_selection.near_duplicates import ImageFingerprint
from tests.cli.commands import assert_success, read_json, run_train_command
from tests.data.builders import save_image
from tests.reporting.page import ReportPage
from tests.scenes import (
    make_labelled_images,
    make_scene,
    make_small_segmenter,
    read_image_array,
    write_dataset,
)


def make_texture(seed, width=128):
    """Return uint8 greyscale blobs of one scale. Different seeds give similar but uncorrelated images."""
    blobs = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(128, width)), 2)
    return (128 + 40 * blobs / blobs.std()).clip(0, 255).astype(np.uint8)


def compress_jpeg(image):
    Image.fromarray(image).save(buffer := io.BytesIO(), "jpeg", quality=60)
    return read_image_array(buffer)


def group_images(images):
    return near_duplicates.group_duplicates(
        [ImageFingerprint.from_image(torch.from_numpy(image.copy())[None]) for image in images]
    )


COPY_TRANSFORMS = {
    "next frame": lambda image: np.roll(image, 3, 1) + np.random.default_rng(0).normal(0, 4, image.shape),
    "overlapping tile": lambda image: np.hstack([image[:, 64:], make_texture(99, 64)]),
    "mirrored crop": lambda image: image[10:110, 120:20:-1],
    "quarter turn": np.rot90,
    "tilted": lambda image: ndimage.rotate(image, 15, reshape=False),
    "enlarged": lambda image: ndimage.zoom(image, 1.4),
    "dim JPEG": lambda image: compress_jpeg(image // 2),
}


@pytest.mark.parametrize("name", COPY_TRANSFORMS)
def test_copy_is_grouped_with_original_and_unrelated_images_are_not(name):
    images = [make_texture(seed) for seed in range(8)]
    assert group_images([*images, COPY_TRANSFORMS[name](images[5])]) == ([*range(8), 5], False)


def test_common_border_does_not_create_duplicates():
    disc_mask = np.hypot(*np.mgrid[-64:64, -64:64]) < 56
    assert group_images([make_texture(seed) * disc_mask for seed in range(4)]).group_ids == [0, 1, 2, 3]


def test_single_panning_sequence_is_split_into_several_groups():
    strip = make_texture(0, 400)
    group_ids, is_single_scene = group_images([strip[:, left : left + 128] for left in range(0, 256, 32)])
    assert is_single_scene
    assert group_ids == sorted(group_ids)
    assert np.bincount(group_ids).max() <= 4


def test_frames_of_one_scene_share_a_fold(generator):
    frames = [
        (image + step / 255, mask) for image, mask in make_labelled_images(range(4)) for step in range(3)
    ]
    for training, held_out in split_folds(
        make_small_segmenter().prepare_training_examples(frames), 2, generator
    ):
        training_scenes, held_out_scenes = (
            {example.image_index // 3 for example in split} for split in (training, held_out)
        )
        assert len(training_scenes) == 2
        assert held_out_scenes == set(range(4)) - training_scenes


def test_copy_of_training_image_is_reported_and_not_scored(tmp_path):
    root, output_directory = write_dataset(tmp_path / "data", val=1, test=3), tmp_path / "out"
    for copy, original in {"val0": "train0", "test1": "train2"}.items():
        for subdirectory in "images", "masks":
            save_image(
                read_image_array(root / subdirectory / f"{original}.png")[:, ::-1],
                root / subdirectory / f"{copy}.png",
            )
    stdout = assert_success(run_train_command(root, output_directory))
    page = ReportPage((output_directory / "report.html").read_bytes())
    for text in stdout, page.text[None]:
        assert "not scored: val0 (train0)." in text
        assert "not scored: test1 (train2)." in text
    assert "On 2 test images" in page.text[None]
    assert "val" not in read_json(output_directory / "metrics.json")


def test_single_scene_scores_are_not_reported_as_cross_validation(tmp_path):
    image, mask = make_scene(0)
    for index in range(4):
        save_image(image // 2 + index, tmp_path / f"data/images/{index}.png")
        save_image(mask, tmp_path / f"data/masks/{index}.png")
    assert_success(run_train_command(tmp_path / "data", tmp_path / "out"))
    assert list(read_json(tmp_path / "out/metrics.json")) == ["same_scene", "seconds"]
