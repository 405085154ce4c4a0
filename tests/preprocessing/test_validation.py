from copy import deepcopy

import numpy as np
import pytest
import torch

from jcas_torch import UNLABELLED, InputError, RandomField
from jcas_torch.preprocessing.validation import validate_image, validate_mask
from tests.scenes import make_labelled_images, make_scene, make_small_segmenter

IMAGE, MASK = make_scene(9)


@pytest.fixture(scope="module")
def model():
    return make_small_segmenter().fit(make_labelled_images(range(4)))


@pytest.mark.parametrize(
    "array",
    [IMAGE, IMAGE / 255, (IMAGE * np.uint16(257)).astype(">u2"), np.dstack([IMAGE, np.full_like(MASK, 255)])],
    ids=["bytes", "floats", "16 bits", "alpha"],
)
def test_predict_on_array_matches_forward_on_tensor(model, array):
    expected = model(torch.from_numpy(IMAGE).permute(2, 0, 1)[None] / 255)[0]
    assert np.array_equal(model.predict(array), expected)


def test_nan_pixels_of_grey_array_are_unlabelled(model):
    grey = IMAGE.mean(2) / 255
    grey[:3] = np.nan
    labels = model.predict(grey)
    assert (labels[:3] == UNLABELLED).all()
    assert (labels[3:] < 3).all()


@pytest.mark.parametrize("shrink", [1, 2])
def test_strokes_are_fixed_and_propagate_to_neighbours(model, shrink):
    image, strokes = np.full((48, 48, 3), 128, np.uint8), np.zeros((48, 48), int)
    model = deepcopy(model)
    model.shrink.fill_(shrink)
    # Use constant unary logits and an untrained field, which only smooths.
    for weights in model.unary.mixing.sharpness, model.unary.mixing.weight, model.unary.mixing.offsets:
        weights.zero_()
    model.field = RandomField(3)
    for value in 2, 3:
        strokes[::4], strokes[0, 1] = value, 1
        labels = model.predict(image, strokes)
        assert (labels + 1 == strokes)[strokes > 0].all()
        assert (labels + 1 == value).mean() > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([IMAGE.transpose(2, 0, 1)], "channels last"),
        ([IMAGE[None]], "H×W or H×W×C"),
        (["photo.png"], "array of numbers"),
        ([IMAGE, MASK[1:]], "strokes: expected the image's shape"),
        ([IMAGE, np.full_like(MASK, UNLABELLED)], "0 where nothing is drawn, and 1 to 3"),
    ],
)
def test_predict_rejects_invalid_arrays(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.predict(*arguments)


@pytest.mark.parametrize("mask", [MASK, MASK[None], torch.from_numpy(MASK).long(), MASK > 0])
def test_mask_is_converted_to_uint8_tensor(mask):
    validated = validate_mask("masks", mask, MASK.shape, 3)
    assert validated.dtype == torch.uint8
    assert np.array_equal(validated, np.squeeze(np.asarray(mask)))


@pytest.mark.parametrize("label", [-1, 3, 256])
def test_label_outside_classes_is_rejected_before_conversion_to_uint8(label):
    with pytest.raises(InputError, match=f"masks: {label} is neither a class nor UNLABELLED"):
        validate_mask("masks", torch.tensor([[0, UNLABELLED, label]]), (1, 3), 3)


def test_narrow_image_is_rejected_as_channels_last_only_if_channel_count_differs():
    image = torch.zeros(8, 20, 3)
    assert validate_image(image) is image
    assert validate_image(image, channel_count=8) is image
    with pytest.raises(InputError, match="channels first, not 8×20×3 float32"):
        validate_image(image, channel_count=3)
