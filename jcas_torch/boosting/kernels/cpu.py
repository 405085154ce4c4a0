"""The Numba kernels. Each sum runs on one thread in a fixed order, so the thread count has no effect."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.boosting.kernels.backend import BIN_COUNT, LANE_COUNT, WordChannels, WordMaps
from jcas_torch.boosting.kernels.cpu_split import select_learner
from jcas_torch.boosting.kernels.cpu_votes import add_votes
from jcas_torch.runtime.heap import allocate_tensor
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import (
    ACCUMULATOR_LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_lanes,
    store_first_lanes,
    store_vector,
)
from jcas_torch.runtime.threads import launch_kernel

__all__ = ["add_votes", "compute_bins", "compute_histograms", "select_learner"]

SUPPORTS_CUDA_GRAPH = False

MAX_SLAB_WIDTH, SLAB_WIDTH_STEP = 24 if ACCUMULATOR_LANE_COUNT == 16 else 16, 8
"""A slab is the value rows summed at a time: whole vector registers, whose bins fit in the L1 cache."""

SAMPLES_PER_BLOCK, COUNTS_PER_VECTOR = 256, 4 * LANE_COUNT
"""A box is counted at `SAMPLES_PER_BLOCK` samples, then binned `COUNTS_PER_VECTOR` counts at a time."""

SAMPLES_PER_CHUNK = 8192
"""The number of samples per partial sum. One long sum in single precision would lose accuracy."""


def compute_bins(
    maps: WordMaps, channels: WordChannels, cells: Tensor, banks: Tensor, boxes: Tensor, thresholds: Tensor
) -> Tensor:
    bins = allocate_tensor(*boxes.shape[:2], len(cells), LANE_COUNT, dtype=torch.uint8)
    image_indices, cell_counts = maps.image_indices[cells].unique_consecutive(return_counts=True)
    image_groups = torch.column_stack(
        [maps.layout[image_indices], cell_counts.cumsum(0) - cell_counts, cell_counts]
    )
    tables = channels.members[banks].mT.to(torch.uint16)
    kinds = channels.kind[banks[:, 0]]
    inputs = maps.words, image_groups, cells, kinds, tables, boxes, thresholds.to(torch.uint16)
    launch_kernel(_compute_bins_kernel, len(image_groups) * len(kinds), bins, *inputs)
    return bins


def compute_histograms(bins: Tensor, values: Tensor, group_bounds: Tensor) -> Tensor:
    sums = torch.empty(len(group_bounds) - 1, len(values), BIN_COUNT, len(bins) * LANE_COUNT)
    slab_count = -(-len(values) // MAX_SLAB_WIDTH)
    slab_width = SLAB_WIDTH_STEP * -(-len(values) // (SLAB_WIDTH_STEP * slab_count))
    slabs = torch.empty(slab_count, values.shape[1], slab_width)
    launch_kernel(_transpose_values, -(-values.shape[1] // SAMPLES_PER_CHUNK), slabs, values)
    launch_kernel(
        _make_histogram_kernel(slab_width),
        len(bins),
        sums,
        bins,
        slabs,
        group_bounds,
        torch.empty(len(bins), BIN_COUNT, LANE_COUNT, slab_width),
    )
    return sums


@compile_kernel
def _compute_bins_kernel(
    start: int,
    stop: int,
    bins: NDArray,
    words: NDArray,
    image_groups: NDArray,
    cells: NDArray,
    kinds: NDArray,
    tables: NDArray,
    boxes: NDArray,
    thresholds: NDArray,
) -> None:
    for task in range(start, stop):
        bank, group_index = divmod(task, len(image_groups))
        cell_offset, height, width, sample_offset, sample_count = image_groups[group_index]
        integral = _compute_bank_integral(words[kinds[bank], cell_offset:], tables[bank], height, width)
        rows, columns = _compute_coordinates(
            cells[sample_offset : sample_offset + sample_count], cell_offset, width
        )
        for box in range(len(boxes)):
            _bin_box_counts(
                bins[box, bank, sample_offset:],
                integral,
                rows,
                columns,
                boxes[box, bank],
                thresholds[box, bank],
            )


@inline_function
def _compute_coordinates(cells: NDArray, cell_offset: int, width: int) -> tuple[NDArray, NDArray]:
    rows, columns, inverse_width = np.empty(len(cells), np.int64), np.empty(len(cells), np.int64), 1 / width
    for i in range(len(cells)):
        # Integer division is many times slower.
        rows[i] = int((cells[i] - cell_offset + 0.5) * inverse_width)
        columns[i] = cells[i] - cell_offset - rows[i] * width
    return rows, columns


@inline_function
def _compute_bank_integral(words: NDArray, table: NDArray, height: int, width: int) -> NDArray:
    """Return the integral images of a bank's channels, interleaved so that one load reads a corner of all."""
    integral = np.empty((height + 1, width + 1, LANE_COUNT), np.uint16)
    row_stride, zero = (width + 1) * LANE_COUNT, broadcast_scalar(np.uint16(0), LANE_COUNT)
    for x in range(width + 1):
        store_vector(integral, x * LANE_COUNT, zero)
    for y in range(height):
        row_sum, row_words = zero, words[y * width :]
        store_vector(integral, (y + 1) * row_stride, row_sum)
        for x in range(width):
            row_sum = row_sum + load_vector(table, row_words[x] * LANE_COUNT, LANE_COUNT)
            above_offset = y * row_stride + (x + 1) * LANE_COUNT
            store_vector(
                integral, above_offset + row_stride, row_sum + load_vector(integral, above_offset, LANE_COUNT)
            )
    return integral


@inline_function
def _bin_box_counts(
    bins: NDArray, integral: NDArray, rows: NDArray, columns: NDArray, box: NDArray, thresholds: NDArray
) -> None:
    height, width = integral.shape[0] - 1, integral.shape[1] - 1
    row_stride = (width + 1) * LANE_COUNT
    top, left, bottom, right = box
    counts = np.empty((SAMPLES_PER_BLOCK, LANE_COUNT), np.uint16)
    for block_start in range(0, len(rows), SAMPLES_PER_BLOCK):
        block_size = min(SAMPLES_PER_BLOCK, len(rows) - block_start)
        for i in range(block_size):
            y, x = rows[np.uint64(block_start + i)], columns[np.uint64(block_start + i)]
            y0, y1 = min(max(y + top, 0), height) * row_stride, min(max(y + bottom, 0), height) * row_stride
            x0, x1 = min(max(x + left, 0), width) * LANE_COUNT, min(max(x + right, 0), width) * LANE_COUNT
            count = load_vector(integral, y1 + x1, LANE_COUNT) - load_vector(integral, y1 + x0, LANE_COUNT)
            store_vector(
                counts,
                i * LANE_COUNT,
                count
                - load_vector(integral, y0 + x1, LANE_COUNT)
                + load_vector(integral, y0 + x0, LANE_COUNT),
            )
        for offset in range(0, block_size * LANE_COUNT, COUNTS_PER_VECTOR):
            count_vector = load_vector(counts, offset, COUNTS_PER_VECTOR)
            bin_index = broadcast_scalar(np.uint8(0), COUNTS_PER_VECTOR)
            for threshold_index in range(BIN_COUNT - 1):
                bin_index = select_lanes(
                    count_vector > thresholds[threshold_index], threshold_index + 1, bin_index
                )
            store_first_lanes(
                bins, block_start * LANE_COUNT + offset, bin_index, block_size * LANE_COUNT - offset
            )


@compile_kernel
def _transpose_values(start: int, stop: int, slabs: NDArray, values: NDArray) -> None:
    """Copy chunks `start` to `stop` of the D×n `values` into the slabs×n×width `slabs`, padded with zeros.

    It copies 128 samples at a time, so that the source and the destination stay in cache.
    """
    slab_width = slabs.shape[2]
    for block_start in range(start * SAMPLES_PER_CHUNK, min(stop * SAMPLES_PER_CHUNK, values.shape[1]), 128):
        for slab in range(len(slabs)):
            block = slabs[slab, block_start : block_start + 128]
            for offset in range(0, block.size, SLAB_WIDTH_STEP):
                store_vector(block, offset, broadcast_scalar(np.float32(0), SLAB_WIDTH_STEP))
            for d in range(min(slab_width, len(values) - slab * slab_width)):
                value_row = values[slab * slab_width + d, block_start:]
                for i in range(len(block)):
                    block[i, d] = value_row[i]


@cache
def _make_histogram_kernel(slab_width: int) -> Any:
    """Return the kernel that fills tiles `start` to `stop` of `sums`. A vector's width must be a constant."""

    def compute_tile_histograms(
        start: int,
        stop: int,
        sums: NDArray,
        bins: NDArray,
        slabs: NDArray,
        group_bounds: NDArray,
        blocks: NDArray,
    ) -> None:
        for task in range(start * len(sums) * len(slabs), stop * len(sums) * len(slabs)):
            tile, group, slab = (
                task // len(slabs) // len(sums),
                task // len(slabs) % len(sums),
                task % len(slabs),
            )
            tile_bins, slab_values, block = bins[tile].ravel(), slabs[slab], blocks[tile]
            group_start, group_stop = group_bounds[group], group_bounds[group + 1]
            for chunk_start in range(group_start, max(group_start + 1, group_stop), SAMPLES_PER_CHUNK):
                for offset in range(0, block.size, slab_width):
                    store_vector(block, offset, broadcast_scalar(np.float32(0), slab_width))
                for i in range(chunk_start, min(chunk_start + SAMPLES_PER_CHUNK, group_stop)):
                    values = load_vector(slab_values, i * slab_width, slab_width)
                    for lane in range(LANE_COUNT):
                        offset = (
                            tile_bins[np.uint64(i * LANE_COUNT + lane)] * LANE_COUNT + lane
                        ) * slab_width
                        store_vector(block, offset, load_vector(block, offset, slab_width) + values)
                _add_block(sums[group, slab * slab_width :], tile, block, chunk_start > group_start)

    # Each width has its own cache files, so that concurrent processes do not update one index.
    compute_tile_histograms.__qualname__ = f"compute_tile_histograms_{slab_width}"
    return compile_kernel(compute_tile_histograms)


@inline_function
def _add_block(sums: NDArray, tile: int, block: NDArray, accumulate: bool) -> None:
    """Write or `accumulate` the BIN_COUNT×LANE_COUNT×width `block` in a tile of D×BIN_COUNT×F `sums`."""
    for d in range(min(len(sums), block.shape[2])):
        for bin_index in range(BIN_COUNT):
            feature_sums = sums[d, bin_index, tile * LANE_COUNT :]
            for lane in range(LANE_COUNT):
                feature_sums[lane] = block[bin_index, lane, d] + (
                    feature_sums[lane] if accumulate else np.float32(0)
                )
