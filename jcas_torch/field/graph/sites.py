"""Grouping pixels into sites, and summing their costs."""

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.runtime.jit import compile_kernel
from jcas_torch.runtime.simd import broadcast_scalar, load_padded_vector, select_lanes, store_vector
from jcas_torch.runtime.simd_math import select_maximum

LANE_COUNT = 16

FREE_LABEL = UNLABELLED
"""In a map of fixed labels, marks a pixel whose label the field infers."""


@compile_kernel
def find_best_labels(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel's best label, its logit, and its margin over the runner-up, from L×P `logits`.

    `logits` must be contiguous float32.
    """
    pixel_count = logits.shape[1]
    padded_count = pixel_count + LANE_COUNT
    labels = np.empty(padded_count, np.uint8)
    max_logits, margins = np.empty(padded_count, np.float32), np.empty(padded_count, np.float32)
    for pixel in range(0, pixel_count, LANE_COUNT):
        best_label = broadcast_scalar(np.int32(0), LANE_COUNT)
        max_logit = second_logit = broadcast_scalar(np.float32(-np.inf), LANE_COUNT)
        for label in range(len(logits)):
            logit = load_padded_vector(logits, label * pixel_count + pixel, LANE_COUNT)
            best_label = select_lanes(logit > max_logit, label, best_label)
            second_logit = select_lanes(logit > max_logit, max_logit, select_maximum(logit, second_logit))
            max_logit = select_maximum(logit, max_logit)
        store_vector(labels, pixel, best_label)
        store_vector(max_logits, pixel, max_logit)
        store_vector(margins, pixel, max_logit - second_logit)
    return labels[:pixel_count], max_logits[:pixel_count], margins[:pixel_count]


@compile_kernel
def split_superpixels(
    superpixels: np.ndarray, guide_labels: np.ndarray, fixed_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Split `superpixels` into segments whose pixels share a fixed label or, if free, a guide label.

    Each argument has P pixels. Return each pixel's segment, and each segment's fixed label or `FREE_LABEL`.
    """
    # The segments of each superpixel form a short linked list.
    list_heads = np.full(superpixels.max() + 1, -1, np.int32)
    next_links = np.empty(len(superpixels), np.int32)
    keys, segment_ids = np.empty(len(superpixels), np.int32), np.empty(len(superpixels), np.int32)
    segment_count = 0
    for pixel, superpixel in enumerate(superpixels):
        key = np.int32(fixed_labels[pixel]) + (
            guide_labels[pixel] if fixed_labels[pixel] == FREE_LABEL else 0
        )
        segment = list_heads[superpixel]
        while segment >= 0 and keys[segment] != key:
            segment = next_links[segment]
        if segment < 0:
            segment = segment_count
            keys[segment_count] = key
            next_links[segment_count] = list_heads[superpixel]
            list_heads[superpixel] = segment_count
            segment_count += 1
        segment_ids[pixel] = segment
    return segment_ids, np.minimum(keys[:segment_count], FREE_LABEL)


def merge_fixed_segments(fixed_labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Create one site per free segment, and one per label for all the segments fixed to that label.

    Return each segment's site index, and each site's fixed label.
    """
    is_free, labels = fixed_labels == FREE_LABEL, np.flatnonzero(np.bincount(fixed_labels)[:FREE_LABEL])
    segment_sites = np.where(is_free, len(labels) + is_free.cumsum() - 1, labels.searchsorted(fixed_labels))
    return segment_sites.astype(np.int32), np.append(labels, fixed_labels[is_free])


@compile_kernel
def pool_costs(
    logits: np.ndarray, max_logits: np.ndarray, sites: np.ndarray, site_count: int, max_cost: float
) -> np.ndarray:
    """Sum `max_logits` − `logits`, clipped at `max_cost`, over the pixels of each site: L×N."""
    totals = np.zeros((site_count, len(logits)))
    for pixel, site in enumerate(sites):
        for label in range(len(logits)):
            totals[site, label] += min(np.float64(max_logits[pixel]) - logits[label, pixel], max_cost)
    return np.ascontiguousarray(totals.T)
