"""Per-pixel filter responses. They are invariant to rotation and flips, and encode no position."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures, SliceContext
from jcas_torch.features.filters import apply_gaussian_blur, compute_block_means, upsample_bilinearly
from jcas_torch.features.stencils import compute_doubled_gradients, compute_local_shape
from jcas_torch.runtime.heap import allocate_tensor, concatenate_tensors

COARSE_STRIDE = 4
"""Slowly varying responses are computed on a coarse grid with this stride in pixels."""

PYRAMID_PERIOD = 16
"""The stride of the coarsest pyramid level. Windows that start at its multiples get identical responses."""


MAX_ALIGNED_DEPTH_PIXELS = 6
"""Up to this depth distance in pixels, a layer's fine detail is still aligned with that of the slice."""


class FilterResponses(NamedTuple):
    fine: Tensor
    """The n×H×W full-resolution responses."""
    coarse: Tensor
    """The m×h×w responses on the coarse grid."""
    sigmas: tuple[int, ...]
    """The scale of each fine and then each coarse response, in pixels."""
    from_other_slices: tuple[bool, ...]
    """Whether each response is computed from other slices."""
    level_indices: tuple[range, range]
    """The responses that are the channels' levels: at the pixel, and blurred. All others are differences."""


def compute_filter_responses(
    features: ImageFeatures, image: Tensor | None = None, extended: bool = True
) -> FilterResponses:
    """Compute at each scale the difference of Gaussians of each channel, and derivatives of their mean.

    The derivatives are the gradient magnitude and the principal curvatures. Intensities are not clipped,
    since rare bright or dark objects are often the target. A C×H×W `image` replaces `features.values`.
    `extended` adds the local range and anisotropy, which models up to format 3 do not read.
    """
    image, size = features.values if image is None else image, features.size
    coarse_shape, grey = [-(-length // COARSE_STRIDE) for length in size], image.mean(0, keepdim=True)
    depth_fine, depth_coarse = (
        _compute_depth_responses(features, features.slice_context, coarse_shape)
        if features.slice_context
        else ([], [])
    )
    channel_count, depth_count = len(image), sum(len(maps) for _, maps in depth_fine)
    # The channels' levels, the responses at three scales, two local ranges and the depth responses.
    fine = _ResponseStack(channel_count + 3 * (channel_count + 3) + 2 * extended + depth_count, image)
    level, step, previous_sigma = fine.reserve_maps(1, channel_count), 1, 0
    level[:1], level[1:] = grey, image[:-1] - grey
    coarse, energies = [], []
    for sigma in 1, 2, 4, 8, 16, 32:
        if sigma > 2:
            level, step = halve_resolution(level), 2 * step
        previous_level = level
        level = apply_gaussian_blur(level, math.sqrt(sigma**2 - previous_sigma**2) / step)
        previous_sigma = sigma
        shape = channel_count + 3, *level.shape[1:]
        responses = fine.reserve_maps(sigma, shape[0]) if step == 1 else level.new_empty(shape)
        torch.sub(previous_level, level, out=responses[:channel_count])
        compute_local_shape(level[:1], sigma / step, out=responses[channel_count:, None])
        # Texture energy is the local mean of the fine edge, valley and ridge responses.
        if sigma <= COARSE_STRIDE:
            rectified = responses[channel_count:].clamp(min=0)
            rectified[2] -= responses[-1]  # A ridge's response is negative, and max(x, 0) - x = max(-x, 0).
            energies.append(halve_resolution(rectified) if step == 1 else rectified)
            if step > 1:
                upsample_bilinearly(responses, step, size, out=fine.reserve_maps(sigma, len(responses)))
        else:
            coarse.append((sigma, upsample_maps(responses, step // COARSE_STRIDE, coarse_shape)))
        if sigma == 1 and extended:
            range_fine, range_coarse = _compute_range_responses(level[:1])
            fine.append_maps(range_fine)
            coarse += range_coarse + _compute_anisotropy(level[:1])
        if sigma == 8:
            coarse_energies = halve_resolution(torch.cat(energies))
            coarse.append((4, apply_gaussian_blur(coarse_energies, 0.8)))
        if sigma == 16:
            blurred_level_offset = sum(len(maps) for _, maps in coarse)
            maps = torch.cat([level, apply_gaussian_blur(halve_resolution(coarse_energies), 2)])
            coarse.append((16, upsample_maps(maps, step // COARSE_STRIDE, coarse_shape)))
    from_other_slices = [False] * len(fine.sigmas) + [True] * depth_count
    for is_from_other_slices, group in (False, coarse), (True, depth_coarse):
        from_other_slices += [is_from_other_slices] * sum(len(maps) for _, maps in group)
    fine.append_maps(depth_fine)
    coarse += depth_coarse
    blurred_level_index = len(fine.maps) + blurred_level_offset
    return FilterResponses(
        fine.maps,
        concatenate_tensors([maps for _, maps in coarse]),
        (*fine.sigmas, *(sigma for sigma, maps in coarse for _ in range(len(maps)))),
        tuple(from_other_slices),
        (range(channel_count), range(blurred_level_index, blurred_level_index + channel_count)),
    )


class _ResponseStack:
    """`map_count` maps of the size of `image`, filled in order. Fresh memory costs more than most filters."""

    def __init__(self, map_count: int, image: Tensor) -> None:
        shape = map_count, *image.shape[1:]
        self.maps = allocate_tensor(*shape) if image.is_cpu else image.new_empty(shape)
        self.sigmas: list[int] = []

    def reserve_maps(self, sigma: int, map_count: int) -> Tensor:
        """Return the next `map_count` maps, for the caller to write responses of scale `sigma` to."""
        self.sigmas += [sigma] * map_count
        return self.maps[len(self.sigmas) - map_count : len(self.sigmas)]

    def append_maps(self, groups: Sequence[tuple[int, Tensor]]) -> None:
        for sigma, maps in groups:
            self.reserve_maps(sigma, len(maps)).copy_(maps)


def _compute_range_responses(grey: Tensor) -> tuple[list[tuple[int, Tensor]], list[tuple[int, Tensor]]]:
    """Return fine and coarse (sigma, maps) pairs: `grey` minus its local mid-range, and the local range.

    An edge lies halfway between the levels on its two sides, whatever the contrast between them.
    """
    fine, coarse, half = [], [], halve_resolution(grey)
    for level, step, width in (half, 2, 5), (apply_gaussian_blur(halve_resolution(half), 0.7), 4, 7):
        maxima = torch.cat([level, -level])
        for axis in 1, 2:
            padded = F.pad(
                maxima, [width // 2 * (axis == 2)] * 2 + [width // 2 * (axis == 1)] * 2, mode="replicate"
            )
            maxima = reduce(torch.maximum, (padded.narrow(axis, i, level.shape[axis]) for i in range(width)))
        maximum, negated_minimum = apply_gaussian_blur(maxima, width / 4).split(1)
        sigma, local_range = step * width // 4, maximum + negated_minimum
        fine.append((sigma, grey - upsample_maps((maximum - negated_minimum) / 2, step, grey.shape[1:])))
        coarse.append((sigma + 2, local_range if step == COARSE_STRIDE else halve_resolution(local_range)))
    return fine, coarse


def _compute_anisotropy(grey: Tensor) -> list[tuple[int, Tensor]]:
    """Return coarse (sigma, maps) pairs of how strongly the nearby gradients share one orientation."""
    cells = halve_resolution(halve_resolution(compute_doubled_gradients(grey)[:, 0]))
    return [
        (sigma, torch.hypot(*apply_gaussian_blur(cells, sigma / COARSE_STRIDE).split(1))) for sigma in (4, 12)
    ]


def _compute_depth_responses(
    features: ImageFeatures, slice_context: SliceContext, coarse_shape: Sequence[int]
) -> tuple[list[tuple[int, Tensor]], list[tuple[int, Tensor]]]:
    """Return fine and coarse (sigma, maps) pairs for each layer's mean and its derivative along the depth."""
    fine, coarse, slice_values = [], [], features.values
    layers = slice_context.means[features.window].unflatten(0, (-1, 2, len(slice_values)))
    for (before, after), distance in zip(layers, slice_context.distances, strict=True):
        mean, depth_derivative = (before + after) / 2, (after - before) / 2
        if distance <= MAX_ALIGNED_DEPTH_PIXELS:
            local_shape = compute_local_shape(apply_gaussian_blur(mean.mean(0, keepdim=True), 2), 2)
            differences = apply_gaussian_blur(torch.cat([mean - slice_values, depth_derivative]), 1)
            fine.append((2, torch.cat([differences, *local_shape])))
        # Sections are stained and lit separately, so their mean brightness would identify the slice.
        cells = halve_resolution(halve_resolution(torch.cat([mean, depth_derivative])))
        cells = cells - upsample_maps(
            apply_gaussian_blur(halve_resolution(halve_resolution(cells)), 2),
            PYRAMID_PERIOD // COARSE_STRIDE,
            coarse_shape,
        )
        scale = round(min(max(distance, COARSE_STRIDE), 32))
        coarse.append((scale, apply_gaussian_blur(cells, max(1, scale / 2 / COARSE_STRIDE))))
    return fine, coarse


def halve_resolution(maps: Tensor) -> Tensor:
    return compute_block_means(maps, 2)


def upsample_maps(maps: Tensor, factor: int, size: Sequence[int]) -> Tensor:
    return maps if factor == 1 else upsample_bilinearly(maps, factor, size)
