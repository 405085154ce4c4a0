"""Weak learner search on histograms: StyP-Boost's eq. 7 and 8, with JointBoost's class sharing.

A round minimises Σ w·(z − p′·h)², where p′ is the sample's weight on the learner's styles. With
G = Σ w·z·p′ and H = Σ w·p′² over any set of samples and classes, the best constant output is G / H, and
it lowers the cost by G² / H. So the search needs only these two sums on either side of a threshold.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SHORTLIST_SIZE = 32
"""The number of (feature, threshold) pairs for which a non-exact search optimises class and style sharing."""

GAIN_TIE_TOLERANCE = 1e-4
"""The relative difference below which gains tie and the first wins, so summation order has no effect."""


class WeakLearner(NamedTuple):
    """A weak learner. It outputs `base`, plus `rise` where the feature's bin exceeds `threshold_index`."""

    feature: Tensor
    threshold_index: Tensor
    base: Tensor
    """Per class: b for the classes that share the feature, κ for the others."""
    rise: Tensor
    """Per class: a for the classes that share the feature, 0 for the others."""
    styles: Tensor
    """Per style: 1 for the styles that share the learner, 0 for the others."""


class SelectedLearner(NamedTuple):
    """A `WeakLearner` whose threshold and feature are one index into the candidates."""

    candidate: Tensor
    base: Tensor
    rise: Tensor
    styles: Tensor


LearnerSelector = Callable[[Tensor, Tensor, Tensor, Tensor | float], SelectedLearner]


def select_learner(
    side_sums: Tensor, shortlist: Tensor, styles: Tensor, smoothing: Tensor | float
) -> SelectedLearner:
    """Optimise the classes and styles of each candidate in `shortlist`, and return the best one.

    `side_sums` is G×2×L×2×candidates: G and H, below and above the threshold.
    """
    side_sums = side_sums[..., shortlist].permute(1, 3, 0, 2, 4)
    gain, class_mask, style_mask = _select_styles(side_sums, styles, smoothing)
    best_index = gain.clamp(max=gain.max() / (1 + GAIN_TIE_TOLERANCE)).argmax(keepdim=True)
    class_mask, style_mask = class_mask[:, best_index][:, 0], style_mask[best_index]
    g, h = _sum_over_groups(side_sums[..., best_index], styles, style_mask[:, None])[..., 0, 0]
    output_below, output_above = (g @ class_mask) / (h @ class_mask + smoothing)
    kappa = g.sum(0) / (h.sum(0) + smoothing)
    return SelectedLearner(
        shortlist[best_index],
        torch.lerp(kappa, output_below, class_mask),
        (output_above - output_below) * class_mask,
        style_mask[0],
    )


def find_best_split(
    histograms: Tensor,
    styles: Tensor,
    smoothing: Tensor | float,
    exact: bool = False,
    selector: LearnerSelector = select_learner,
) -> WeakLearner:
    """Return the weak learner with the highest gain over features, thresholds, classes and styles.

    Args:
        histograms: G×2L×BIN_COUNT×F sums of w·z, then of w, for each group of samples.
        styles: G×C, the style vector of each group.
        smoothing: added to every H, which shrinks outputs that are estimated from little weight.
        exact: whether to search every (feature, threshold) pair, or only a shortlist of `SHORTLIST_SIZE`.
        selector: `select_learner`, or a backend's kernel for it.
    """
    bin_count, feature_count = histograms.shape[2:]
    below_mask = torch.ones(
        bin_count - 1, bin_count, dtype=histograms.dtype, device=histograms.device
    ).tril_()
    # The long axis of the candidates is last, for speed.
    side_sums = (torch.cat([below_mask, 1 - below_mask]) @ histograms).view(
        len(styles), 2, -1, 2, (bin_count - 1) * feature_count
    )

    if exact:
        shortlist = torch.arange(side_sums.shape[-1], device=side_sums.device)
    else:
        # Each candidate's gain if every (class, style) pair had independent outputs.
        unshared_gains = (
            _compute_gain(_sum_by_style(side_sums, styles).transpose(0, 1), smoothing).flatten(0, 2).sum(0)
        )
        # A threshold above an empty bin duplicates the previous threshold.
        unshared_gains *= histograms[:, -1, :-1].sum(0).flatten() > 0
        shortlist = (
            unshared_gains.topk(min(SHORTLIST_SIZE, len(unshared_gains)), sorted=False).indices.sort().values
        )
    candidate, *outputs = selector(side_sums, shortlist, styles, smoothing)
    return WeakLearner(candidate % feature_count, candidate // feature_count, *outputs)


def _compute_gain(sums: Tensor, smoothing: Tensor | float) -> Tensor:
    return sums[0].square().div_(sums[1] + smoothing)


def _sum_by_style(sums: Tensor, styles: Tensor) -> Tensor:
    return sums if styles.numel() == 1 else torch.tensordot(styles.T, sums, 1)


def _sum_over_groups(side_sums: Tensor, styles: Tensor, subsets: Tensor) -> Tensor:
    """Sum 2×2×G×L×M `side_sums` over groups for each of M×T×C style `subsets`, giving 2×2×L×M×T."""
    group_weights = subsets @ styles.T
    return torch.einsum("dsglm,dmtg->dslmt", side_sums, torch.stack([group_weights, group_weights.square()]))


def _select_styles(
    side_sums: Tensor, styles: Tensor, smoothing: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Select each candidate's styles by greedy backward elimination, until the gain stops increasing."""
    style_count, candidates = styles.shape[1], torch.arange(side_sums.shape[-1], device=side_sums.device)
    style_mask = styles.new_ones(len(candidates), style_count)
    removal_masks = (
        torch.cat([style_mask[:1], 1 - torch.eye(style_count, device=styles.device)])
        if style_count > 1
        else style_mask[:1]
    )
    for _ in range(max(style_count - 1, 1)):
        subsets = style_mask[:, None] * removal_masks
        gains, class_masks = _select_classes(_sum_over_groups(side_sums, styles, subsets), smoothing)
        # Ties resolve to index 0, which is the unchanged subset.
        gain, best_index = gains.max(1)
        style_mask = subsets[candidates, best_index]
        if _can_stop_search(best_index):
            break
    return gain, class_masks[:, candidates, best_index], style_mask


def _select_classes(sums: Tensor, smoothing: Tensor | float) -> tuple[Tensor, Tensor]:
    """Select classes for each column of 2×2×L×… `sums` by greedy forward selection, while the gain rises."""
    shape, sums = sums.shape[2:], sums.flatten(3).contiguous()
    constant_gains = _compute_gain(sums.sum(1), smoothing)
    pooled_sums, unshared_gain = torch.zeros_like(sums[:, :, :1]), constant_gains.sum(0, keepdim=True)
    best_gain, lost_gains = torch.full_like(unshared_gain, -torch.inf), constant_gains.clone()
    for step in range(len(constant_gains)):
        gains = _compute_gain(pooled_sums + sums, smoothing).sum(0)
        if not step:
            gains[0] *= 1 + GAIN_TIE_TOLERANCE  # With two classes, both gains are equal: break the tie.
        gain, label = (gains - lost_gains).max(0, keepdim=True)
        gain += unshared_gain
        is_improved = gain > best_gain
        if _can_stop_search(is_improved):
            break
        best_gain = torch.maximum(best_gain, gain)
        pooled_sums += is_improved * sums.gather(2, label.expand(2, 2, 1, -1))
        unshared_gain -= is_improved * constant_gains.gather(0, label)
        lost_gains.scatter_add_(0, label, torch.where(is_improved, torch.inf, 0.0).to(sums.dtype))
    return best_gain.view(shape[1:]), lost_gains.isinf().to(sums.dtype).view(shape)


def _can_stop_search(flags: Tensor) -> bool:
    """Return whether no element of `flags` is set, which ends a search early.

    Always false on a GPU, where synchronisation costs more than the redundant iterations.
    """
    return flags.is_cpu and not flags.any()
