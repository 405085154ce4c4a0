import pytest
import torch

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.filter_bank import compute_filter_responses


@pytest.mark.parametrize("transform", [lambda maps: maps.flip(-1), lambda maps: maps.rot90(1, (-2, -1))])
def test_responses_are_equivariant_to_rotation_and_flip(transform, generator):
    image = torch.rand(3, 48, 64, generator=generator)
    for original, transformed in zip(
        compute_filter_responses(ImageFeatures(image))[:2],
        compute_filter_responses(ImageFeatures(transform(image))),
        strict=False,
    ):
        torch.testing.assert_close(transform(original), transformed, atol=1e-5, rtol=0)
