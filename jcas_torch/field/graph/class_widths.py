"""Each class's width, and the cost of a boundary beside it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from jcas_torch.constants import MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.features.grid import MaskStatistics

BOUNDARY_NATS_PER_SQUARED_WIDTH = 0.1
"""At default weights, a boundary pixel costs this times the class's squared width in pixels."""

SCRIBBLE_NOISE_NATS = 1.0
"""The boundary cost that is added for every class if no mask shows how many boundaries are false."""

UNIT_SCALE_NATS = 0.06
"""A boundary pixel's cost at default weights and a multiplier of 1, per pixel of the image's side length."""

MAX_PAIRWISE_SCALE = 3.0


def is_dense_mask(mask: Tensor) -> bool:
    """Return whether `mask` labels enough pixels to show its objects' extent, unlike scribbles."""
    return bool((mask != UNLABELLED).sum() >= MIN_DENSE_COVERAGE * mask.numel())


class ClassWidths:
    """Measures the classes in the dense `masks` or, if all are scribbles, in the `predictions`."""

    def __init__(self, predictions: Sequence[Tensor], masks: Sequence[Tensor], num_classes: int) -> None:
        def measure_labels(label_maps: Sequence[Tensor]) -> MaskStatistics:
            # Unlabelled pixels become an extra class, since a void outline also bounds a region.
            return MaskStatistics(labels.clamp(max=num_classes) for labels in label_maps)

        dense_pairs = [
            (labels.masked_fill(mask == UNLABELLED, UNLABELLED), mask)
            for labels, mask in zip(predictions, masks, strict=True)
            if is_dense_mask(mask)
        ]
        if dense_pairs:
            predicted, statistics = map(measure_labels, zip(*dense_pairs, strict=True))
            length_ratio = (predicted.boundary_lengths.sum() + 1) / (statistics.boundary_lengths.sum() + 1)
            self.noise_nats = max(0, math.log(length_ratio))
            """The log of the factor by which the predicted boundaries are longer than the true ones."""
        else:
            statistics, self.noise_nats = measure_labels(predictions), SCRIBBLE_NOISE_NATS
        widths = statistics.class_widths[:num_classes].float()
        self.widths = torch.where(widths > 0, widths, widths[widths > 0].min())
        """Mean width in pixels. An absent class gets the minimum."""

    def compute_pairwise_scales(self, area: float) -> Tensor:
        """Compute each class's multiplier of the pairwise weights, for images of `area` pixels.

        Smoothing removes thin regions. A single multiplier would have to preserve the thinnest class, such as
        vessels or membranes, and would be too low to denoise the other classes.
        """
        costs = self.noise_nats + BOUNDARY_NATS_PER_SQUARED_WIDTH * self.widths.square()
        return (costs / (UNIT_SCALE_NATS * math.sqrt(area))).clamp(max=MAX_PAIRWISE_SCALE)
