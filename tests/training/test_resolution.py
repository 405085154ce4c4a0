import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.features.grid import MaskStatistics
from jcas_torch.geometry import Tiling
from jcas_torch.preprocessing.intensity import IntensityScale
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.training.resolution import choose_shrink_factor


def choose_factor(truth, generator, mask=None, tile_size=100):
    """Choose the downsampling factor for a noisy rendering of `truth`, which is three tiles wide."""
    image = 0.3 + 0.3 * truth + 0.02 * torch.randn(1, *truth.shape, generator=generator)
    mask = truth if mask is None else mask
    return choose_shrink_factor(
        [(ScaledImage(image, IntensityScale()), mask)], MaskStatistics([mask]), Tiling(tile_size)
    )


def make_stripe_mask(width):
    return (torch.arange(300)[:, None] % 150 // width == 1).long().expand(300, 400).clone()


def test_factor_reduces_image_to_one_tile_unless_class_is_thin(generator):
    assert [choose_factor(make_stripe_mask(width), generator) for width in (70, 13, 4)] == [3, 2, 1]
    assert choose_factor(make_stripe_mask(70), generator, tile_size=1024) == 1


@pytest.mark.parametrize(("width", "factor"), [(70, 3), (5, 1)])
def test_thin_class_limits_factor_with_interior_strokes(width, factor, generator):
    truth, strokes = make_stripe_mask(width), torch.full((300, 400), UNLABELLED)
    rows = [30, 180, width + width // 2, 150 + width + width // 2]
    strokes[rows] = truth[rows]
    assert choose_factor(truth, generator, strokes) == factor


@pytest.mark.parametrize("rows", [slice(None), [30, 105, 180, 255]], ids=["mask", "strokes"])
def test_tiny_annotation_does_not_change_factor(rows, generator):
    truth, mask = make_stripe_mask(70), torch.full((300, 400), UNLABELLED)
    mask[rows] = truth[rows]
    mask[30, 40:45] = 2
    assert choose_factor(truth, generator, mask) == 3
