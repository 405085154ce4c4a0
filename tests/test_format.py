"""Checkpoints of every release must load completely in later releases. Never regenerate formats/.

The small models were trained on the synthetic test scenes; each has a file with an input image and the
expected outputs. The others were trained on the demo dataset; each has a PNG of its predicted masks for the
test scenes, stacked vertically.
"""

import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from jcas_torch import Segmenter
from jcas_torch.serialization import checkpoint
from tests.scenes import read_image_array

CHECKPOINT_DIRECTORY = Path(__file__).parent / "formats"


@pytest.mark.parametrize("name", ["1-hybrid", "1-jcas", "1-stypboost", "2-hybrid", "3-hybrid", "4-hybrid"])
def test_released_checkpoint_reproduces_predictions(name):
    model = Segmenter.load(CHECKPOINT_DIRECTORY / f"{name}.safetensors")
    expected = load_file(CHECKPOINT_DIRECTORY / f"{name}.expected")
    assert model.classes == ["class 0", "class 1", "class 2"]
    assert "pairwise" in model.field.strengths
    # On another processor, rounding may assign a descriptor to a different visual word.
    assert (model(expected["image"]) == expected["labels"]).float().mean() > 0.995
    assert (model.probabilities(expected["image"]) - expected["probabilities"]).abs().mean() < 0.002
    assert torch.equal(expected["labels"].unique(), torch.arange(3, dtype=torch.uint8))


def test_loaded_model_ignores_default_dtype():
    model = Segmenter.load(CHECKPOINT_DIRECTORY / "3-hybrid.safetensors")
    expected = load_file(CHECKPOINT_DIRECTORY / "3-hybrid.expected")
    torch.set_default_dtype(torch.float64)
    try:
        assert (model(expected["image"]) == expected["labels"]).float().mean() > 0.995
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["1-styles", "1-dino"])
def test_released_checkpoint_reproduces_demo_masks(name, demo_scenes, request):
    if "dino" in name:
        request.getfixturevalue("dinov2")
    model = Segmenter.load(CHECKPOINT_DIRECTORY / f"{name}.safetensors")
    images = [image for image, _ in demo_scenes.test]
    labels = torch.cat([*model(torch.stack(images))]).numpy()
    assert (labels == read_image_array(CHECKPOINT_DIRECTORY / f"{name}.png")).mean() > 0.995


@pytest.mark.parametrize("name", ["1-hybrid", "1-jcas", "1-stypboost", "1-styles", "1-dino"])
def test_released_checkpoint_round_trips_in_current_format(name, tmp_path):
    model = Segmenter.load(CHECKPOINT_DIRECTORY / f"{name}.safetensors")
    model.save(tmp_path / "model.safetensors")
    assert read_header(tmp_path / "model.safetensors")["format"] == checkpoint.FORMAT_VERSION
    reloaded = Segmenter.load(tmp_path / "model.safetensors")
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def read_header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["jcas_torch"])


def test_backend_in_format_1_checkpoint_is_ignored(tmp_path):
    header = read_header(released_path := CHECKPOINT_DIRECTORY / "1-hybrid.safetensors")
    del header["format"], header["sha256"]
    header["settings"]["unary"]["booster"]["backend"] = "torch"
    checkpoint.write_checkpoint(path := tmp_path / "model.safetensors", header, load_file(released_path))
    # The checksum does not cover the format number.
    save_file(load_file(released_path), path, {"jcas_torch": json.dumps(read_header(path) | {"format": 1})})
    assert Segmenter.load(path).settings.unary.booster.backend == "auto"
