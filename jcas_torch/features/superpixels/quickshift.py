"""Quick shift (Vedaldi and Soatto): link each pixel to the nearest denser pixel in colour and position.

The superpixels match those of scikit-image's `quickshift`, which is twenty times slower.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import broadcast_scalar, load_vector, pack_mask, select_lanes, store_vector
from jcas_torch.runtime.simd_math import LN2, compute_exp2
from jcas_torch.runtime.threads import launch_kernel

COLOUR_WEIGHT, DENSITY_SIGMA, MAX_LINK_LENGTH = 0.5, 2, 8
"""Fulkerson et al.'s weight of colour relative to position, density kernel width and maximum link length."""

KERNEL_RADIUS = math.ceil(3 * DENSITY_SIGMA)

TIE_NOISE_SCALE, TIE_NOISE_SEED = 1e-5, 42
"""The noise that breaks ties between equal densities, as in a flat region."""

PADDING_COLOUR = 1e6
"""The colour of the padding, which is far from that of every pixel."""

LANE_COUNT = 64


def segment_quickshift(features: ImageFeatures) -> Tensor:
    """Return consecutive superpixel ids from 0, as H×W int32 on the CPU."""
    height, width = features.size
    padding = KERNEL_RADIUS, KERNEL_RADIUS + -width % LANE_COUNT, KERNEL_RADIUS, KERNEL_RADIUS
    points = F.pad(COLOUR_WEIGHT * features.lab_on_cpu.float(), padding, value=PADDING_COLOUR)
    noise = np.random.default_rng(TIE_NOISE_SEED).normal(scale=TIE_NOISE_SCALE, size=(height, width))
    tie_noise = F.pad(torch.from_numpy(noise).float(), padding)

    # The flat offsets and squared distances of the neighbours, nearest first.
    offsets = torch.cartesian_prod(*[torch.arange(-KERNEL_RADIUS, KERNEL_RADIUS + 1)] * 2)
    distances, order = offsets.square().sum(1).float().sort(stable=True)
    shifts = (offsets[:, 0] * points.shape[2] + offsets[:, 1])[order]

    densities, links = torch.zeros_like(tie_noise), torch.zeros_like(tie_noise, dtype=torch.int32)
    launch_kernel(_compute_densities, height, densities, points, shifts, distances)
    launch_kernel(_find_parents, height, links, points, shifts, distances, densities, tie_noise)
    return torch.from_numpy(_label_trees(links.numpy(), height, width))


@inline_function
def _compute_distances(points: NDArray, offset: int, shift: int, spatial_distance: float) -> Any:
    """Return the squared distances from the `LANE_COUNT` pixels at `offset` to those at `offset + shift`."""
    total, channel_stride = broadcast_scalar(spatial_distance, LANE_COUNT), points.shape[1] * points.shape[2]
    for start in range(offset, points.size, channel_stride):
        difference = load_vector(points, start + shift, LANE_COUNT) - load_vector(points, start, LANE_COUNT)
        total += difference * difference
    return total


@inline_function
def _get_vector_offsets(points: NDArray, y: int) -> range:
    """Return the flat offsets of the SIMD vectors of row `y` in a padded channel."""
    row_offset = (y + KERNEL_RADIUS) * points.shape[2]
    return range(row_offset + KERNEL_RADIUS, row_offset + points.shape[2] - KERNEL_RADIUS, LANE_COUNT)


@compile_kernel
def _compute_densities(
    start: int, stop: int, out: NDArray, points: NDArray, shifts: NDArray, distances: NDArray
) -> None:
    for y in range(start, stop):
        for offset in _get_vector_offsets(points, y):
            total = broadcast_scalar(np.float32(0), LANE_COUNT)
            # Summing the smallest terms first minimises the rounding error.
            for i in range(len(shifts) - 1, -1, -1):
                total += compute_exp2(
                    _compute_distances(points, offset, shifts[i], distances[i])
                    * (-0.5 / DENSITY_SIGMA**2 / LN2)
                )
            store_vector(out, offset, total)


@compile_kernel
def _find_parents(
    start: int,
    stop: int,
    out: NDArray,
    points: NDArray,
    shifts: NDArray,
    distances: NDArray,
    densities: NDArray,
    tie_noise: NDArray,
) -> None:
    """Write each pixel's flat offset to its parent, or zero for a root."""
    for y in range(start, stop):
        for offset in _get_vector_offsets(points, y):
            density = load_vector(densities, offset, LANE_COUNT)
            pixel_noise = load_vector(tie_noise, offset, LANE_COUNT)
            min_distance = broadcast_scalar(np.float32(MAX_LINK_LENGTH**2), LANE_COUNT)
            link = broadcast_scalar(np.int32(0), LANE_COUNT)
            for i in range(1, len(shifts)):
                if not pack_mask(min_distance > distances[i]):
                    break
                # Compare differences, since noise added to a density would be lost to rounding.
                neighbour_offset = offset + shifts[i]
                is_denser = load_vector(
                    densities, neighbour_offset, LANE_COUNT
                ) - density > pixel_noise - load_vector(tie_noise, neighbour_offset, LANE_COUNT)
                distance = _compute_distances(points, offset, shifts[i], distances[i])
                is_nearer = is_denser & (min_distance > distance)
                min_distance = select_lanes(is_nearer, distance, min_distance)
                link = select_lanes(is_nearer, shifts[i], link)
            store_vector(out, offset, link)


@compile_kernel
def _label_trees(links: NDArray, height: int, width: int) -> NDArray:
    """Assign ids to the roots in row-major order, and return each pixel's root id."""
    row_stride, shifts = links.shape[1], links.ravel()
    root_ids, ids, root_count = np.full(len(shifts), -1, np.int32), np.empty((height, width), np.int32), 0
    for y in range(height):
        row_offset = (y + KERNEL_RADIUS) * row_stride + KERNEL_RADIUS
        for offset in range(row_offset, row_offset + width):
            if not shifts[offset]:
                root_ids[offset], root_count = root_count, root_count + 1
    for y in range(height):
        for x in range(width):
            offset = ancestor = (y + KERNEL_RADIUS) * row_stride + KERNEL_RADIUS + x
            while root_ids[ancestor] < 0:
                ancestor += shifts[ancestor]
            while offset != ancestor:
                root_ids[offset], offset = root_ids[ancestor], offset + shifts[offset]
            ids[y, x] = root_ids[ancestor]
    return ids
