"""Training and inference under interruption, repetition, and memory or disk exhaustion."""

import errno
import os
import shutil
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import timm
import torch

from jcas_torch import Segmenter
from jcas_torch.features.backbone import load_network
from jcas_torch.reporting.evaluation import Evaluation
from tests.cli.commands import (
    assert_input_error,
    assert_success,
    read_file_tree,
    read_json,
    run_infer_command,
    run_train_command,
)
from tests.data.builders import save_image
from tests.scenes import make_scene, read_image_array

MODEL_FILE = "model.safetensors"


def patch_to_raise(name, error=KeyboardInterrupt, owner=Segmenter):
    """Patch the method `name` of `owner` with a mock whose side effect is `error`."""
    return patch.object(owner, name, Mock(side_effect=error))


def forbid_call(name):
    return patch_to_raise(name, AssertionError(f"{name} was repeated"))


@pytest.fixture(scope="module")
def interrupted_run(dataset_directory, tmp_path_factory):
    """The output directory of a run that was interrupted after the unary stage."""
    directory = tmp_path_factory.mktemp("broken_off")
    with patch_to_raise("fit_field"):
        result = run_train_command(dataset_directory, directory)
    assert (result.status, result.err) == (130, "Interrupted.\n")
    assert not (directory / MODEL_FILE).exists()
    return directory


def test_resume_skips_unary_stage_and_writes_identical_model(
    interrupted_run, dataset_directory, run_directory, output_directory
):
    with forbid_call("fit_unary"):
        assert_success(
            run_train_command(dataset_directory, shutil.copytree(interrupted_run, output_directory))
        )
    assert read_file_tree(output_directory).keys() == read_file_tree(run_directory).keys()
    assert read_file_tree(output_directory)[MODEL_FILE] == read_file_tree(run_directory)[MODEL_FILE]


def test_svm_unary_resumes_after_interrupt(dataset_directory, tmp_path, output_directory):
    assert_success(run_train_command(dataset_directory, tmp_path / "whole", model="jcas"))
    with patch_to_raise("fit_field"):
        run_train_command(dataset_directory, output_directory, model="jcas")
    with forbid_call("fit_unary"):
        assert_success(run_train_command(dataset_directory, output_directory, model="jcas"))
    assert read_file_tree(output_directory)[MODEL_FILE] == read_file_tree(tmp_path / "whole")[MODEL_FILE]


def test_interrupt_during_scoring_does_not_retrain(dataset_directory, run_directory, output_directory):
    with patch_to_raise("from_dataset", owner=Evaluation):
        assert run_train_command(dataset_directory, output_directory, "overwrite=true").status == 130
    with forbid_call("fit_unary"), forbid_call("fit_field"):
        assert_success(run_train_command(dataset_directory, output_directory, "overwrite=true"))
    assert (
        read_json(output_directory / "metrics.json")["test"]
        == read_json(run_directory / "metrics.json")["test"]
    )


def modify_pixel(path):
    """Change one pixel of the image `path`, and restore the file's timestamps."""
    stat_result, pixels = path.stat(), read_image_array(path)
    pixels[0, 0] ^= 1
    os.utime(save_image(pixels, path), ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))


INVALIDATING_CHANGES = {
    "image": lambda root, directory: modify_pixel(root / "images/train1.png"),
    "mask": lambda root, directory: modify_pixel(root / "masks/train1.png"),
    "list": lambda root, directory: (root / "train.txt").write_text("train0\ntrain1\ntrain2"),
    "names": lambda root, directory: (root / "classes.txt").write_text("a\nb\nc"),
    "styles": lambda root, directory: (root / "styles.csv").write_text(
        "".join(f"train{n},{n % 2}\n" for n in range(4))
    ),
    "damage": lambda root, directory: os.truncate(directory / ".unary.safetensors", 5000),
    "seed": "seed=1",
    "setting": "model.unary.booster.shrinkage=0.5",
    "reading": "dataset.unlabelled=[2]",
}


@pytest.mark.parametrize("change", INVALIDATING_CHANGES.values(), ids=INVALIDATING_CHANGES)
def test_stale_unary_checkpoint_is_not_reused(interrupted_run, dataset_copy, output_directory, change):
    shutil.copytree(interrupted_run, output_directory)
    if callable(change):
        change(dataset_copy, output_directory)
    with patch_to_raise("fit_unary") as mock_fit, forbid_call("fit_field"):
        run_train_command(dataset_copy, output_directory, *([] if callable(change) else [change]))
    mock_fit.assert_called_once()


def test_final_model_is_replaced_only_with_overwrite(run_directory, dataset_directory, output_directory):
    original_files = read_file_tree(shutil.copytree(run_directory, output_directory))
    with forbid_call("fit_unary"):
        assert "is kept" in assert_success(run_train_command(dataset_directory, output_directory))
        assert "overwrite=true" in assert_input_error(
            run_train_command(dataset_directory, output_directory, "seed=1")
        )
        assert "overwrite=true" in assert_input_error(
            run_train_command(dataset_directory, output_directory, "seed=1", "overwrite=no")
        )
    with patch_to_raise("fit_field"):
        run_train_command(dataset_directory, output_directory, "seed=1", "overwrite=true")
    assert read_file_tree(output_directory)[MODEL_FILE] == original_files[MODEL_FILE]
    with patch_to_raise("from_dataset", owner=Evaluation):
        run_train_command(dataset_directory, output_directory, "seed=1", "overwrite=true")
    assert read_file_tree(output_directory)[MODEL_FILE] != original_files[MODEL_FILE]
    assert not (output_directory / "metrics.json").exists()


def test_concurrently_saved_model_is_preserved(run_directory, dataset_directory, output_directory):
    with patch_to_raise("fit_field", lambda *_: shutil.copy(run_directory / MODEL_FILE, output_directory)):
        assert "overwrite=true" in assert_input_error(
            run_train_command(dataset_directory, output_directory, "seed=1")
        )
    assert read_file_tree(output_directory)[MODEL_FILE] == read_file_tree(run_directory)[MODEL_FILE]


def test_unwritable_output_is_detected_before_training(dataset_directory, output_directory):
    output_directory.write_text("notes")
    with forbid_call("fit_unary"):
        assert f"{output_directory} is not a directory" in assert_input_error(
            run_train_command(dataset_directory, output_directory)
        )


def simulate_full_disk(successful_writes):
    """Let `successful_writes` files be written. Each later write stops halfway and raises ENOSPC."""
    original_open, written_paths = Path.open, []

    def open_file(path, mode="r", *arguments, **options):
        file = original_open(path, mode, *arguments, **options)
        written_paths.extend([path] * (mode == "wb"))
        if mode == "wb" and len(written_paths) > successful_writes:

            def write_truncated_content(content, original_write=file.write):
                original_write(content[: len(content) // 2])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

            file.write = write_truncated_content
        return file

    return patch.object(Path, "open", open_file)


def test_full_disk_preserves_previous_model(run_directory, dataset_directory, output_directory):
    original_files = read_file_tree(shutil.copytree(run_directory, output_directory))
    with simulate_full_disk(successful_writes=2):
        message = assert_input_error(
            run_train_command(dataset_directory, output_directory, "seed=1", "overwrite=true")
        )
    assert f"{MODEL_FILE}: cannot be written: No space left" in message
    assert {
        name: content
        for name, content in read_file_tree(output_directory).items()
        if name != ".unary.safetensors"
    } == original_files
    with forbid_call("fit_unary"):
        assert_success(run_train_command(dataset_directory, output_directory, "seed=1", "overwrite=true"))


def test_full_disk_leaves_no_truncated_masks(run_directory, dataset_directory, tmp_path, output_directory):
    with simulate_full_disk(successful_writes=3):  # The manifest and two masks.
        assert "No space left" in assert_input_error(
            run_infer_command(run_directory, dataset_directory / "images", output_directory)
        )
    written_masks = read_file_tree(output_directory / "masks")
    assert_success(run_infer_command(run_directory, dataset_directory / "images", output_directory))
    assert len(written_masks) == 2
    assert written_masks.items() < read_file_tree(output_directory / "masks").items()


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "device=cpu"),
        (BrokenProcessPool(), "worker died"),
        (lambda *_: torch.empty(1 << 60, dtype=torch.uint8), "machine is out of memory"),
        (lambda *_: np.empty(1 << 60, np.uint8), "machine is out of memory"),
    ],
)
def test_out_of_memory_prints_one_line(dataset_directory, output_directory, error, message):
    with patch_to_raise("fit_unary", error):
        assert message in assert_input_error(run_train_command(dataset_directory, output_directory))


def test_unexpected_exception_is_not_converted_to_input_error(dataset_directory, output_directory):
    with patch_to_raise("fit_unary", RuntimeError("a bug")), pytest.raises(RuntimeError, match="a bug"):
        run_train_command(dataset_directory, output_directory)


def test_corrupt_model_prints_one_line(run_directory, dataset_directory, tmp_path, output_directory):
    os.truncate(shutil.copy(run_directory / MODEL_FILE, tmp_path), 3000)
    assert "is damaged" in assert_input_error(
        run_infer_command(tmp_path, dataset_directory / "images", output_directory)
    )


def test_all_invalid_files_are_reported_before_training(dataset_copy, output_directory):
    (dataset_copy / "images/train0.png").write_text("<html>")
    save_image(make_scene(0)[1][:20], dataset_copy / "masks/test0.png")
    result = run_train_command(dataset_copy, output_directory)
    assert result.status == 1
    assert "train0.png" in result.err
    assert "test0.png" in result.err
    assert not output_directory.exists()


@pytest.mark.usefixtures("untrained_backbones")
def test_offline_inference_attempts_download_once(dataset_directory, tmp_path, output_directory, monkeypatch):
    backbone_overrides = "model.unary.backbone.name=test_vit", "model.unary.backbone.patches=48"
    assert_success(run_train_command(dataset_directory, tmp_path / "run", *backbone_overrides, model="dino"))
    original_create_model, downloads = timm.create_model, []

    def create_model_offline(name, pretrained=False, **options):
        if pretrained:
            downloads.append(name)
            raise OSError("No connection.\nTry again.")
        return original_create_model(name, **options)

    monkeypatch.setattr(timm, "create_model", create_model_offline)
    load_network.cache_clear()
    assert "could not be loaded: No connection" in assert_input_error(
        run_infer_command(tmp_path / "run", dataset_directory / "images", output_directory)
    )
    assert downloads == ["test_vit"]
    assert not (output_directory / "masks").exists()
