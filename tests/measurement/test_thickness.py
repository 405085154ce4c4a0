"""Local thickness against shapes of known width, and against its definition by brute force."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import cdist

from jcas_torch.geometry import Window
from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.measurement.thickness import ThicknessMap


def compute_thickness(object_ids, spacing=(1, 1), block_size=2048):
    thickness = np.zeros(object_ids.shape)
    with use_limits(SizeLimits(array_block_size=block_size)):
        thickness_map = ThicknessMap(object_ids.astype(np.uint32), spacing)
        for block in Window.from_size(object_ids.shape).split_blocks(block_size):
            thickness[block] = thickness_map[block]
    return thickness


def compute_thickness_by_brute_force(mask, spacing):
    """Return twice the largest radius of a ball around a pixel centre that contains each pixel of `mask`."""
    padded = np.pad(mask, 1)
    inside, outside = np.argwhere(padded) * spacing, np.argwhere(~padded) * spacing
    radii = cdist(inside, outside).min(1)
    return 2 * np.where(cdist(inside, inside) < radii + 0.5 * min(spacing), radii, 0).max(1)


@pytest.mark.parametrize("spacing", [(1, 1), (0.5, 0.25)])
def test_touching_layers_have_their_exact_widths(spacing):
    widths = [1, 2, 3, 4, 7, 12]
    object_ids = np.repeat(np.arange(1, 7), widths)[:, None].repeat(100, 1)
    expected = np.repeat(widths, widths) * spacing[0]
    np.testing.assert_allclose(compute_thickness(object_ids, spacing)[:, 50], expected)


@pytest.mark.parametrize("degrees", [10, 30, 45, 70])
def test_oblique_vessel_has_its_width(degrees):
    y, x = np.mgrid[-80:80, -80:80]
    mask = np.abs(x * np.sin(np.radians(degrees)) + y * np.cos(np.radians(degrees)) + 0.3) < 5
    assert compute_thickness(mask)[mask & (np.hypot(x, y) < 50)].mean() == pytest.approx(10, abs=0.6)


def test_slab_thickness_uses_slice_spacing():
    mask = np.zeros((7, 60, 60), bool)
    mask[2:5] = True
    np.testing.assert_allclose(compute_thickness(mask, (2, 0.5, 0.5))[2:5, 30, 30], 6)


@pytest.mark.parametrize(
    ("size", "spacing"), [((40, 50), (1, 1)), ((30, 50), (2, 1)), ((12, 14, 16), (1, 1, 1))]
)
@pytest.mark.parametrize("seed", range(3))
def test_thickness_matches_brute_force_to_one_pixel(size, spacing, seed):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=size), 3) > 0
    # The diameter of a ball between the centres of outside pixels overstates the width by up to one pixel.
    errors = compute_thickness(mask, spacing)[mask] - compute_thickness_by_brute_force(mask, spacing)
    assert errors.max() <= 1
    assert -1.25 * max(spacing) < errors.mean() < 0


def test_objects_within_context_are_independent_of_block_size():
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(300, 280)), 1.5)
    object_ids = ndimage.label(noise > 0)[0]
    np.testing.assert_allclose(compute_thickness(object_ids, block_size=128), compute_thickness(object_ids))


def test_object_thicker_than_block_is_measured_at_lower_resolution():
    mask = np.hypot(*np.mgrid[-200:200, -200:200]) < 180
    assert compute_thickness(mask, (0.5, 0.5), block_size=256)[mask].mean() == pytest.approx(180, rel=0.06)
