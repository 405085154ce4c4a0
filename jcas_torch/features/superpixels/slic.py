"""SLIC superpixels: k-means on colour and position, with one centre per grid cell.

A pixel is assigned to a centre of the nine nearest cells. Connectivity is not enforced, so a superpixel may
have several components within those cells. It always runs on the CPU, like the graph that is built from it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.filters import apply_separable_filters
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.runtime.simd import (
    broadcast_scalar,
    load_padded_vector,
    load_vector,
    select_lanes,
    store_first_lanes,
)

SLIC_COMPACTNESS = 20.0
"""The Lab distance that has the same weight as a spatial distance of one superpixel width."""

SLIC_ITERATIONS = 4
SAMPLES_PER_AXIS = 4
"""The centres are fitted on about this many pixels along each axis of a cell."""

LANE_COUNT = 16


@dataclass(frozen=True)
class Slic:
    """`segment_slic` as a feature, which is cached by `size`."""

    size: int
    """The approximate width of a superpixel, in pixels."""

    def __call__(self, features: ImageFeatures) -> Tensor:
        return segment_slic(features.lab_on_cpu, min(self.size, max(features.size)))


@use_full_precision()
def segment_slic(colours: Tensor, size: int) -> Tensor:
    """Return the ids of superpixels about `size` pixels wide in a C×H×W Lab image: H×W int32 on the CPU."""
    _, height, width = colours.shape
    row_count, column_count = math.ceil(height / size), math.ceil(width / size)
    padding_y, padding_x = row_count * size - height, column_count * size - width
    top, left = padding_y // 2, padding_x // 2
    # The blur consumes one more pixel on each side. Without it, texture would make the boundaries jagged.
    padding = (left + 1, padding_x - left + 1, top + 1, padding_y - top + 1)
    padded = (
        _apply_binomial_blur(F.pad(colours.float(), padding, mode="replicate")).cpu().contiguous().numpy()
    )

    step = max(1, size // SAMPLES_PER_AXIS)
    sampled_offsets, all_offsets = np.arange(step // 2, size, step), np.arange(size)
    sample = padded if step == 1 else _sample_cells(padded, size, sampled_offsets)
    centres = np.zeros((row_count * column_count, len(padded) + 2), np.float32)
    # The first pass assigns each pixel to its own cell.
    for radius in 0, *[1] * SLIC_ITERATIONS:
        sample_ids = _assign_pixels(sample, centres, size, sampled_offsets, radius)
        _update_centres(centres, sample_ids, sample, size, sampled_offsets)
    ids = _assign_pixels(padded, centres, size, all_offsets, 1)

    flat_ids = torch.from_numpy(ids[top : top + height, left : left + width]).flatten()
    if not (is_used := flat_ids.bincount() > 0).all():
        flat_ids = (is_used.cumsum(0, dtype=torch.int32) - 1).index_select(0, flat_ids)
    return flat_ids.view(height, width)


def _apply_binomial_blur(images: Tensor) -> Tensor:
    """Apply the 3×3 binomial filter, which drops the outermost pixels."""
    size = [length - 2 for length in images.shape[1:]]
    return apply_separable_filters(images, images.new_tensor([[0.25, 0.5, 0.25]]), 0, size=size)[:, 0, 0]


def _sample_cells(colours: NDArray, size: int, offsets: NDArray) -> NDArray:
    """Return the pixels of C×H×W `colours` at `offsets` along both axes of each cell."""
    for axis in 1, 2:
        colours = colours.take((np.arange(0, colours.shape[axis], size)[:, None] + offsets).ravel(), axis)
    return colours


@inline_function
def _compute_positions(length: int, size: int, offsets: NDArray) -> NDArray:
    """Return the coordinates, in Lab units, of the `length` pixels along one axis of a sample."""
    positions = np.empty(length, np.float32)
    for i in range(length):
        positions[i] = SLIC_COMPACTNESS / size * (i // len(offsets) * size + offsets[i % len(offsets)])
    return positions


@compile_kernel
def _assign_pixels(colours: NDArray, centres: NDArray, size: int, offsets: NDArray, radius: int) -> NDArray:
    """Return each pixel's nearest centre within `radius` ≤ 1 cells.

    `colours` holds the pixels at `offsets` in each cell. A centre is its colour channels, then y and x.
    """
    (channel_count, height, width), cell_size = colours.shape, len(offsets)
    row_count, column_count, dimension_count = height // cell_size, width // cell_size, channel_count + 2
    ys, xs = _compute_positions(height, size, offsets), _compute_positions(width, size, offsets)
    # Three rows of centres, each repeated for the pixels of its cell, so that a vector of adjacent pixels
    # loads its candidates at once. The columns outside the image are infinitely distant.
    buffer_width = width + 2 * cell_size + LANE_COUNT
    candidates = np.full((3, dimension_count, buffer_width), np.inf, np.float32)
    columns, ids = np.empty(buffer_width, np.int32), np.empty((height, width), np.int32)
    for x in range(width):
        columns[x] = x // cell_size
    next_row = 0
    for y in range(height):
        first_row, last_row = max(0, y // cell_size - radius), min(row_count - 1, y // cell_size + radius)
        while next_row <= last_row:
            for d in range(dimension_count):
                for x in range(width):
                    cell = np.uint64(next_row * column_count + columns[x])
                    candidates[next_row % 3, d, np.uint64(cell_size + x)] = centres[cell, d]
            next_row += 1
        for x in range(0, width, LANE_COUNT):
            min_distance = broadcast_scalar(np.float32(np.inf), LANE_COUNT)
            cell_offset = broadcast_scalar(np.int32(y // cell_size * column_count), LANE_COUNT)
            x_positions = load_padded_vector(xs, x, LANE_COUNT)
            for row in range(first_row, last_row + 1):
                for shift in range(-radius, radius + 1):
                    start = row % 3 * dimension_count * buffer_width + (1 + shift) * cell_size + x
                    distance = broadcast_scalar(np.float32(0), LANE_COUNT)
                    for d in range(channel_count):
                        values = load_padded_vector(colours, (d * height + y) * width + x, LANE_COUNT)
                        difference = values - load_vector(candidates, start, LANE_COUNT)
                        distance, start = distance + difference * difference, start + buffer_width
                    dy = ys[y] - load_vector(candidates, start, LANE_COUNT)
                    dx = x_positions - load_vector(candidates, start + buffer_width, LANE_COUNT)
                    distance = distance + dy * dy + dx * dx
                    is_nearer = min_distance > distance
                    cell_offset = select_lanes(is_nearer, row * column_count + shift, cell_offset)
                    min_distance = select_lanes(is_nearer, distance, min_distance)
            store_first_lanes(
                ids, y * width + x, cell_offset + load_vector(columns, x, LANE_COUNT), width - x
            )
    return ids


@compile_kernel
def _update_centres(centres: NDArray, ids: NDArray, colours: NDArray, size: int, offsets: NDArray) -> None:
    """Move each of `centres` to the mean of the pixels that `ids` assigns to it, if there are any."""
    channel_count, height, width = colours.shape
    ys, xs = _compute_positions(height, size, offsets), _compute_positions(width, size, offsets)
    sums = np.zeros((len(centres), channel_count + 3))
    for y in range(height):
        for x in range(width):
            index = np.uint32(ids[y, x])  # Unsigned indices spare Numba's check for negative ones.
            for d in range(channel_count):
                sums[index, d] += colours[d, y, x]
            sums[index, channel_count] += ys[y]
            sums[index, channel_count + 1] += xs[x]
            sums[index, channel_count + 2] += 1
    for centre in range(len(centres)):
        for d in range(channel_count + 2 if sums[centre, -1] else 0):
            centres[centre, d] = sums[centre, d] / sums[centre, -1]
