"""Per-class statistics of an image's probabilities, from which summary.csv ranks the images."""

import math

import torch
from torch import Tensor

NODATA_WEIGHT = 1e-9
"""The weight of a no-data pixel.

It is non-zero, so that a class that is predicted only at the edge of a no-data region has a confidence.
"""

STABILITY_MARGIN_NATS = 1.0
"""A label is stable if it would stay the most probable after its log-probability fell by this much."""


class ConfidenceAccumulator:
    """Sums the statistics over the tiles of one image."""

    def __init__(self, class_count: int, device: torch.device) -> None:
        self.sums = torch.zeros(4, class_count, dtype=torch.float64, device=device)
        """For each class: its pixel count, expected correct count, stable count and expected true count."""

    def add_tile(self, probabilities: Tensor, labels: Tensor, nodata_mask: Tensor | None) -> None:
        """Add a tile's L×H×W `probabilities` and H×W `labels`."""
        probabilities, labels = probabilities.flatten(1), labels.flatten()[None]
        label_probabilities = probabilities.gather(0, labels)[0]
        rival_probabilities = probabilities.scatter(0, labels, 0).amax(0)
        is_stable = label_probabilities > math.exp(STABILITY_MARGIN_NATS) * rival_probabilities
        weights = torch.ones_like(label_probabilities)
        if nodata_mask is not None:
            weights.masked_fill_(nodata_mask.flatten(), NODATA_WEIGHT)
        for row, values in enumerate((weights, weights * label_probabilities, weights * is_stable)):
            self.sums[row].scatter_add_(0, labels[0], values.double())
        self.sums[3] += (probabilities if nodata_mask is None else probabilities * weights).sum(1)

    def compute_confidence(self) -> Tensor:
        """Return the 3×L statistics of `Prediction.confidence`."""
        pixel_counts, correct_counts, stable_counts, true_counts = self.sums
        missed_fractions = (true_counts - correct_counts).clamp(min=0) / pixel_counts.sum()
        return torch.stack([correct_counts / pixel_counts, stable_counts / pixel_counts, missed_fractions])
