import pytest
import torch
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.geometry import Window
from jcas_torch.inference.resampling import upsample_labels
from jcas_torch.preprocessing.intensity import IntensityScale
from jcas_torch.preprocessing.scaled_image import ScaledImage


def make_downsampled_disc(generator, factor):
    y, x = torch.meshgrid(torch.arange(101), torch.arange(118), indexing="ij")
    disc = (y - 48) ** 2 + (x - 61) ** 2 < 37**2
    image = 0.3 + 0.4 * disc + 0.03 * torch.randn(3, 101, 118, generator=generator)
    labels = (F.avg_pool2d(disc[None].float(), factor, ceil_mode=True)[0] > 0.5).long()
    return ScaledImage(image, IntensityScale(), factor), labels, disc


@pytest.mark.parametrize("factor", [2, 3, 5])
def test_upsampled_boundaries_are_more_accurate_than_nearest_neighbour(generator, factor):
    image, labels, disc = make_downsampled_disc(generator, factor)
    nearest_labels = labels.repeat_interleave(factor, 0).repeat_interleave(factor, 1)
    upsampled = upsample_labels(labels, ImageFeatures(image), image)
    assert (upsampled[:101, :118] != disc).sum() < (nearest_labels[:101, :118] != disc).sum() / 3


def test_upsampling_is_invariant_to_cropping_and_chunk_size(generator):
    image, labels, _ = make_downsampled_disc(generator, 3)
    full_labels = upsample_labels(labels, ImageFeatures(image), image)
    window = Window.from_corner((2, 7), (20, 30))
    crop_labels = upsample_labels(
        labels[window], ImageFeatures(image).crop_window(window), image, max_chunk_votes=1000
    )
    assert crop_labels[6:-6, 6:-6].equal(full_labels[window.scale_up(3)][6:-6, 6:-6])
