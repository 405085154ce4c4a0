"""Protection of detected objects: hard constraints that no weights of the field can override.

A region is an 8-connected component of the logits' argmax. A pixel's margin is its best logit minus its
second best, in nats.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.field.graph.class_widths import is_dense_mask
from jcas_torch.runtime.jit import compile_kernel

SMALL_OBJECT_QUANTILE = 0.02
"""A mask's smallest objects of a class are ignored as stray pixels, up to this fraction of the class's area.

The smallest object that remains in any mask is the class's small object.
"""

MIN_SCRIBBLED_OBJECT_PIXELS = 50
"""A scribble or a click marks only part of an object, which is assumed to have at least this area."""

MIN_DETECTED_FRACTION = 0.5
"""A region is protected if its area is at least this fraction of a small object of its class."""

COMMON_CLASS_AREA_RATIO = 0.5
"""A class is common if its area in the dense masks is at least this fraction of the largest class's area."""

COMMON_CLASS_MARGIN_NATS = 1.0
"""The mean margin that a region of a common class needs to be protected: odds of about 3 to 1."""

MARGIN_BIN_COUNT = 64
"""Bins of the histogram from which a region's median margin is read. They are uniform in √margin."""


def compute_min_object_areas(masks: Sequence[Tensor], class_widths: Tensor) -> Tensor:
    """Return each class's minimum area of a protected region, in pixels: zero if `masks` lack the class.

    It is at most the square of the class's width, so that fragments of a network of vessels qualify.
    """
    small_areas: dict[int, float] = {}
    for mask in masks:
        region_ids, region_labels = label_regions(mask.contiguous().numpy())
        areas = np.bincount(region_ids).clip(min=0 if is_dense_mask(mask) else MIN_SCRIBBLED_OBJECT_PIXELS)
        for label in np.unique(region_labels).tolist():
            class_areas = areas[region_labels == label]
            area = np.quantile(class_areas, SMALL_OBJECT_QUANTILE, weights=class_areas, method="inverted_cdf")
            small_areas[label] = min(float(area), small_areas.get(label, np.inf))
    class_small_areas = class_widths.new_tensor([small_areas.get(i, 0) for i in range(len(class_widths))])
    return torch.minimum(MIN_DETECTED_FRACTION * class_small_areas, class_widths.square())


def compute_min_mean_margins(masks: Sequence[Tensor], num_classes: int) -> Tensor:
    """Return each class's minimum mean margin of a protected region, in nats: zero unless it is common.

    An uncertain region of a rare class may be a faint defect. One of a common class, such as the background,
    is more often a hole in an object. Scribbles do not show areas, so they make no class common.
    """
    areas = torch.zeros(num_classes)
    for mask in filter(is_dense_mask, masks):
        areas += mask.flatten().bincount(minlength=UNLABELLED)[:num_classes]
    return COMMON_CLASS_MARGIN_NATS * ((areas > 0) & (areas >= COMMON_CLASS_AREA_RATIO * areas.max()))


def find_protected_pixels(
    labels: np.ndarray,
    margins: np.ndarray,
    min_areas: np.ndarray,
    min_mean_margins: np.ndarray,
    max_margin: float,
) -> np.ndarray:
    """Return a flat mask of the more confident half of each protected region of the H×W `labels`.

    A region is protected if its area and the mean of its flat `margins` reach its class's entries in
    `min_areas` and `min_mean_margins`, and the sum of its margins exceeds `max_margin`, as that of one fixed
    pixel does. Independent noise rarely satisfies all three.
    """
    region_ids, region_labels = label_regions(labels)
    return _find_confident_halves(
        region_ids, margins, min_areas[region_labels], min_mean_margins[region_labels], max_margin
    )


@compile_kernel
def _find_confident_halves(
    region_ids: np.ndarray,
    margins: np.ndarray,
    min_areas: np.ndarray,
    min_mean_margins: np.ndarray,
    max_margin: float,
) -> np.ndarray:
    """Implement `find_protected_pixels`, given one entry of `min_areas` and `min_mean_margins` per region."""
    areas, margin_sums = np.zeros(len(min_areas), np.int64), np.zeros(len(min_areas))
    bins = np.empty(len(margins), np.uint8)
    for pixel, region in enumerate(region_ids):
        areas[region] += 1
        margin_sums[region] += margins[pixel]
        bins[pixel] = np.sqrt(min(margins[pixel] / max_margin, 1.0)) * (MARGIN_BIN_COUNT - 1)

    # Only protected regions get a histogram. The others share row 0, whose threshold no bin reaches.
    rows, row_count = np.zeros(len(min_areas), np.int32), 1
    for region, area in enumerate(areas):
        min_margin_sum = max(max_margin, min_mean_margins[region] * area)
        if area >= min_areas[region] and margin_sums[region] > min_margin_sum:
            rows[region] = row_count
            row_count += 1
    histograms = np.zeros((row_count, MARGIN_BIN_COUNT), np.int32)
    for pixel, region in enumerate(region_ids):
        histograms[rows[region], bins[pixel]] += 1

    thresholds = np.full(row_count, MARGIN_BIN_COUNT, np.uint8)
    for region, row in enumerate(rows):
        pixel_count = 0
        while row and 2 * pixel_count < areas[region]:
            thresholds[row] -= 1
            pixel_count += histograms[row, thresholds[row]]
    is_protected = np.empty(len(margins), np.bool_)
    for pixel, region in enumerate(region_ids):
        is_protected[pixel] = bins[pixel] >= thresholds[rows[region]]
    return is_protected


@compile_kernel
def label_regions(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the 8-connected components of H×W `labels`. Return each pixel's region, and each region's label.

    SciPy needs one pass per class, and importing scikit-image would slow the start of `infer.py`.
    """
    height, width = labels.shape
    # A union-find forest over the pixels, in which a parent never has a higher index than its child.
    parents = np.empty(labels.size, np.int32)
    for y in range(height):
        for x in range(width):
            pixel = y * width + x
            continues_run = x > 0 and labels[y, x - 1] == labels[y, x]
            parents[pixel] = parents[pixel - 1] if continues_run else pixel
            # The previous pixel of the run is already joined to the first two pixels above this one.
            for upper_x in range(x + 1 if continues_run else max(0, x - 1), min(width, x + 2) if y else 0):
                if labels[y - 1, upper_x] == labels[y, x]:
                    first, second = parents[pixel], parents[pixel - width - x + upper_x]
                    while first != second:
                        first, second = max(first, second), min(first, second)
                        parent, parents[first] = parents[first], min(parents[first], second)
                        first = second if parent == first else parent
    region_labels, region_count = np.empty(labels.size, labels.dtype), 0
    for pixel in range(labels.size):
        if parents[pixel] == pixel:
            parents[pixel], region_labels[region_count] = region_count, labels[pixel // width, pixel % width]
            region_count += 1
        else:
            parents[pixel] = parents[parents[pixel]]
    return parents, region_labels[:region_count]
