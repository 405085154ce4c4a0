"""Separable filters. With so few maps, `conv2d` on the CPU is many times slower than a plain loop."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.runtime.heap import allocate_tensor
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import broadcast_scalar, load_padded_vector, store_first_lanes
from jcas_torch.runtime.threads import MIN_PIXELS_PER_THREAD, launch_kernel

LANE_COUNT = 64


def apply_gaussian_blur(maps: Tensor, sigma: float) -> Tensor:
    """Smooth n×H×W float32 `maps` with a Gaussian of width `sigma`, using replicate padding."""
    kernel = make_gaussian_kernels(sigma, 1, maps.device)[:1]
    return apply_separable_filters(maps, kernel, kernel.shape[1] // 2)[:, 0, 0]


def compute_block_means(maps: Tensor, block_size: int, step: int | None = None) -> Tensor:
    """Average …×H×W `maps` over blocks, with replicate padding. `step` defaults to `block_size`."""
    step = step or block_size
    means = apply_separable_filters(
        maps.flatten(0, -3), _make_box_kernel(block_size, maps.device), (block_size - step) // 2, step
    )
    return means.view(*maps.shape[:-2], *means.shape[-2:])


def apply_separable_filters(
    maps: Tensor, kernels: Tensor, padding: int, step: int = 1, size: Sequence[int] = ()
) -> Tensor:
    """Filter n×H×W float32 `maps` vertically and horizontally by each pair of K×T `kernels`: n×K×K×h×w.

    Output i starts at pixel i·`step` − `padding`, and border pixels are replicated. By default, `size` has
    one output per `step` pixels.
    """
    size = size or [-(-length // step) for length in maps.shape[1:]]
    if not maps.is_cpu:
        return filter_by_convolution(maps, kernels, padding, step, size)
    out = allocate_tensor(len(maps), len(kernels), len(kernels), *size)
    grain_size = MIN_PIXELS_PER_THREAD // (maps.shape[2] * step * len(kernels))
    launch_kernel(_filter_rows, len(maps) * size[0], out, maps, kernels, padding, step, grain_size=grain_size)
    return out


def filter_by_convolution(
    maps: Tensor, kernels: Tensor, padding: int, step: int, size: Sequence[int]
) -> Tensor:
    """Implement `apply_separable_filters` with `conv2d`, for devices other than the CPU."""
    bottom_padding, right_padding = (
        max(0, (count - 1) * step + kernels.shape[1] - padding - length)
        for count, length in zip(size, maps.shape[1:], strict=True)
    )
    filtered = F.pad(maps[:, None], (padding, right_padding, padding, bottom_padding), mode="replicate")
    filtered = F.conv2d(filtered, kernels[:, None, :, None], stride=(step, 1)).flatten(0, 1)[:, None]
    filtered = F.conv2d(filtered, kernels[:, None, None], stride=(1, step))
    return filtered.unflatten(0, (len(maps), -1))[..., : size[0], : size[1]]


def upsample_bilinearly(maps: Tensor, factor: int, size: Sequence[int], out: Tensor | None = None) -> Tensor:
    """Enlarge n×h×w float32 `maps` by `factor`, and crop them to at most `size`. `out` must be contiguous."""
    height, width = map(min, size, (factor * length for length in maps.shape[1:]))
    if not maps.is_cpu:
        enlarged = F.interpolate(maps[None], scale_factor=factor, mode="bilinear")[0, :, :height, :width]
        return enlarged if out is None else out.copy_(enlarged)
    out = allocate_tensor(len(maps), height, width) if out is None else out
    grain_size = MIN_PIXELS_PER_THREAD // width
    launch_kernel(_upsample_rows, len(maps) * height, out, maps, factor, grain_size=grain_size)
    return out


@inline_function
def find_adjacent_cells(pixel: int, stride: int, cell_count: int) -> tuple[int, int, float]:
    """Return the indices of the two cells adjacent to `pixel`, and the second's interpolation weight."""
    cell, remainder = divmod(max(0, 2 * pixel + 1 - stride), 2 * stride)
    return cell, min(cell + 1, cell_count - 1), remainder / (2 * stride)


@lru_cache(64)
def make_gaussian_kernels(sigma: float, cell_size: int, device: torch.device) -> Tensor:
    """Return a Gaussian and its first two scale-normalised derivatives, centred on a cell: 3×T."""
    radius = math.ceil(2.5 * sigma)
    t = (torch.arange(2 * radius + cell_size) - (radius + (cell_size - 1) / 2)) / sigma
    gaussian = torch.softmax(-t.square() / 2, 0)
    kernels = torch.stack([gaussian, t * gaussian, (t.square() - t.square() @ gaussian) * gaussian])
    return kernels.to(device, torch.float32)


@lru_cache(64)
def _make_box_kernel(size: int, device: torch.device) -> Tensor:
    return torch.full((1, size), 1 / size).to(device, torch.float32)


@compile_kernel
def _upsample_rows(start: int, stop: int, out: NDArray, maps: NDArray, factor: int) -> None:
    """Compute output rows. One task is one row of one map."""
    (_, height, width), (_, row_count, column_count) = out.shape, maps.shape
    columns, weights = np.empty((2, width), np.uint32), np.empty(width, np.float32)
    for x in range(width):
        columns[0, x], columns[1, x], weights[x] = find_adjacent_cells(x, factor, column_count)
    # Input row r is widened once, into row r % 2 of this buffer.
    widened, last_widened_row = np.empty((2, width), np.float32), -1
    for task in range(start, stop):
        map_index, y = task // height, task % height
        above, below, fraction = find_adjacent_cells(y, factor, row_count)
        for row in range(max(above, last_widened_row + 1 - map_index * row_count), below + 1):
            cells, pixels, last_widened_row = (
                maps[map_index, row],
                widened[row % 2],
                map_index * row_count + row,
            )
            for x in range(width):
                pixels[x] = cells[columns[0, x]] + weights[x] * (cells[columns[1, x]] - cells[columns[0, x]])
        for x in range(0, width, LANE_COUNT):
            upper = load_padded_vector(widened, above % 2 * width + x, LANE_COUNT)
            lower = load_padded_vector(widened, below % 2 * width + x, LANE_COUNT)
            store_first_lanes(out, task * width + x, upper + fraction * (lower - upper), width - x)


@compile_kernel
def _filter_rows(
    start: int, stop: int, out: NDArray, maps: NDArray, kernels: NDArray, padding: int, step: int
) -> None:
    """Compute output rows. One task is one row of one map, for all `kernels`."""
    _, kernel_count, _, row_count, column_count = out.shape
    _, height, width = maps.shape
    tap_count = kernels.shape[1]
    # A row is deinterleaved into `step` phases, so that a tap reads adjacent values for adjacent outputs.
    phase_length = column_count + tap_count // step + LANE_COUNT
    row_buffer = np.empty(max(step * phase_length, padding + width + LANE_COUNT), np.float32)
    phases = np.empty(step * phase_length, np.float32) if step > 1 else row_buffer
    row_offsets, column_offsets = np.empty(tap_count, np.int64), np.empty(tap_count, np.int64)
    for tap in range(tap_count):
        column_offsets[tap] = tap % step * phase_length + tap // step

    for task in range(start, stop):
        map_index, y = task // row_count, task % row_count
        for tap in range(tap_count):
            row_offsets[tap] = (
                map_index * height + min(max(y * step + tap - padding, 0), height - 1)
            ) * width
        for i in range(kernel_count):
            _write_weighted_sum(row_buffer, padding, width, maps, row_offsets, kernels[i])
            _replicate_borders(row_buffer, padding, padding + width)
            if step == 2:  # The most common step. As a constant, it lets the compiler vectorise the loop.
                _deinterleave_row(phases, row_buffer, 2, phase_length)
            elif step > 1:
                _deinterleave_row(phases, row_buffer, step, phase_length)
            for j in range(kernel_count):
                row = ((map_index * kernel_count + i) * kernel_count + j) * row_count + y
                _write_weighted_sum(out, row * column_count, column_count, phases, column_offsets, kernels[j])


@inline_function
def _write_weighted_sum(
    out: NDArray, offset: int, count: int, values: NDArray, starts: NDArray, weights: NDArray
) -> None:
    """Write `count` elements at `out[offset]`: the weighted sum of the runs of `values` at `starts`."""
    for x in range(0, count, LANE_COUNT):
        total = broadcast_scalar(np.float32(0), LANE_COUNT)
        for tap in range(len(weights)):
            if weights[tap]:
                total += weights[tap] * load_padded_vector(values, starts[tap] + x, LANE_COUNT)
        store_first_lanes(out, offset + x, total, count - x)


@inline_function
def _replicate_borders(row_buffer: NDArray, start: int, stop: int) -> None:
    row_buffer[:start] = row_buffer[start]
    row_buffer[stop:] = row_buffer[stop - 1]


@inline_function
def _deinterleave_row(phases: NDArray, row_buffer: NDArray, step: int, phase_length: int) -> None:
    for phase in range(step):
        for x in range(phase_length):
            phases[np.uint64(phase * phase_length + x)] = row_buffer[np.uint64(x * step + phase)]
