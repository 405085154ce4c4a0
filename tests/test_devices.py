"""End-to-end tests of every preset on a simulated device and, if available, on a GPU."""

import pytest
import torch

from jcas_torch import Segmenter
from jcas_torch.boosting.kernels import reference
from jcas_torch.runtime.transfers import cache_host_values, read_buffer
from tests.devices import SIMULATED_DEVICE, SimulatedDeviceMode
from tests.scenes import make_labelled_images, make_small_segmenter

TRAINING_DATA = make_labelled_images(range(4))
TEST_IMAGES, TEST_MASKS = map(torch.stack, zip(*make_labelled_images([7, 8]), strict=True))
UNARY_SETTINGS_BY_PRESET = {
    "hybrid": {"styles": {"kinds": ["appearance"], "counts": [2]}},
    "dino": {"backbone": {"name": "test_vit", "patches": 48}},
    "jcas": {},
    "stypboost": {
        "words": {"sift": 0, "hog": 0, "colour_hog": 0, "texton": 16, "colour": 16, "location": 0},
        "styles": {"counts": [1, 2], "betas": [0.1]},
    },
}


def exceeds_agreement(labels, expected, min_fraction):
    return (labels.cpu() == expected.cpu()).float().mean() > min_fraction


@pytest.mark.usefixtures("untrained_backbones", "few_scene_rounds")
@pytest.mark.parametrize("preset", UNARY_SETTINGS_BY_PRESET)
def test_preset_fits_and_segments_on_device(preset, device, tmp_path):
    model = (
        make_small_segmenter(preset, unary=UNARY_SETTINGS_BY_PRESET[preset], tile=32)
        .to(device)
        .fit(TRAINING_DATA)
    )
    assert {tensor.device.type for tensor in (*model.buffers(), *model.parameters())} == {device.type}
    labels = model(TEST_IMAGES.to(device))
    assert labels.device.type == device.type
    assert exceeds_agreement(labels, TEST_MASKS, 0.85)
    # Two concatenated images exceed one tile. The result is on the input's device, here the CPU.
    probabilities = model.probabilities(torch.cat([*TEST_IMAGES], 2)[None])
    assert probabilities.is_cpu
    assert exceeds_agreement(probabilities.argmax(1), torch.cat([*TEST_MASKS], 1), 0.6)
    model.save(tmp_path / "model.safetensors")
    loaded = Segmenter.load(tmp_path / "model.safetensors")
    assert exceeds_agreement(loaded(TEST_IMAGES), labels, 0.97)
    assert exceeds_agreement(loaded.to(device)(TEST_IMAGES), labels, 0.99)


@pytest.mark.usefixtures("untrained_backbones")
def test_inference_synchronizes_only_for_required_host_transfers(monkeypatch):
    model = make_small_segmenter("dino", unary=UNARY_SETTINGS_BY_PRESET["dino"]).fit(TRAINING_DATA)
    model.field.model.full.data.clamp_(min=0.05)
    model.unary.mixing.weight.fill_(0.4)
    # The Triton kernel does not synchronise, but the reference implementation does.
    monkeypatch.setattr(reference, "add_votes", lambda *_: None)
    with SimulatedDeviceMode() as device:
        model = model.to(SIMULATED_DEVICE)

        def count_synchronizations(images):
            device.sync_counts.clear()
            list(model.stream_predictions(map(model.prepare_request, images), detail="confidence"))
            return device.sync_counts.copy()

        count_synchronizations(TEST_IMAGES)
        # One synchronisation each for the logits, the colours, the interest points and the novelty score.
        assert count_synchronizations(TEST_IMAGES) - count_synchronizations(TEST_IMAGES[:1]) == {
            "cpu": 3,
            "item": 1,
        }


def test_buffer_reads_are_cached_only_within_context():
    with SimulatedDeviceMode() as device:
        buffer = torch.arange(1, 3, device=SIMULATED_DEVICE)
        with cache_host_values({}):
            assert read_buffer(buffer) == read_buffer(buffer) == [1, 2]
        assert read_buffer(buffer.fill_(3)) == [3, 3]
        assert device.sync_counts == {"cpu": 2}


def test_simulated_device_rejects_mixed_device_operations():
    with SimulatedDeviceMode():
        cpu_tensor, device_tensor = torch.arange(3), torch.arange(3, device=SIMULATED_DEVICE)
        assert (device_tensor[cpu_tensor] + cpu_tensor[1]).cpu().tolist() == [1, 2, 3]
        for invalid_operation in (
            lambda: cpu_tensor + device_tensor,
            lambda: cpu_tensor[device_tensor],
            device_tensor.numpy,
        ):
            with pytest.raises(AssertionError):
                invalid_operation()
