"""A model's masks hold when exposure, gamma, contrast or colour change, by every path to a mask."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch

from jcas_torch import LiveSegmenter, Segmenter
from jcas_torch.io.image import ImageMetadata
from jcas_torch.io.limits import SizeLimits, use_limits
from tests.preprocessing.test_tone import make_phases
from tests.scenes import make_small_segmenter

TONE_CHANGES = {
    "dark": lambda image: 0.5 * image,
    "bright": lambda image: 1.5 * image,
    "gamma": lambda image: image.clamp(min=0) ** 0.5,
    "flat": lambda image: 0.5 * image + 0.35,
    "vignetting": lambda image: image * torch.linspace(0.75, 1, image.shape[2]),
}


def make_pair(seed, fraction=0.3):
    """The grains are so large that only their brightness identifies their interiors."""
    image, mask = make_phases(seed, fraction, grain_size=12)
    return image, mask.long()


def compute_accuracy(labels, mask):
    return (torch.as_tensor(labels) == mask).float().mean().item()


@pytest.fixture(scope="module")
def model():
    return make_small_segmenter().fit([make_pair(seed) for seed in range(3)])


@pytest.mark.parametrize("change_tone", TONE_CHANGES.values(), ids=TONE_CHANGES)
def test_labels_hold_under_a_change_of_tone(model, change_tone):
    image, mask = make_pair(9)
    assert compute_accuracy(model(change_tone(image)[None])[0], mask) > 0.97


@pytest.mark.parametrize("fraction", [0, 0.03, 0.8])
def test_area_fraction_is_not_drawn_to_that_of_the_training_images(model, fraction):
    labels = model(make_pair(9, fraction)[0][None])
    assert labels.float().mean() == pytest.approx(fraction, abs=0.015)


@pytest.mark.parametrize(("level", "noise_std"), [(0, 0), (0.3, 0), (0.05, 0.01), (0.3, 0.002)])
def test_empty_frame_stays_empty(model, generator, level, noise_std):
    assert not model(level + noise_std * torch.randn(1, 1, 64, 64, generator=generator)).any()


def test_saved_model_keeps_its_correction(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    image = 0.5 * make_pair(9)[0][None]
    assert Segmenter.load(tmp_path / "model.safetensors")(image).equal(model(image))


def make_mosaic():
    """Return a dark image whose left and right blocks each show one phase, and its mask."""
    images, masks = zip(
        *(make_pair(9 + index, fraction) for index, fraction in enumerate([0, 0.3, 0.3, 1, 0, 0.3])),
        strict=True,
    )
    return 0.5 * torch.cat(images, 2), torch.cat(masks, 1)


def test_blocks_of_a_large_file_share_the_correction(model, tmp_path):
    image, mask = make_mosaic()
    tifffile.imwrite(path := tmp_path / "slide.tif", image[0].numpy(), tile=(32, 32))
    with use_limits(SizeLimits(max_pixels=20_000, inference_block_size=96, inference_block_margin=16)):
        assert compute_accuracy(model.label_file(path)[...], mask) > 0.97


def test_live_prediction_holds_on_the_tiles_of_a_darker_image():
    (image, mask), (mosaic, mosaic_mask) = make_pair(0), make_mosaic()
    settings = Segmenter.preset(tile=128).settings
    live = LiveSegmenter([image[0].numpy(), mosaic[0].numpy()], settings)
    strokes = np.zeros(mask.shape, np.uint8)
    strokes[::16] = mask[::16] + 1
    live.learn(0, strokes)
    assert compute_accuracy(live.predict(1) - 1, mosaic_mask) > 0.95


def test_strokes_turn_off_the_correction_if_absolute_values_carry_the_class():
    images = [
        make_phases(seed, levels=(0.3 + 0.3 * (seed % 2), 0.35 + 0.3 * (seed % 2)))[0][0].numpy()
        for seed in range(4)
    ]
    live = LiveSegmenter(images, make_small_segmenter().settings)
    for index in range(2):
        strokes = np.zeros(images[index].shape, np.uint8)
        strokes[::16] = index + 1
        live.learn(index, strokes)
    assert (live.predict(2) == 1).mean() > 0.95
    assert (live.predict(3) == 2).mean() > 0.95


def test_tone_of_a_coarser_image_is_estimated_after_sharpening(model):
    standard = model.standard.model_copy(update={"pixel_size": (1.0, 1.0)})
    preprocessor, metadata = replace(model.preprocessor, standard=standard), ImageMetadata(pixel_size=(2, 2))
    image = make_pair(9)[0][:, ::2, ::2]
    standardised = preprocessor.standardise_image(image, metadata)
    expected = preprocessor.estimate_tone(standardised, standardised, ImageMetadata())
    assert np.allclose(preprocessor.scale_image(image, metadata).tone, expected)
