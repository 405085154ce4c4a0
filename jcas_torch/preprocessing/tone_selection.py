"""The choice between tone correction and absolute intensities, from the labelled training images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.preprocessing.tone import align_exemplars, compute_shape_distances, estimate_correction
from jcas_torch.utils.sampling import sample_by_class

MAX_TONE_IMAGES = 12
"""The maximum number of images or volumes that provide exemplars and labelled values."""

MAX_VALUES_PER_CLASS = 200
"""The maximum number of labelled pixels that are sampled from one class of one image."""

NEUTRAL_SHAPE_DISTANCE, ACCURACY_PER_SHAPE_DISTANCE = 0.3, 0.4
"""Correction must gain this much accuracy per unit of distance between histograms above the neutral one.

Below that distance it may lose as much. Histograms that differ in shape show different content, which makes
the correction of later images unreliable.
"""

COVARIANCE_FLOOR = 0.01
"""Added to a class's variances, as a fraction of the total variance."""


class LabelledValues(NamedTuple):
    values: NDArray
    """The C×N uncorrected intensities of labelled pixels."""
    labels: NDArray


def sample_labelled_values(image: Tensor, mask: Tensor) -> LabelledValues:
    """Sample pixels of each class from a C×H×W `image` and its H×W `mask`, with a fixed seed."""
    max_counts = torch.full((UNLABELLED,), MAX_VALUES_PER_CLASS)
    indices = sample_by_class(mask, max_counts, torch.Generator().manual_seed(0))
    values = image.detach()[:, indices // mask.shape[1], indices % mask.shape[1]]
    return LabelledValues(values.cpu().double().numpy(), mask.flatten()[indices].cpu().numpy())


def select_exemplars(
    window_quantiles: Sequence[NDArray], samples: Sequence[LabelledValues], relative: bool | None
) -> Tensor:
    """Return `ToneNormalizer.exemplars` for images with these `window_quantiles` and labelled `samples`.

    The result is empty if `relative` is false, or if it is None and absolute intensities carry the class.
    """
    if relative is False or not window_quantiles:
        return torch.empty(0)
    exemplars = align_exemplars(window_quantiles)
    if relative is None and len(exemplars) > 1:
        distances = compute_shape_distances(exemplars[:, 0])[np.triu_indices(len(exemplars), 1)]
        required_gain = ACCURACY_PER_SHAPE_DISTANCE * (np.median(distances) - NEUTRAL_SHAPE_DISTANCE)
        raw_values = [np.broadcast_to(values, (exemplars.shape[2], values.shape[1])) for values, _ in samples]
        corrected_values = [
            estimate_correction(quantiles[0], exemplars).correct_values(values)
            for quantiles, values in zip(window_quantiles, raw_values, strict=True)
        ]
        labels = np.concatenate([sample.labels for sample in samples])
        if _score_values(corrected_values, labels) - _score_values(raw_values, labels) < required_gain:
            return torch.empty(0)
    return torch.from_numpy(exemplars).float()


def _score_values(image_values: Sequence[NDArray], labels: NDArray) -> float:
    """Return the expected balanced accuracy of a Gaussian classifier of the pixels' intensities alone."""
    if len(classes := np.unique(labels)) < 2:
        return 0
    values = torch.from_numpy(np.concatenate(image_values, 1)).T
    # The lower bound keeps the rounding errors of a constant channel small.
    values = values / values.std(0).clamp(min=1e-6 * values.abs().mean(0) + 1e-30)
    floor = COVARIANCE_FLOOR * torch.eye(values.shape[1], dtype=values.dtype)
    memberships = [torch.from_numpy(labels == label) for label in classes]

    def compute_log_density(class_values: Tensor) -> Tensor:
        # It omits the constant term. `torch.distributions` would import SymPy, which takes over a second.
        covariance, centred = class_values.T.cov(correction=0) + floor, values - class_values.mean(0)
        return -((centred @ covariance.inverse() * centred).sum(1) + covariance.logdet()) / 2

    posteriors = torch.stack([compute_log_density(values[members]) for members in memberships]).softmax(0)
    return float(np.mean([row[members].mean() for row, members in zip(posteriors, memberships, strict=True)]))
