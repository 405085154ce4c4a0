"""The local appearance term: a pixel favours the class whose nearby pixels have the most similar colour.

It is a local Chan–Vese model, estimated in each image from the logits' confident labels. It moves a boundary
towards the colour halfway between its two classes, at the resolution of pixels.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.field.graph.sites import find_best_labels
from jcas_torch.metrics import compute_present_class_miou, confusion
from jcas_torch.runtime.jit import compile_kernel

CELL_PIXELS = 4
"""The stride of the grid on which the classes' colours are estimated."""

WINDOW_SIGMA_PIXELS, DENOISING_SIGMA_PIXELS = 10.0, 0.7
"""The Gaussian σ of the window around a cell, and of the blur that is applied to the image first."""

FULL_CONFIDENCE_NATS = 6.0
"""A pixel's weight in its class's mean is the square of its margin divided by this value, at most 1."""

HALF_PRESENCE_FRACTION = 0.01
"""A class with this fraction of a window's weight gets half of its term. An absent class gets none."""

MIN_VARIANCE = 1.0
"""It is added to the variance of the Lab colours, which is zero in a constant region."""

MAX_LOG_RATIO = 3.0
"""The bound on a label's log-likelihood ratio, since colours are not Gaussian."""

SCRIBBLE_APPEARANCE_WEIGHT = 0.25
"""Scribbles exclude boundaries, so a unary locates them poorly, and validation cannot measure the gain."""

CANDIDATE_WEIGHTS = 0.0, 0.5, 1.0
MIN_ERROR_REDUCTION = 0.1
"""From masks, the weight is 0 unless another reduces the held-out error, 100 − mIoU, by this fraction.

A unary that learnt from masks already locates most boundaries, and does so better than its folds.
"""


def compute_candidate_confusions(lab: Tensor, logits: Tensor, mask: Tensor, max_margin: float) -> Tensor:
    """Return an L×L confusion matrix for each of `CANDIDATE_WEIGHTS`, given L×H×W `logits` in nats."""
    flat_logits, num_classes = logits.flatten(1).numpy(), len(logits)
    labels, _, margins = find_best_labels(flat_logits)
    ratios = compute_appearance_ratios(lab, labels, margins, margins > max_margin, num_classes)
    label_maps = (find_best_labels(flat_logits + weight * ratios)[0] for weight in CANDIDATE_WEIGHTS)
    return torch.stack([confusion(mask, torch.from_numpy(labels), num_classes) for labels in label_maps])


def select_appearance_weight(image_confusions: Iterable[Tensor]) -> float:
    """Select one of `CANDIDATE_WEIGHTS`, given each held-out image's `compute_candidate_confusions`."""
    errors = 100 - compute_present_class_miou(torch.stack(list(image_confusions)).sum(0))
    errors[0] *= 1 - MIN_ERROR_REDUCTION
    return CANDIDATE_WEIGHTS[errors.argmin()]


def compute_appearance_ratios(
    lab: Tensor, labels: np.ndarray, margins: np.ndarray, is_fixed: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return the L×P log-likelihood ratio of each class to a pixel's label, for the C×H×W colours `lab`.

    `labels`, `margins` in nats and `is_fixed` are flat. The ratios are zero at fixed pixels.
    """
    colours = apply_gaussian_blur(lab, DENOISING_SIGMA_PIXELS).numpy()
    sums = torch.from_numpy(_sum_cell_moments(colours, labels, margins, num_classes))
    moments = apply_gaussian_blur(sums.flatten(0, 1), WINDOW_SIGMA_PIXELS / CELL_PIXELS).reshape(sums.shape)
    weights, colour_sums = moments[:, -1] + 1e-9, moments[:, :-2]
    means, total_weights = colour_sums / weights[:, None], weights.sum(0)
    squared_errors = moments[:, -2].sum(0) - (colour_sums * means).sum((0, 1))
    variances = squared_errors.clamp(min=0) / total_weights + MIN_VARIANCE
    presences = moments[:, -1] / (weights + HALF_PRESENCE_FRACTION * total_weights)
    ratios = np.empty((num_classes, len(labels)), np.float32)
    _fill_log_ratios(ratios, colours, labels, is_fixed, means.numpy(), (presences / (2 * variances)).numpy())
    return ratios


@compile_kernel
def _sum_cell_moments(
    colours: np.ndarray, labels: np.ndarray, margins: np.ndarray, num_classes: int
) -> np.ndarray:
    """Return L×(C + 2)×h×w sums by class and cell: weighted colours, their squared norms, and weights."""
    channel_count, height, width = colours.shape
    row_count, column_count = -(-height // CELL_PIXELS), -(-width // CELL_PIXELS)
    sums = np.zeros((num_classes, channel_count + 2, row_count, column_count), np.float32)
    terms = np.empty((channel_count + 2, width), np.float32)
    squared_norms, weights = terms[-2], terms[-1]
    for y in range(height):
        row_labels, row_margins = labels[y * width : (y + 1) * width], margins[y * width : (y + 1) * width]
        for x in range(width):
            weights[x], squared_norms[x] = min(row_margins[x] / FULL_CONFIDENCE_NATS, 1.0) ** 2, 0
        for channel in range(channel_count):
            row_colours, weighted_colours = colours[channel, y], terms[channel]
            for x in range(width):
                weighted_colours[x] = weights[x] * row_colours[x]
                squared_norms[x] += weighted_colours[x] * row_colours[x]
        row_sums = sums[:, :, y // CELL_PIXELS]
        for x in range(width):
            label, column = row_labels[x], np.uint32(x // CELL_PIXELS)
            for index in range(len(terms)):
                row_sums[label, index, column] += terms[index, x]
    return sums


@compile_kernel
def _fill_log_ratios(
    ratios: np.ndarray,
    colours: np.ndarray,
    labels: np.ndarray,
    is_fixed: np.ndarray,
    means: np.ndarray,
    scales: np.ndarray,
) -> None:
    """Write the L×P `ratios`: L×h×w `scales` times differences of squared distances to L×C×h×w `means`."""
    num_classes, (channel_count, height, width) = len(means), colours.shape
    # A row of cells is expanded to the image's width, so that the loops over x are vectorised.
    row_means = np.empty((num_classes, channel_count, width), np.float32)
    row_scales = np.empty((num_classes, width), np.float32)
    distances = np.empty_like(row_scales)
    best_distances, bound = np.empty(width, np.float32), np.float32(MAX_LOG_RATIO)
    for y in range(height):
        for label in range(num_classes):
            if y % CELL_PIXELS == 0:
                _expand_cells(row_scales[label], scales[label, y // CELL_PIXELS])
                for channel in range(channel_count):
                    _expand_cells(row_means[label, channel], means[label, channel, y // CELL_PIXELS])
            label_distances = distances[label]
            label_distances[:] = 0
            for channel in range(channel_count):
                row_colours, channel_means = colours[channel, y], row_means[label, channel]
                for x in range(width):
                    difference = row_colours[x] - channel_means[x]
                    label_distances[x] += difference * difference
        pixels = slice(y * width, (y + 1) * width)
        row_labels, row_is_fixed = labels[pixels], is_fixed[pixels]
        for x in range(width):
            best_distances[x] = distances[row_labels[x], x]
        for label in range(num_classes):
            row_ratios, label_scales, label_distances = (
                ratios[label][pixels],
                row_scales[label],
                distances[label],
            )
            for x in range(width):
                ratio = min(max(label_scales[x] * (best_distances[x] - label_distances[x]), -bound), bound)
                row_ratios[x] = np.float32(0) if row_is_fixed[x] else ratio


@compile_kernel
def _expand_cells(pixel_values: np.ndarray, cell_values: np.ndarray) -> None:
    for x in range(len(pixel_values)):
        pixel_values[x] = cell_values[np.uint32(x) // CELL_PIXELS]
