"""The stratified estimator of class fractions, and its confidence interval."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

CONFIDENCE_LEVEL = 0.95

OUTSIDE, UNSURE = -2, -1
"""The answers that are not classes. As indices, they select the last two columns of the answer counts.

`OUTSIDE` removes a point from the measured region. A point that is `UNSURE` may have any class.
"""

PSEUDO_COUNT = 1.0
"""The weight of the hypothetical answer that each bound adds. For one stratum, 1 gives Clopper-Pearson."""


class FractionEstimates(NamedTuple):
    """Each class's fraction of the measured region, with its confidence interval."""

    fraction: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def count_answers(
    strata: np.ndarray, answers: np.ndarray, stratum_count: int, class_count: int
) -> np.ndarray:
    """Return the strata×(L+2) counts of `answers`, which are labels, `OUTSIDE` or `UNSURE`."""
    counts = np.zeros((stratum_count, class_count + 2))
    np.add.at(counts, (strata, answers), 1)
    return counts


def estimate_fractions(stratum_sizes: np.ndarray, answer_counts: np.ndarray) -> FractionEstimates:
    """Estimate the fractions from the result of `count_answers`, which must include a class.

    Each bound assumes the least favourable class for the `UNSURE` points, and for a stratum without answers.
    """
    counts = answer_counts.copy()
    counts[~counts.any(1), UNSURE] = 1
    weights = stratum_sizes / stratum_sizes.sum()
    hit_counts, outside_counts, unsure_counts = counts[:, :OUTSIDE], counts[:, [OUTSIDE]], counts[:, [UNSURE]]
    miss_counts = hit_counts.sum(1, keepdims=True) - hit_counts
    areas = weights @ (hit_counts / (hit_counts + miss_counts + outside_counts).clip(min=1))
    fractions = areas / areas.sum()
    lower = 1 - _compute_upper_bounds(weights, miss_counts + unsure_counts, hit_counts, outside_counts)
    upper = _compute_upper_bounds(weights, hit_counts + unsure_counts, miss_counts, outside_counts)
    return FractionEstimates(fractions, np.minimum(lower, fractions), np.maximum(upper, fractions))


def _compute_upper_bounds(
    weights: np.ndarray, hit_counts: np.ndarray, miss_counts: np.ndarray, outside_counts: np.ndarray
) -> np.ndarray:
    """Return the upper bound of hits / (hits + misses) for each column of the strata×L counts.

    The usual variance estimate is zero in a stratum whose answers agree, although a large stratum can hide
    much of a rare class. So a hypothetical hit is added to the stratum where it raises the estimate most.
    The bound is a quantile of the beta distribution with the moments of the strata's Dirichlet posteriors.
    """
    totals = hit_counts + miss_counts + outside_counts
    gains = weights[:, None] * (1 - hit_counts / totals) / (totals + PSEUDO_COUNT)
    added_counts = PSEUDO_COUNT * (np.arange(len(weights))[:, None] == gains.argmax(0))
    totals = totals + added_counts
    hit_rates, miss_rates = (hit_counts + added_counts) / totals, miss_counts / totals
    region_fractions = weights @ (hit_rates + miss_rates)
    means = weights @ hit_rates / region_fractions
    # The ratio is linearised: a hit has the residual 1 - mean, a miss has -mean, and an outside point has 0.
    residual_means = hit_rates * (1 - means) - miss_rates * means
    residual_variances = hit_rates * (1 - means) ** 2 + miss_rates * means**2 - residual_means**2
    variances = weights**2 @ (residual_variances / (totals + 1)) / region_fractions**2
    bounds = np.ones_like(means)
    has_misses = miss_counts.any(0)
    means, variances = means[has_misses], variances[has_misses]
    concentrations = (means * (1 - means) / variances - 1).clip(min=PSEUDO_COUNT)
    bounds[has_misses] = betaincinv(
        means * concentrations, (1 - means) * concentrations, (1 + CONFIDENCE_LEVEL) / 2
    )
    return bounds
