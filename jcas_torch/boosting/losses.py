"""Boosting losses, over L×n scores and n labels in [0, L)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_LOSS_EXPONENT = 30.0
"""The upper bound on the exponent, which keeps the exponential loss finite on mislabelled samples."""


class BoostingLoss(NamedTuple):
    negative_gradient: Callable[[Tensor, Tensor], Tensor]
    """Maps the scores and labels to the negative gradient, which is w·z in a round's least-squares fit."""
    curvature: Callable[[Tensor], Tensor]
    """Maps |w·z| to the weight w."""


def _compute_exponential_negative_gradient(scores: Tensor, labels: Tensor) -> Tensor:
    signs = torch.full_like(scores, -1).scatter_(0, labels[None], 1)
    return (scores * signs).neg_().clamp_(max=MAX_LOSS_EXPONENT).exp_().mul_(signs)


def _compute_cross_entropy_negative_gradient(scores: Tensor, labels: Tensor) -> Tensor:
    return scores.softmax(0).neg_().scatter_add_(0, labels[None], scores.new_ones(1, len(labels)))


def _compute_damped_curvature(errors: Tensor) -> Tensor:
    """Return p·(1 − p) times L / (L − 1). All classes update at once, so undamped Newton steps overshoot."""
    return torch.addcmul(errors, errors, errors, value=-1).mul_(len(errors) / max(1, len(errors) - 1))


LOSSES = {
    "exponential": BoostingLoss(
        _compute_exponential_negative_gradient, lambda errors: errors
    ),  # The papers' Σ exp(−z·H).
    "softmax": BoostingLoss(
        _compute_cross_entropy_negative_gradient, _compute_damped_curvature
    ),  # As in LogitBoost.
}
