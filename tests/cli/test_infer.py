"""infer.py: the files that it writes, and the files that it must not modify."""

import gc
import os
import shutil
import weakref

import numpy as np
import pytest
import torch
from skimage.segmentation import find_boundaries

from jcas_torch import Segmenter
from jcas_torch.inference.predictor import Predictor
from jcas_torch.io.image import read_image
from jcas_torch.reporting.overlay_image import TINT_OPACITY
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_file_tree,
    read_json,
    read_summary,
    run_infer_command,
)
from tests.data.builders import save_image
from tests.scenes import make_scene, read_image_array


@pytest.fixture
def image_directory(tmp_path):
    for seed, name in enumerate(["a.jpg", "day 1/b.v2.png"]):
        save_image(make_scene(seed)[0], tmp_path / "photos" / name)
    return tmp_path / "photos"


def list_visible_files(directory):
    return {name for name in read_file_tree(directory) if not name.startswith(".")}


def test_masks_mirror_input_directory_tree(run_directory, image_directory, output_directory):
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert list_visible_files(output_directory) == {"masks/a.png", "masks/day 1/b.v2.png", "summary.csv"}
    model = Segmenter.load(run_directory / "model.safetensors")
    assert (
        read_image_array(output_directory / "masks/a.png")
        == model(read_image(image_directory / "a.jpg")[None])[0].numpy()
    ).all()


@pytest.mark.parametrize("size", [(1, 1), (2, 57), (57, 3), (33, 47)])
def test_mask_size_equals_image_size(run_directory, tmp_path, output_directory, size):
    assert_success(
        run_infer_command(
            run_directory, save_image(np.full(size, 100, np.uint8), tmp_path / "grey.png"), output_directory
        )
    )
    assert read_image_array(output_directory / "masks/grey.png").shape == size


def test_overlays_probabilities_and_summary_match_masks(run_directory, image_directory, output_directory):
    noise = np.random.default_rng(0).integers(0, 256, (32, 40, 3), np.uint8)
    save_image(noise, image_directory / "b.png")
    assert_success(
        run_infer_command(
            run_directory, image_directory, output_directory, "overlays=true", "probabilities=true"
        )
    )
    rows = read_summary(output_directory)
    qualities = [float(row["expected_miou"]) for row in rows]
    assert qualities == sorted(qualities)
    assert len(set(qualities)) == 3

    labels = read_image_array(output_directory / "masks/a.png")
    probabilities = np.load(output_directory / "probabilities/a.npy")
    assert probabilities.shape == (3, *labels.shape)
    assert np.allclose(probabilities.sum(0), 1, atol=1e-5)
    model = Segmenter.load(run_directory / "model.safetensors")
    assert (
        probabilities == model.probabilities(read_image(image_directory / "a.jpg")[None])[0].numpy()
    ).all()
    assert (probabilities.argmax(0) == labels).mean() > 0.9
    rows_by_class = {row["class"]: row for row in rows if row["image"] == "a.jpg"}
    for label, name in enumerate(["lawn", "brick", "pond"]):
        assert int(rows_by_class[name]["pixels"]) == (labels == label).sum()
        assert float(rows_by_class[name]["confidence"]) == pytest.approx(
            probabilities[label][labels == label].mean(), abs=1e-5
        )
    expected_uncertainty = 1 - np.take_along_axis(probabilities, labels[None], 0).mean()
    assert float(rows_by_class["lawn"]["uncertainty"]) == pytest.approx(expected_uncertainty, abs=1e-5)
    overlay = read_image_array(output_directory / "overlays/a.png")[:32, :40].astype(int)
    colours = read_image_array(output_directory / "masks/a.png", "RGB")
    is_outline = (overlay == colours).all(2)
    assert (is_outline == find_boundaries(labels)).all()
    # The image under the class colours is greyscale.
    assert np.ptp(overlay - colours * TINT_OPACITY, axis=2)[~is_outline].max() <= 1


def test_novel_image_is_reported_and_sorted_first_across_runs(
    run_directory, image_directory, output_directory
):
    save_image(np.full((32, 40, 3), 255, np.uint8), image_directory / "white.png")
    (image_directory / "a.jpg").unlink()
    assert "1 of 2 images is unlike the training images: white.png" in assert_success(
        run_infer_command(run_directory, image_directory, output_directory)
    )
    save_image(make_scene(30)[0], image_directory / "late.png")
    assert "1 of 3 images is unlike" in assert_success(
        run_infer_command(run_directory, image_directory, output_directory)
    )
    first_row, *_, last_row = read_summary(output_directory)
    assert first_row["image"] == "white.png"
    assert float(first_row["novelty"]) > 1 > float(last_row["novelty"])


def test_scoring_uses_only_images_with_masks(run_directory, dataset_copy, output_directory):
    for path in (dataset_copy / "masks").glob("train*"):
        path.unlink()
    (dataset_copy / "masks/test0.png").rename(dataset_copy / "masks/test0_mask.png")
    save_image(make_scene(0)[1], dataset_copy / "masks/spare.png")
    stdout = assert_success(
        run_infer_command(
            run_directory, dataset_copy / "images", output_directory, f"masks={dataset_copy / 'masks'}"
        )
    )
    assert "mean IoU" in stdout
    assert "the 2 labelled images" in stdout
    assert (
        read_json(output_directory / "metrics.json")["test"]["full"]
        == read_json(run_directory / "metrics.json")["test"]["full"]
    )


def test_scoring_uses_model_classes_when_masks_omit_classes(run_directory, tmp_path, output_directory):
    image, mask = make_scene(0, (0, 2))
    mask[0] = 11
    save_image(image, tmp_path / "new/a.png")
    save_image(mask, tmp_path / "new/truth/a.png")
    assert "dataset.unlabelled=[11]" in assert_input_error(
        run_infer_command(run_directory, "new", output_directory, "masks=new/truth")
    )
    assert not output_directory.exists()
    assert_success(
        run_infer_command(
            run_directory, "new", output_directory, "masks=new/truth", "dataset.unlabelled=[11]"
        )
    )
    assert read_json(output_directory / "metrics.json")["test"]["full"]["iou"]["pond"] > 60
    assert list_visible_files(output_directory) == {"masks/a.png", "summary.csv", "metrics.json"}


def test_mismatched_masks_are_reported(
    run_directory, image_directory, dataset_directory, tmp_path, output_directory
):
    assert "no mask has the name" in assert_input_error(
        run_infer_command(
            run_directory, image_directory, output_directory, f"masks={dataset_directory / 'masks'}"
        )
    )
    save_image(make_scene(0)[1][:20], tmp_path / "truth/a.png")
    result = run_infer_command(run_directory, image_directory, output_directory, "masks=truth")
    assert result.status == 1
    assert "truth/a.png: the labels are 40×20" in result.err
    assert len(list_visible_files(output_directory / "masks")) == 2


def test_invalid_images_are_skipped_and_others_written(run_directory, image_directory, output_directory):
    (image_directory / "0 empty.png").touch()
    (image_directory / "cut.png").write_bytes((image_directory / "day 1/b.v2.png").read_bytes()[:200])
    (image_directory / "gone.png").symlink_to("nowhere.png")
    save_image(make_scene(0)[0][..., 0] * np.float32(50), image_directory / "units.tif")
    result = run_infer_command(run_directory, image_directory, output_directory)
    *error_lines, last_line = result.err.splitlines()
    assert result.status == 1
    assert last_line == "error: 4 of 6 images failed"
    for name, error_line in zip(
        ["0 empty.png", "cut.png", "gone.png", "units.tif"], error_lines, strict=True
    ):
        assert error_line.startswith(f"error: {image_directory / name}: ")
    assert list_visible_files(output_directory) == {"masks/a.png", "masks/day 1/b.v2.png", "summary.csv"}
    assert (read_image_array(output_directory / "masks/day 1/b.v2.png") == make_scene(1)[1]).mean() > 0.8


def test_directory_without_images_is_rejected(run_directory, tmp_path, output_directory):
    assert "contains no readable images" in assert_input_error(
        run_infer_command(run_directory, tmp_path, output_directory)
    )


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such names")
def test_non_utf8_filename_is_segmented(run_directory, image_directory, output_directory):
    shutil.copy(image_directory / "a.jpg", image_directory / os.fsdecode(b"caf\xe9.jpg"))
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert (output_directory / "masks" / os.fsdecode(b"caf\xe9.png")).exists()


def test_colliding_stems_keep_extensions(run_directory, image_directory, output_directory):
    save_image(make_scene(5)[0], image_directory / "A.png")
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert (read_image_array(output_directory / "masks/a.jpg.png") == make_scene(0)[1]).mean() > 0.8
    assert (read_image_array(output_directory / "masks/A.png.png") == make_scene(5)[1]).mean() > 0.8
    save_image(make_scene(6)[0], image_directory / "a.jpg.bmp")
    assert "would have the same mask file name" in assert_input_error(
        run_infer_command(run_directory, image_directory, output_directory)
    )


@pytest.mark.parametrize("subdirectory", [".", "results"])
def test_output_inside_input_directory_is_not_used_as_input(run_directory, image_directory, subdirectory):
    assert_success(
        run_infer_command(run_directory, image_directory, image_directory / subdirectory, "overlays=true")
    )
    original_files = read_file_tree(image_directory)
    assert "Wrote 0 of 2" in assert_success(
        run_infer_command(run_directory, image_directory, image_directory / subdirectory, "overlays=true")
    )
    assert read_file_tree(image_directory) == original_files


@pytest.mark.parametrize("suffix", [".png", "_mask.tif"])
def test_user_mask_directory_is_not_modified(run_directory, dataset_copy, suffix):
    for path in list((dataset_copy / "masks").iterdir()):
        path.rename(path.with_name(path.stem + suffix))
    original_files = read_file_tree(dataset_copy)
    assert "choose another output" in assert_input_error(
        run_infer_command(run_directory, dataset_copy / "images", dataset_copy)
    )
    assert read_file_tree(dataset_copy) == original_files


def test_only_generated_files_are_overwritten(run_directory, image_directory, output_directory):
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert "is an input" in assert_input_error(
        run_infer_command(run_directory, output_directory / "masks/a.png", output_directory)
    )
    save_image(make_scene(9)[0], image_directory / "a.jpg")
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert (read_image_array(output_directory / "masks/a.png") == make_scene(9)[1]).mean() > 0.8
    (output_directory / "summary.csv").write_text("my own notes")
    original_files = read_file_tree(output_directory)
    assert str(output_directory / "summary.csv") in assert_input_error(
        run_infer_command(run_directory, image_directory, output_directory)
    )
    assert read_file_tree(output_directory) == original_files


def test_correction_saved_during_run_is_preserved(
    run_directory, image_directory, output_directory, monkeypatch
):
    predict_image = Predictor.predict_image

    def save_correction_and_predict(predictor, request):
        save_image(make_scene(3)[1], output_directory / "masks/a.png")
        return predict_image(predictor, request)

    monkeypatch.setattr(Predictor, "predict_image", save_correction_and_predict)
    (image_directory / "day 1/b.v2.png").unlink()  # Its prediction would save the correction a second time.
    assert_success(run_infer_command(run_directory, image_directory, output_directory))
    assert (read_image_array(output_directory / "masks/a.png") == make_scene(3)[1]).all()


def test_memory_is_independent_of_image_count(run_directory, tmp_path, output_directory, monkeypatch):
    """Each image-sized tensor is freed within the next few images."""
    for seed in range(image_count := 16 + 4 * torch.get_num_threads()):
        save_image(make_scene(seed)[0], tmp_path / f"many/{seed}.png")
    tensor_references, live_counts, original_stream = [], [], Segmenter.stream_predictions

    def track_predictions(model, requests, **options):
        def track_requests():
            for request in requests:
                tensor_references.append(weakref.ref(request.features.source.original))
                yield request

        for prediction in original_stream(model, track_requests(), **options):
            tensor_references.append(weakref.ref(prediction.labels["full"]))
            live_counts.append(sum(reference() is not None for reference in tensor_references))
            yield prediction

    monkeypatch.setattr(Segmenter, "stream_predictions", track_predictions)
    assert_success(
        run_infer_command(run_directory, "many", output_directory, "overlays=true", "probabilities=true")
    )
    assert len(live_counts) == image_count
    assert max(live_counts) <= torch.get_num_threads() + 5
    assert gc.isenabled()


def inject_out_of_memory(monkeypatch, owner, method_name, should_fail):
    original_method, calls = getattr(owner, method_name), []

    def call_or_raise(*arguments):
        calls.append(1)
        if should_fail(len(calls)):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return original_method(*arguments)

    monkeypatch.setattr(owner, method_name, call_or_raise)


def test_batch_out_of_memory_retries_images_individually(
    run_directory, image_directory, output_directory, monkeypatch
):
    inject_out_of_memory(monkeypatch, Predictor, "predict_image", lambda call_count: call_count == 1)
    assert "Wrote 2 of 2" in assert_success(
        run_infer_command(run_directory, image_directory, output_directory)
    )


@pytest.mark.parametrize(
    ("owner", "method_name", "failure_count"),
    [(Segmenter, "prepare_request", 1), (Predictor, "predict_image", 2)],
)
def test_image_exceeding_gpu_memory_is_skipped(
    run_directory, image_directory, output_directory, monkeypatch, owner, method_name, failure_count
):
    inject_out_of_memory(monkeypatch, owner, method_name, lambda call_count: call_count <= failure_count)
    result = run_infer_command(run_directory, image_directory, output_directory)
    assert result.status == 1
    assert "a.jpg: the GPU is out of memory" in result.err
    assert list_visible_files(output_directory / "masks") == {"day 1/b.v2.png"}


def test_scoring_reads_per_class_mask_directories(run_directory, image_directory, tmp_path, output_directory):
    for label, name in enumerate(["lawn", "brick", "pond"]):
        (tmp_path / "truth" / name).mkdir(parents=True)
        np.save(tmp_path / f"truth/{name}/a.npy", make_scene(0)[1] == label)
    assert "dataset.scribbles=true" in assert_input_error(
        run_infer_command(run_directory, image_directory, output_directory, "masks=truth")
    )
    assert_success(
        run_infer_command(
            run_directory, image_directory, output_directory, "masks=truth", "dataset.scribbles=true"
        )
    )
    expected_accuracy = 100 * (read_image_array(output_directory / "masks/a.png") == make_scene(0)[1]).mean()
    assert read_json(output_directory / "metrics.json")["test"]["full"]["accuracy"] == pytest.approx(
        expected_accuracy, abs=0.01
    )
