"""`split.select_learner` as one Numba kernel. In torch its many tiny operations dominate a small round."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.boosting.split import GAIN_TIE_TOLERANCE, SelectedLearner
from jcas_torch.runtime.jit import compile_kernel, inline_function


def select_learner(
    side_sums: Tensor, shortlist: Tensor, styles: Tensor, smoothing: Tensor | float
) -> SelectedLearner:
    sums, (num_classes, style_count) = side_sums.numpy(), (side_sums.shape[2], styles.shape[1])
    gains, outputs = np.empty(len(shortlist)), np.empty((len(shortlist), 2, num_classes), sums.dtype)
    style_masks = np.ones((len(shortlist), style_count), sums.dtype)
    buffers = np.empty((4, num_classes)), np.empty(num_classes), np.empty(num_classes, bool)
    inputs = sums, shortlist.numpy(), styles.contiguous().numpy(), float(smoothing)
    _fit_candidates(gains, outputs, style_masks, *inputs, *buffers)
    best_index = int(np.minimum(gains, gains.max() / (1 + GAIN_TIE_TOLERANCE)).argmax())
    return SelectedLearner(
        shortlist[best_index : best_index + 1],
        *map(torch.from_numpy, (*outputs[best_index], style_masks[best_index])),
    )


@compile_kernel
def _fit_candidates(
    gains: NDArray,
    outputs: NDArray,
    style_masks: NDArray,
    side_sums: NDArray,
    shortlist: NDArray,
    styles: NDArray,
    smoothing: float,
    sums: NDArray,
    constant_gains: NDArray,
    is_shared: NDArray,
) -> None:
    """Fill each candidate's gain, its base and rise, and its styles, by greedy backward elimination.

    `style_masks` starts as ones. The last three arguments are work buffers.
    """
    style_count = styles.shape[1]
    for index in range(len(shortlist)):
        gains[index], first_removal = -np.inf, -1
        for _ in range(max(style_count - 1, 1)):
            best_removal = -1
            # Removal −1 keeps every style. It is evaluated once, and wins ties.
            for removal in range(first_removal, style_count if style_count > 1 else 0):
                if removal >= 0 and not style_masks[index, removal]:
                    continue
                _sum_over_groups(sums, side_sums, shortlist[index], styles, style_masks[index], removal)
                gain, output_below, output_above = _select_classes(is_shared, constant_gains, sums, smoothing)
                if gain > gains[index] or removal < 0:
                    gains[index], best_removal = gain, removal
                    for k in range(len(is_shared)):
                        kappa = (sums[0, k] + sums[1, k]) / (sums[2, k] + sums[3, k] + smoothing)
                        outputs[index, 0, k] = output_below if is_shared[k] else kappa
                        outputs[index, 1, k] = (output_above - output_below) * is_shared[k]
            if best_removal < 0:
                break
            style_masks[index, best_removal], first_removal = 0, 0


@inline_function
def _sum_over_groups(
    sums: NDArray, side_sums: NDArray, candidate: int, styles: NDArray, style_mask: NDArray, removal: int
) -> None:
    """Fill the 4×L `sums` for the styles in `style_mask` except `removal`: G below and above, then H."""
    for group in range(len(styles)):
        weight = 0.0
        for style in range(len(style_mask)):
            weight += styles[group, style] * style_mask[style] * (style != removal)
        for row in range(4):
            factor = weight if row < 2 else weight * weight
            for k in range(sums.shape[1]):
                term = factor * side_sums[group, row >> 1, k, row & 1, candidate]
                sums[row, k] = sums[row, k] + term if group else term


@inline_function
def _select_classes(
    is_shared: NDArray, constant_gains: NDArray, sums: NDArray, smoothing: float
) -> tuple[float, float, float]:
    """Fill `is_shared` by greedy forward selection. Return the gain, and the outputs below and above."""
    unshared_gain, best_gain = 0.0, -np.inf
    for k in range(len(is_shared)):
        g = sums[0, k] + sums[1, k]
        constant_gains[k], is_shared[k] = g * g / (sums[2, k] + sums[3, k] + smoothing), False
        unshared_gain += constant_gains[k]
    g_below, g_above, h_below, h_above = 0.0, 0.0, smoothing, smoothing
    for step in range(len(is_shared)):
        label = -1
        for k in range(len(is_shared)):
            below, above = g_below + sums[0, k], g_above + sums[1, k]
            gain = below * below / (h_below + sums[2, k]) + above * above / (h_above + sums[3, k])
            if step + k == 0:
                gain *= 1 + GAIN_TIE_TOLERANCE  # With two classes, both gains are equal: break the tie.
            gain += unshared_gain - constant_gains[k]
            if gain > best_gain and not is_shared[k]:
                best_gain, label = gain, k
        if label < 0:
            break
        is_shared[label], unshared_gain = True, unshared_gain - constant_gains[label]
        g_below, g_above = g_below + sums[0, label], g_above + sums[1, label]
        h_below, h_above = h_below + sums[2, label], h_above + sums[3, label]
    return best_gain, g_below / h_below, g_above / h_above
