import math

import pytest
import torch
from scipy.ndimage import gaussian_filter
from torch.nn import functional as F

from jcas_torch.features import filters

pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.mark.parametrize(
    ("shape", "sigma"), [((1, 1, 1), 1), ((2, 9, 14), 0.8), ((2, 3, 50), 4), ((3, 501, 257), 1.7)]
)
def test_gaussian_blur_matches_scipy(shape, sigma, generator):
    maps = torch.rand(shape, generator=generator)
    expected = gaussian_filter(maps, sigma, mode="nearest", radius=math.ceil(2.5 * sigma), axes=(1, 2))
    torch.testing.assert_close(filters.apply_gaussian_blur(maps, sigma), torch.from_numpy(expected))


@pytest.mark.parametrize("size", [(1, 1), (7, 130), (8, 3)])
def test_block_means_match_average_pooling(size, generator):
    maps = torch.rand(2, 3, *size, generator=generator)
    torch.testing.assert_close(filters.compute_block_means(maps, 2), F.avg_pool2d(maps, 2, ceil_mode=True))


@pytest.mark.parametrize("seed", range(20))
def test_cpu_kernel_matches_convolution(seed):
    generator = torch.Generator().manual_seed(seed)

    def sample_integer(maximum):
        return int(torch.randint(1, maximum + 1, (), generator=generator))

    maps = torch.rand(sample_integer(3), sample_integer(20), sample_integer(150), generator=generator)
    kernels = torch.randn(sample_integer(3), sample_integer(9), generator=generator).round()
    arguments = (
        maps,
        kernels,
        sample_integer(6) - 1,
        sample_integer(5),
        (sample_integer(25), sample_integer(140)),
    )
    torch.testing.assert_close(
        filters.apply_separable_filters(*arguments), filters.filter_by_convolution(*arguments)
    )


@pytest.mark.parametrize(("shape", "factor"), [((2, 1, 1), 3), ((3, 2, 40), 2), ((5, 90, 70), 4)])
def test_upsampling_into_buffer_matches_other_devices(shape, factor, device, generator):
    maps, size = torch.rand(shape, generator=generator), [factor * length - 1 for length in shape[1:]]
    actual, expected = torch.empty(len(maps), *size), torch.empty(len(maps), *size, device=device)
    filters.upsample_bilinearly(maps, factor, size, actual)
    filters.upsample_bilinearly(maps.to(device), factor, size, expected)
    torch.testing.assert_close(actual, expected.cpu())
