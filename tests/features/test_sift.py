import math

import pytest
import torch
from kornia.feature import DenseSIFTDescriptor
from torch.nn import functional as F

from jcas_torch.features.visual_words.sift import compute_dense_sift, compute_kornia_sift
from jcas_torch.runtime.precision import use_full_precision
from tests.features.noise import make_noise


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (16, 16), (33, 21)])
@pytest.mark.parametrize(("bin_size", "stride"), [(3, 1), (3, 2), (4, 4), (4, 5), (8, 3), (2, 16), (1, 40)])
def test_each_cell_has_one_finite_descriptor(size, bin_size, stride):
    descriptors = compute_dense_sift(make_noise(2, 1, *size), bin_size, stride)
    assert descriptors.shape == (2, 128, math.ceil(size[0] / stride), math.ceil(size[1] / stride))
    assert descriptors.isfinite().all()
    assert not descriptors.requires_grad


@pytest.mark.parametrize(("bin_size", "stride"), [(3, 2), (4, 4), (5, 6), (2, 12)])
def test_descriptors_are_centred_on_their_cells(bin_size, stride):
    """A 180° rotation gives the same grid, with opposite bins and angles, only if it is centred."""
    image = make_noise(1, 1, 36, 48)
    upright = compute_dense_sift(image, bin_size, stride).view(8, 4, 4, 36 // stride, 48 // stride)
    rotated = compute_dense_sift(image.flip(2, 3), bin_size, stride).view_as(upright)
    torch.testing.assert_close(rotated.flip(1, 2, 3, 4).roll(4, 0), upright, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("bin_size", "stride", "margin"), [(3, 2, 4), (4, 4, 4), (4, 6, 3)])
def test_descriptors_match_kornia(bin_size, stride, margin):
    image = make_noise(2, 1, 24, 36)
    image[..., :18, :18] = 0.5
    kornia_module = DenseSIFTDescriptor(spatial_bin_size=bin_size, stride=stride, padding=0).requires_grad_(
        False
    )
    expected = kornia_module(F.pad(image, [margin] * 4, mode="replicate"))
    torch.testing.assert_close(compute_dense_sift(image, bin_size, stride), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (33, 21)])
@pytest.mark.parametrize(("bin_size", "stride"), [(3, 1), (3, 2), (4, 4), (4, 5), (8, 3), (2, 16), (1, 40)])
def test_cpu_kernel_matches_kornia_reference(size, bin_size, stride):
    image = make_noise(2, 1, *size)
    expected = compute_kornia_sift(image, bin_size, stride)
    torch.testing.assert_close(compute_dense_sift(image, bin_size, stride), expected, atol=1e-3, rtol=0)


def test_gpu_runs_kornia_and_preserves_global_random_state(device):
    image, random_state = make_noise(1, 1, 20, 30), torch.get_rng_state()
    with use_full_precision():
        descriptors = compute_dense_sift(image.to(device), bin_size=5, stride=7)
        assert descriptors.equal(compute_kornia_sift(image.to(device), bin_size=5, stride=7))
    torch.testing.assert_close(descriptors.cpu(), compute_dense_sift(image, 5, 7), atol=1e-3, rtol=0)
    assert torch.get_rng_state().equal(random_state)
