import pytest
import torch

from jcas_torch import Segmenter
from jcas_torch.io.image import NO_METADATA
from jcas_torch.preprocessing.tone_selection import MAX_TONE_IMAGES
from tests.scenes import make_labelled_images

TRAINING_PAIRS = make_labelled_images(range(MAX_TONE_IMAGES + 1))


def fit_preprocessor(pairs):
    model = Segmenter.preset("hybrid", relative=True)
    model.prepare_training_examples(pairs)
    return model.preprocessor


@pytest.fixture(scope="module")
def preprocessor():
    return fit_preprocessor(TRAINING_PAIRS[:3])


def test_rgb_image_among_greyscale_images_need_not_be_an_exemplar():
    pairs = [(image[:1], mask) for image, mask in TRAINING_PAIRS]
    pairs[MAX_TONE_IMAGES // 2] = TRAINING_PAIRS[0]
    assert fit_preprocessor(pairs).tone.exemplars.shape[2] == 3


def test_bfloat16_image_has_the_correction_of_its_float32_values(preprocessor):
    image = (0.8 * TRAINING_PAIRS[0][0]).bfloat16()
    actual, expected = (
        preprocessor.estimate_tone(pixels, pixels, NO_METADATA) for pixels in (image, image.float())
    )
    assert actual.gain == pytest.approx(expected.gain)


def test_tone_sample_has_the_units_of_the_whole_tensor(preprocessor):
    # Only a small object reveals that the tensor uses all 16 bits.
    image = torch.arange(200, 1224).repeat(3, 1024, 1)
    image[:, 2:4, 2:4] = 60_000
    image = image.to(torch.uint16)
    expected = preprocessor.standardise_image(image, NO_METADATA)
    actual = preprocessor.sample_tone(image, expected, NO_METADATA)
    torch.testing.assert_close(actual.median(), expected.median(), rtol=0.01, atol=0)
