import pytest
import torch
from skimage.color import rgb2lab

from jcas_torch.features.color import to_lab


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("shape", [(3, 1, 1), (2, 3, 5, 13), (3, 600, 500)])
def test_lab_matches_scikit_image_on_every_device(shape, device, generator):
    images = (1.1 * torch.rand(shape, generator=generator) ** 2 - 0.02).clamp(0, 1)
    expected = torch.from_numpy(rgb2lab(images.numpy(), channel_axis=-3))
    for actual in to_lab(images), to_lab(images.to(device)).cpu():
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_lab_of_empty_image_is_empty():
    assert to_lab(torch.empty(3, 0, 1)).shape == (3, 0, 1)
