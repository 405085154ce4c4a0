"""Corrections, renamed and replaced images, edited tables and write errors in repeated runs of infer.py."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import roifile
from PIL import Image

from jcas_torch import Segmenter
from jcas_torch.data.results.reader import read_results
from jcas_torch.io.legend import Legend
from jcas_torch.measurement import connected_components
from tests.cli.commands import assert_success, read_summary, run_infer_command
from tests.cli.test_measurements import read_object_rows, save_model_with_legend
from tests.cli.test_output_directory import convert_to_released_layout, read_output_files, write_images
from tests.data.builders import save_image
from tests.io.test_containers import save_series
from tests.scenes import make_scene, read_image_array

CLASS_NAMES = "background", "brick", "pond"

CORRECTION = np.zeros_like(make_scene(0)[1])
CORRECTION[4:14, 4:14], CORRECTION[20:22, 20:23] = 1, 2


@pytest.fixture(scope="module")
def first_run(run_directory, tmp_path_factory):
    """A directory with a model, the images in/a.png and in/b.png, and all of their results in out/."""
    root = save_model_with_legend(run_directory, tmp_path_factory.mktemp("first_run"), CLASS_NAMES)
    arguments = "objects=true", "overlays=true", "outlines=geojson", "probabilities=true"
    assert_success(run_infer_command(root, write_images(root / "in", a=0, b=1), root / "out", *arguments))
    return root


@pytest.fixture(autouse=True)
def copy_first_run(first_run, tmp_path):
    shutil.copytree(first_run, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def run_again(tmp_path, output_directory):
    return lambda *arguments, source="in": run_infer_command(tmp_path, source, output_directory, *arguments)


@pytest.fixture
def corrected_bytes(output_directory, copy_first_run):
    return save_image(CORRECTION, output_directory / "masks/a.png").read_bytes()


def forbid_segmentation():
    return patch.object(Segmenter, "prepare_request", side_effect=AssertionError("segmented again"))


def list_areas(rows, image_name):
    return [(row["class"], int(row["pixels"])) for row in rows if row["image"] == image_name]


def assert_correction_is_measured(output_directory, image_name="a.png"):
    expected = [("brick", 100), ("pond", 6)]
    assert list_areas(read_object_rows(output_directory), image_name) == expected
    assert list_areas(read_summary(output_directory), image_name)[1:] == expected


def test_correction_is_measured_in_every_file_without_segmenting(
    run_again, output_directory, corrected_bytes
):
    assert not read_results(output_directory).results[0].find_current_measurements()
    with forbid_segmentation():
        assert_success(run_again())
    assert_correction_is_measured(output_directory)
    assert read_results(output_directory).results[0].find_current_measurements()
    assert list({row["image"]: row["corrected"] for row in read_summary(output_directory)}.items()) == [
        ("b.png", "0"),
        ("a.png", "1"),
    ]
    assert ((read_image_array(output_directory / "objects/a.tif") > 0) == (CORRECTION > 0)).all()
    overlay = read_image_array(output_directory / "overlays/a.png")[: len(CORRECTION), : CORRECTION.shape[1]]
    assert ((np.ptp(overlay, axis=2) > 0) == (CORRECTION > 0)).all()
    assert len(json.loads((output_directory / "outlines/a.geojson").read_bytes())["features"]) == 2
    assert (output_directory / "masks/a.png").read_bytes() == corrected_bytes


def test_reverted_correction_restores_predicted_results(
    run_again, output_directory, first_run, corrected_bytes
):
    assert_success(run_again())
    shutil.copy(first_run / "out/masks/a.png", output_directory / "masks")
    assert_success(run_again())
    assert read_output_files(output_directory) == read_output_files(first_run / "out")


@pytest.mark.parametrize("encoding", ["RGB", "reordered palette", "erased RGBA"])
def test_correction_is_decoded_as_editors_save_it(run_again, output_directory, encoding):
    colours = np.array(Legend.from_classes(3).colours, np.uint8)
    pil_image = Image.fromarray(colours[CORRECTION])
    if encoding == "reordered palette":
        pil_image = Image.fromarray(2 - CORRECTION)
        pil_image.putpalette(colours[::-1].tobytes())
    elif encoding == "erased RGBA":
        pil_image = Image.fromarray(
            np.dstack([colours[CORRECTION.clip(1)], np.uint8(255) * (CORRECTION > 0)])
        )
    pil_image.save(output_directory / "masks/a.png")
    assert_success(run_again())
    assert_correction_is_measured(output_directory)


def test_correction_under_another_extension_is_measured(run_again, tmp_path, output_directory):
    path = save_image(CORRECTION, output_directory / "masks/a.tif")
    assert read_results(output_directory).results[0].mask_path == path
    for _ in range(2):
        assert_success(run_again())
        assert_correction_is_measured(output_directory)
        assert (output_directory / "masks/a.png").exists()
    save_model_with_legend(tmp_path, tmp_path, CLASS_NAMES, (0, 1, 3))
    assert_success(run_again())
    assert_correction_is_measured(output_directory)
    assert not (output_directory / "masks/a.png").exists()


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(CORRECTION[:9], "the mask is 40×9"), (CORRECTION * 7, "7 is not the value or colour")],
)
def test_invalid_correction_is_reported_and_not_listed(run_again, output_directory, mask, cause):
    save_image(mask, output_directory / "masks/a.png")
    result = run_again()
    assert (result.status, cause in result.err) == (1, True), result
    assert {row["image"] for row in read_summary(output_directory) + read_object_rows(output_directory)} == {
        "b.png"
    }


@pytest.mark.parametrize("is_released_layout", [False, True])
@pytest.mark.usefixtures("corrected_bytes")
def test_correction_keeps_its_classes_under_renumbered_model(
    run_again, tmp_path, output_directory, is_released_layout
):
    if is_released_layout:
        convert_to_released_layout(output_directory)
    save_model_with_legend(tmp_path, tmp_path, ("pond", "background", "brick"), (1, 2, 3))
    assert_success(run_again("mask_format=tiff"))
    assert_correction_is_measured(output_directory)
    assert {path.name for path in (output_directory / "masks").iterdir()} == {"a.png", "b.tif"}
    save_model_with_legend(tmp_path, tmp_path, ("background", "brick", "tree"), (0, 1, 5))
    assert "contains pond, which this model lacks" in run_again().err


@pytest.mark.usefixtures("corrected_bytes")
def test_correction_outside_input_is_measured(run_again, output_directory):
    assert_success(run_again(source="in/b.png"))
    assert_correction_is_measured(output_directory)


@pytest.mark.parametrize("source", ["in", "other"])
def test_correction_is_detached_from_another_image_of_same_name(
    run_again, tmp_path, output_directory, corrected_bytes, source
):
    write_images(tmp_path / source, a=5)
    stdout = assert_success(run_again(f"overwrite={source == 'other'}", source=source))
    assert "Moved your masks/a.png to previous-corrections/1/masks/a.png" in stdout
    assert (output_directory / "previous-corrections/1/masks/a.png").read_bytes() == corrected_bytes
    assert (read_image_array(output_directory / "masks/a.png") == make_scene(5)[1]).mean() > 0.8
    assert not any(result.is_corrected for result in read_results(output_directory).results)


@pytest.mark.parametrize(
    ("renames", "source", "expected_names"),
    [
        ([("a.png", "c.png")], "in", ["c.png", "b.png"]),
        ([("a.png", "A.png"), ("b.png", "day 2/b.png")], "in", ["A.png", "day 2/b.png"]),
        ([("a.png", "x"), ("b.png", "a.png"), ("x", "b.png")], "in", ["b.png", "a.png"]),
        ([], ".", ["in/a.png", "in/b.png"]),
    ],
    ids=["name", "directory", "swap", "parent input"],
)
def test_results_follow_renamed_images(
    run_again, tmp_path, output_directory, corrected_bytes, renames, source, expected_names
):
    for name, new_name in renames:
        (tmp_path / "in" / new_name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).rename(tmp_path / "in" / new_name)
    with forbid_segmentation():
        assert_success(run_again("probabilities=true", source=source))
    assert_correction_is_measured(output_directory, expected_names[0])
    assert (output_directory / "masks" / expected_names[0]).read_bytes() == corrected_bytes
    assert {row["image"] for row in read_object_rows(output_directory)} == set(expected_names)
    assert {row["image"]: row["corrected"] for row in read_summary(output_directory)} == dict(
        zip(expected_names, "10", strict=True)
    )
    stems = {
        name.partition("/")[2].rpartition(".")[0]
        for name in read_output_files(output_directory)
        if "/" in name
    }
    assert stems == {name.removesuffix(".png") for name in expected_names}
    assert len(read_output_files(output_directory)) == 2 + 2 * 6


def test_images_that_a_container_no_longer_has_are_not_counted(run_again, tmp_path, output_directory):
    def segment_series(series_count):
        save_series(tmp_path / "in/scan.ome.tif", [make_scene(seed)[0] for seed in range(series_count)])
        assert_success(run_again())
        return {row["image"] for row in read_summary(output_directory)} - {"a.png", "b.png"}

    assert segment_series(1) == {"scan.ome.tif"}
    corrected_bytes = save_image(CORRECTION, output_directory / "masks/scan.ome.png").read_bytes()
    assert segment_series(3) == {"scan@0.ome.tif", "scan@1.ome.tif", "scan@2.ome.tif"}
    assert (output_directory / "previous-corrections/1/masks/scan.ome.png").read_bytes() == corrected_bytes
    assert segment_series(2) == {"scan@0.ome.tif", "scan@1.ome.tif"}
    assert_success(run_again(source="in/b.png"))
    assert len(read_results(output_directory).results) == 4


def test_copy_of_image_is_a_separate_image(run_again, tmp_path, output_directory):
    shutil.copy(tmp_path / "in/a.png", tmp_path / "in/c.png")
    assert "Wrote 1 of 3" in assert_success(run_again())
    assert len(read_results(output_directory).results) == 3


@pytest.mark.usefixtures("corrected_bytes")
def test_object_options_persist_in_runs_without_objects(run_again, tmp_path, output_directory):
    with forbid_segmentation():
        assert_success(run_again("objects=true", "min_size=100", "outlines=imagej"))
    assert [roi.name for roi in roifile.roiread(output_directory / "outlines/a.zip")] == ["brick-1"]
    write_images(tmp_path / "in", c=2)
    assert_success(run_again())
    rows = read_object_rows(output_directory)
    assert {row["image"] for row in rows} == {"a.png", "b.png", "c.png"}
    assert min(int(row["pixels"]) for row in rows) == 100
    assert ("pond", 6) in list_areas(read_summary(output_directory), "a.png")
    shutil.rmtree(output_directory / "measurements")
    (output_directory / "objects.csv").unlink()
    assert_success(run_again())
    assert not (output_directory / "objects.csv").exists()


@pytest.mark.parametrize("is_released_layout", [False, True])
def test_table_saved_by_spreadsheet_is_kept_and_not_joined(
    run_again, tmp_path, output_directory, is_released_layout
):
    table_path, expected_rows = output_directory / "measurements/a.csv", read_object_rows(output_directory)
    edited_bytes = table_path.read_text().replace(",", ";").replace(".", ",").encode("utf-16")
    table_path.write_bytes(edited_bytes)
    if is_released_layout:
        convert_to_released_layout(output_directory)
    else:
        (tmp_path / "in/a.png").unlink()
    assert_success(run_again("objects=true"))
    assert read_object_rows(output_directory) == expected_rows
    assert table_path.read_bytes() == edited_bytes


def test_edited_object_table_does_not_stop_run_without_objects(run_again, output_directory):
    (output_directory / "objects.csv").write_text("my notes")
    assert "Kept your edited" in assert_success(run_again())
    assert (output_directory / "objects.csv").read_text() == "my notes"


@pytest.mark.parametrize(
    ("blocked_name", "is_listed"),
    [("masks/0", False), ("masks/0/c.png/x", False), ("overlays/0/c.png/x", True)],
)
def test_unwritable_result_fails_only_its_image(
    run_again, tmp_path, output_directory, blocked_name, is_listed
):
    write_images(tmp_path / "in/0", c=2)
    write_images(tmp_path / "in", d=3)
    (output_directory / blocked_name).parent.mkdir(parents=True, exist_ok=True)
    (output_directory / blocked_name).touch()
    for _ in range(2):
        result = run_again("overlays=true")
        assert "c.png: cannot be written" in result.err
        assert result.err.endswith("1 of 4 images failed\n")
        for rows in read_summary(output_directory), read_object_rows(output_directory):
            assert {row["image"] for row in rows} == {"a.png", "b.png", "d.png", *["0/c.png"] * is_listed}


def test_user_images_in_result_subdirectories_are_inputs(tmp_path):
    root = tmp_path / "in"
    for name in "objects", "masks":
        write_images(root / name, own=2)
    assert "Wrote 4 of 4" in assert_success(run_infer_command(tmp_path, root, root, "objects=true"))
    save_image(CORRECTION, root / "masks/a.png")
    write_images(root / "objects", later=3)
    write_images(root, a=5)
    for expected in "Wrote 2 of 5", "Wrote 0 of 5":
        assert expected in assert_success(run_infer_command(tmp_path, root, root, "objects=true"))


@pytest.mark.parametrize("has_edited_ids", [False, True])
def test_added_outlines_reuse_unedited_object_ids(run_again, output_directory, has_edited_ids):
    expected = read_output_files(output_directory)
    (output_directory / "outlines/a.geojson").unlink()
    if has_edited_ids:
        expected["objects/a.tif"] = save_image(CORRECTION, output_directory / "objects/a.tif").read_bytes()
    with patch.object(connected_components, "label_objects", wraps=connected_components.label_objects) as spy:
        assert_success(run_again("outlines=geojson", "overlays=true", "probabilities=true"))
    assert spy.call_count == has_edited_ids
    assert read_output_files(output_directory) == expected
