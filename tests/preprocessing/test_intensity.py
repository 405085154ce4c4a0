import pytest
import torch

from jcas_torch import InputError
from jcas_torch.preprocessing.intensity import IntensityScale


def fit_scale(images):
    scale = IntensityScale()
    scale.fit(images)
    return scale


@pytest.mark.parametrize(("gain", "offset"), [(1 / 16, 0), (4095, 0), (4.4, -2.1)])
def test_scale_is_invariant_to_units_and_shared_by_all_images(generator, gain, offset):
    images = torch.rand(3, 3, 40, 40, generator=generator)
    images[2] /= 4
    scaled = fit_scale(gain * images + offset)(gain * images + offset)
    torch.testing.assert_close(scaled, images, atol=0.01, rtol=0)


def test_hot_pixel_does_not_affect_scale(generator):
    image = torch.rand(1, 64, 64, generator=generator)
    image[0, 5, 5] = 1000
    assert fit_scale([image]).high < 1.01


def test_greyscale_and_rgb_are_compatible_but_other_channel_counts_are_not(generator):
    grey, colour, five_channel_image = (torch.rand(c, 9, 9, generator=generator) for c in (1, 3, 5))
    assert fit_scale([grey, colour])(grey).shape == colour.shape
    assert fit_scale([grey])(colour).shape == grey.shape
    with pytest.raises(InputError, match="trained on 3 channels"):
        fit_scale([colour])(five_channel_image)
    with pytest.raises(InputError, match="some have 3 channels"):
        fit_scale([colour, five_channel_image])


def test_wrong_units_are_rejected_and_dark_frame_is_accepted(generator):
    image = torch.rand(3, 20, 20, generator=generator)
    scale = fit_scale([image])
    for misscaled in 255 * image, image / 255:
        with pytest.raises(InputError, match="far from the model's scale"):
            scale.check_image(misscaled)
    scale.check_image(dark := (2 * image).round() / 255)
    assert scale(dark).max() < 0.01


def test_many_hot_pixels_affect_neither_scale_nor_validation(generator):
    clean = 0.003 * torch.rand(1, 96, 96, generator=generator)
    hot = clean.clone()
    hot[:, ::12, ::12] = 1
    scale = fit_scale([hot])
    assert scale.high.item() == pytest.approx(0.003, rel=0.05)
    scale.check_image(clean)
    scale.check_image(hot)


def test_thin_bright_line_is_not_treated_as_hot_pixels(generator):
    image = 0.01 * torch.rand(1, 96, 96, generator=generator)
    image[0].fill_diagonal_(1)
    assert fit_scale([image]).high == 1


def test_blank_image_at_training_dark_level_is_accepted(generator):
    blank_image = 500 + 20 * torch.randn(1, 64, 64, generator=generator)
    cell_image = blank_image.clone()
    cell_image[:, :9, :9] = 90_000
    (scale := fit_scale([cell_image])).check_image(blank_image)
    with pytest.raises(InputError, match="far from the model's scale"):
        scale.check_image(cell_image / 256)
