"""The strata, the sample and the estimator, against brute force and known intervals."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.stats import binomtest

from jcas_torch import UNLABELLED
from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.point_check.estimator import OUTSIDE, UNSURE, count_answers, estimate_fractions
from jcas_torch.point_check.strata import Stratification
from tests.large import MASK


def stratify_masks(masks, point_count=200):
    return Stratification([mask.view for mask in masks], 4, point_count)


def read_stratum_map(strata, mask):
    stratum_map = np.empty(mask.shape, int)
    for block in strata.blocks:
        stratum_map[block.tile.core] = strata.read_strata(block)
    return stratum_map


def test_strata_are_distance_bands_of_one_class_across_blocks():
    mask = np.pad(MASK, ((0, 20), (1000, 1000)))
    mask[:5, :5] = UNLABELLED
    expected = read_stratum_map(strata := stratify_masks([mask]), mask)
    assert len(strata.blocks) == 2
    assert ((expected < 0) == (mask == UNLABELLED)).all()
    assert np.bincount(expected[expected >= 0]).tolist() == strata.sizes.tolist()
    distances = ndimage.distance_transform_cdt(ndimage.morphological_gradient(mask, 3) == 0, "taxicab")
    bands = [
        (*np.unique(mask[expected == stratum]), extreme(distances[expected == stratum]))
        for stratum in range(len(strata.sizes))
        for extreme in (min, max)
    ]
    assert bands == sorted(bands)
    assert len(strata.sizes) > 6


def test_points_are_the_pixels_with_their_ranks():
    masks = [MASK[:50, :70].copy(), np.stack([MASK[50:80], MASK[80:110]])]
    with use_limits(SizeLimits(array_block_size=40)):
        strata = stratify_masks(masks)
    pixels_by_stratum = [[] for _ in strata.sizes]
    for block in strata.blocks:
        for index, stratum in np.ndenumerate(strata.read_strata(block)):
            pixels_by_stratum[stratum].append((stratum, *block[:2], *np.add(index, block.tile.core.corner)))
    point_strata, ranks = strata.draw_ranks(300, np.random.default_rng(0))
    points = strata.locate_points(point_strata, ranks)
    assert points == [
        pixels_by_stratum[stratum][rank] for stratum, rank in zip(point_strata, ranks, strict=True)
    ]
    assert len(set(points)) == 300


@pytest.mark.parametrize("point_count", [30, 120])
def test_any_prefix_gives_unbiased_estimates_and_covering_intervals(point_count):
    true_labels = np.roll(MASK, (1, 3), (0, 1))
    true_labels[40:48, 60:80] = 3  # The masks miss this class entirely.
    strata, expected = stratify_masks([MASK], 30), np.bincount(true_labels.ravel()) / MASK.size
    labels_by_rank = true_labels.ravel()[read_stratum_map(strata, MASK).argsort(None, "stable")]
    first_ranks, estimates = strata.sizes.cumsum() - strata.sizes, []
    for seed in range(400):
        point_strata, ranks = (
            values[:point_count] for values in strata.draw_ranks(200, np.random.default_rng(seed))
        )
        answers = labels_by_rank[first_ranks[point_strata] + ranks]
        estimates.append(
            estimate_fractions(strata.sizes, count_answers(point_strata, answers, len(strata.sizes), 4))
        )
    fractions, lower, upper = np.swapaxes(estimates, 0, 1)
    assert (abs(fractions.mean(0) - expected) < 3.5 * fractions.std(0) / len(fractions) ** 0.5).all()
    assert ((lower <= expected) & (expected <= upper)).mean(0).min() >= 0.93
    assert (fractions.var(0) < expected * (1 - expected) / point_count / 1.5)[:3].all()


def test_tiny_mask_gives_each_pixel_at_most_once():
    strata = stratify_masks([np.array([[0, 0, 1]], np.uint8)])
    points = strata.locate_points(*strata.draw_ranks(200, np.random.default_rng(0)))
    assert sorted(point.column for point in points) == [0, 1, 2]


@pytest.mark.parametrize("hit_count", [0, 1, 7, 20])
def test_one_stratum_gives_clopper_pearson_interval(hit_count):
    fractions, lower, upper = estimate_fractions(
        np.array([5]), np.array([[hit_count, 20.0 - hit_count, 0, 0]])
    )
    assert fractions[0] == pytest.approx(hit_count / 20)
    assert (lower[0], upper[0]) == pytest.approx(tuple(binomtest(hit_count, 20).proportion_ci()))


def test_interval_matches_simulated_posterior():
    sizes, counts = np.array([6, 3, 1]), np.array([[2.0, 50, 8, 0], [20, 15, 5, 0], [38, 1, 1, 0]])
    _, lower, upper = estimate_fractions(sizes, counts)
    for bound, added_index, quantile in (upper[0], (0, 0), 0.975), (lower[0], (1, 1), 0.025):
        parameters, rng = counts[:, :3].copy(), np.random.default_rng(0)
        parameters[added_index] += 1
        areas = sum(size * rng.dirichlet(row, 20_000) for size, row in zip(sizes, parameters, strict=True))
        assert bound == pytest.approx(np.quantile(areas[:, 0] / areas[:, :2].sum(1), quantile), abs=0.006)


def test_outside_points_leave_the_region_and_unsure_points_widen_the_interval():
    def estimate_answers(*answers):
        return estimate_fractions(
            np.array([1]), count_answers(np.zeros(len(answers), int), np.array(answers), 1, 2)
        )

    answers = [0] * 30 + [1] * 10
    assert estimate_answers(*answers, *[OUTSIDE] * 40).fraction == pytest.approx([0.75, 0.25])
    fractions, lower, upper = estimate_answers(*answers, *[UNSURE] * 10)
    assert fractions == pytest.approx([0.75, 0.25])
    assert lower[1] == pytest.approx(estimate_answers(*answers, *[0] * 10).lower[1])
    assert upper[1] == pytest.approx(estimate_answers(*answers, *[1] * 10).upper[1])


def test_stratum_without_answers_may_have_any_class():
    _, lower, upper = estimate_fractions(np.array([1, 1]), np.array([[50.0, 0, 0, 0], [0, 0, 0, 0]]))
    assert lower[0] < 0.5 < upper[1]
