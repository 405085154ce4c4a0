"""User-specified styles. Two cameras record the same colours, with classes 1 and 2 swapped."""

import shutil

import numpy as np
import pytest

from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_json,
    run_infer_command,
    run_train_command,
)
from tests.data.builders import save_image
from tests.scenes import make_scene, read_image_array

LABELS_BY_CAMERA = {"east": np.uint8([0, 1, 2]), "west": np.uint8([0, 2, 1])}


@pytest.fixture(scope="module")
def styled_directory(tmp_path_factory):
    """A directory that is both the dataset and the training output. Both cameras have identical images."""
    root = tmp_path_factory.mktemp("styled")
    for camera, labels in LABELS_BY_CAMERA.items():
        for seed in range(4):
            save_image(make_scene(seed)[0], root / f"images/{camera}/{seed}.png")
            save_image(labels[make_scene(seed)[1]], root / f"masks/{camera}/{seed}.png")
    rows = [f"{camera}/{seed}.png,{camera}" for camera in LABELS_BY_CAMERA for seed in range(4)]
    (root / "styles.csv").write_text("\n".join(["image,style", *rows]))
    (root / "test.txt").write_text("east/3\nwest/3")
    assert_success(run_train_command(root, root))
    return root


def matches_camera_labels(camera, mask_path):
    return (read_image_array(mask_path) == LABELS_BY_CAMERA[camera][make_scene(3)[1]]).mean() > 0.85


def test_training_and_inference_use_same_styles(styled_directory, tmp_path, output_directory):
    full_scores = read_json(styled_directory / "metrics.json")["test"]["full"]
    assert full_scores["miou"] > 70
    for camera in LABELS_BY_CAMERA:
        shutil.copytree(
            styled_directory / "masks" / camera,
            tmp_path / "truth" / camera,
            ignore=lambda _, names: set(names) - {"3.png"},
        )
    assert "infers" not in assert_success(
        run_infer_command(styled_directory, styled_directory / "images", output_directory, "masks=truth")
    )
    assert read_json(output_directory / "metrics.json")["test"]["full"] == full_scores


@pytest.mark.parametrize(("camera", "source"), [("east", "east"), ("west", "west/3.png")])
def test_dataset_subpath_uses_dataset_style_table(styled_directory, output_directory, camera, source):
    assert_success(
        run_infer_command(styled_directory, styled_directory / "images" / source, output_directory)
    )
    assert matches_camera_labels(camera, output_directory / "masks/3.png")


def test_input_directory_style_table_is_used(styled_directory, tmp_path, output_directory):
    for name in "abcd":
        save_image(make_scene(3)[0], tmp_path / f"photos/{name}.png")
    assert "the style of 4 images" in assert_success(
        run_infer_command(styled_directory, "photos", output_directory)
    )
    (tmp_path / "photos/styles.csv").write_text("a,east\nb,west\nc,north")
    stdout = assert_success(run_infer_command(styled_directory, "photos", output_directory))
    assert "infers a style for north" in stdout
    assert "the style of 1 image," in stdout
    assert matches_camera_labels("east", output_directory / "masks/a.png")
    assert matches_camera_labels("west", output_directory / "masks/b.png")
    (tmp_path / "other.csv").write_text("a,west")
    assert_success(run_infer_command(styled_directory, "photos", output_directory, "styles=other.csv"))
    assert matches_camera_labels("west", output_directory / "masks/a.png")


def test_style_table_is_rejected_for_model_without_styles(run_directory, styled_directory, output_directory):
    result = run_infer_command(
        run_directory,
        styled_directory / "images",
        output_directory,
        f"styles={styled_directory / 'styles.csv'}",
    )
    assert "not trained with a styles.csv" in assert_input_error(result)
