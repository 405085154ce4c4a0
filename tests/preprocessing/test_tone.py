import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from jcas_torch.preprocessing.tone import (
    QUANTILE_LEVELS,
    compute_quantiles,
    compute_window_quantiles,
    estimate_correction,
    is_white_noise,
)
from jcas_torch.preprocessing.tone_selection import sample_labelled_values, select_exemplars


def make_phases(seed, fraction=0.3, levels=(0.3, 0.6), grain_size=3, channel_count=1):
    """Return a noisy two-phase image, of which `fraction` is the second phase, and its mask."""
    rng = np.random.default_rng(seed)
    field = gaussian_filter(rng.normal(size=(128, 128)), grain_size)
    mask = field > np.quantile(field, 1 - fraction)
    image = np.take(levels, mask) + rng.normal(0, 0.04, (channel_count, *mask.shape))
    return torch.from_numpy(image).float(), torch.from_numpy(mask).byte()


def fit_exemplars(pairs, relative=None):
    quantiles = [compute_window_quantiles(image) for image, _ in pairs]
    return select_exemplars(quantiles, [sample_labelled_values(*pair) for pair in pairs], relative).numpy()


def correct_image(image, exemplars):
    correction = estimate_correction(compute_quantiles(image), exemplars)
    return torch.from_numpy(correction.correct_values(image.flatten(1).numpy())).view(image.shape).float()


@pytest.fixture(scope="module")
def exemplars():
    return fit_exemplars([make_phases(seed) for seed in range(4)])


def test_quantiles_match_numpy_without_nodata():
    image = torch.rand(2, 50, 60, generator=torch.Generator().manual_seed(0))
    image[0, :20] = torch.nan
    expected = np.quantile(image[:, 20:].flatten(1), QUANTILE_LEVELS, axis=1).T
    assert np.allclose(compute_quantiles(image), expected, atol=0.005)
    assert compute_quantiles(image * torch.nan) is None


@pytest.mark.parametrize(
    ("gain", "offset"), [(1, 0), (0.7, 0), (1.4, 0), (0.6, 0.2), (1, -0.15), (1e3, 0), (1e-3, 0)]
)
def test_change_of_tone_is_undone(exemplars, gain, offset):
    image, _ = make_phases(9)
    assert (correct_image(gain * image + offset, exemplars) - image).abs().max() < 0.04


@pytest.mark.parametrize("fraction", [0, 0.01, 0.05, 0.15, 0.6, 0.9, 1])
def test_change_of_area_fraction_keeps_the_threshold(exemplars, fraction):
    image, mask = make_phases(9, fraction)
    assert ((correct_image(image, exemplars)[0] > 0.45) == mask).float().mean() > 0.99


@pytest.mark.parametrize("level", [0, 0.1, 0.3])
@pytest.mark.parametrize("noise_std", [0, 0.002, 0.02])
def test_empty_frame_is_white_noise(level, noise_std):
    image = level + noise_std * torch.randn(1, 64, 64, generator=torch.Generator().manual_seed(0))
    assert is_white_noise(image)
    assert not is_white_noise(
        image + 0.01 * make_phases(0)[1][:64, :64] + noise_std * make_phases(0)[1][:64, :64]
    )


def test_channels_other_than_rgb_are_corrected_independently():
    exemplars = fit_exemplars([make_phases(seed, channel_count=2) for seed in range(3)])
    image, _ = make_phases(9, channel_count=2)
    gains = torch.tensor([20, 0.7])[:, None, None]
    assert (correct_image(gains * image, exemplars) - image).abs().max() < 0.04


def test_separate_batches_are_aligned():
    pairs = [make_phases(seed) for seed in range(4)]
    exemplars = fit_exemplars(
        [(gain * image, mask) for (image, mask), gain in zip(pairs, (1, 1, 900, 900), strict=True)]
    )
    medians = exemplars[:, 0, 0, len(QUANTILE_LEVELS) // 2]
    assert medians.max() / medians.min() < 1.1


def test_correction_is_given_up_if_absolute_values_carry_the_class():
    images = [make_phases(seed, fraction=0, levels=(0.4 + 0.1 * (seed % 2),) * 2)[0] for seed in range(4)]
    pairs = [(image, torch.full(image.shape[1:], index % 2)) for index, image in enumerate(images)]
    assert not len(fit_exemplars(pairs))
    assert len(fit_exemplars(pairs, relative=True)) == 4
    assert not len(fit_exemplars([make_phases(0)], relative=False))


def test_hot_pixels_do_not_turn_an_image_into_white_noise():
    image = make_phases(0)[0] / 100
    noise = 0.001 * torch.randn(image.shape, generator=torch.Generator().manual_seed(0))
    image[:, ::40, ::40] = noise[:, ::40, ::40] = 1
    assert not is_white_noise(image)
    assert is_white_noise(noise)


def test_constant_channels_do_not_affect_the_selection():
    pairs = [make_phases(seed) for seed in range(4)]
    constants = torch.tensor([0.1, 0.3, 0.7]).double()[:, None, None].expand(3, 128, 128) / 3
    assert len(fit_exemplars([(torch.cat([image, constants]), mask) for image, mask in pairs])) == 4
