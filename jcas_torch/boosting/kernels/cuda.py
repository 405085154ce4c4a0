"""The Triton kernels. Integral images are int32 and unpadded, with one row of all cells per channel."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from jcas_torch.boosting.kernels.backend import BIN_COUNT, LANE_COUNT, WordChannels, WordMaps
from jcas_torch.boosting.split import select_learner

__all__ = ["add_votes", "compute_bins", "compute_histograms", "select_learner"]

SUPPORTS_CUDA_GRAPH = True

MAX_INTEGRAL_ELEMENTS = 1 << 27
"""The maximum number of integral image elements held at a time."""

SAMPLES_PER_STEP = 32
"""The number of samples that a program processes per step."""

TARGET_PROGRAM_COUNT = 512
"""The approximate number of programs per histogram launch: a few for each multiprocessor."""

LEARNERS_PER_STEP = 32
"""The number of learners whose votes are summed in one matrix product."""


def _use_argument_device[T](function: Callable[..., T]) -> Callable[..., T]:
    """Wrap `function` to run on the GPU of its last argument, since Triton launches on the current GPU."""

    @wraps(function)
    def call_on_device(*arguments: Any, **options: Any) -> T:
        with torch.cuda.device_of(arguments[-1]):
            return function(*arguments, **options)

    return call_on_device


@_use_argument_device
def compute_bins(
    maps: WordMaps,
    channels: WordChannels,
    cells: Tensor,
    banks: Tensor,
    boxes: Tensor,
    thresholds: Tensor,
    max_integral_elements: int = MAX_INTEGRAL_ELEMENTS,
) -> Tensor:
    bins = maps.words.new_empty(*boxes.shape[:2], len(cells), LANE_COUNT)
    chunk_size = max(1, max_integral_elements // (LANE_COUNT * len(maps.image_indices)))
    for bank_offset in range(0, len(banks), chunk_size):
        chunk_banks = banks[bank_offset : bank_offset + chunk_size]
        integral_arguments = (
            _compute_integrals(maps, channels, chunk_banks.flatten()),
            len(maps.image_indices),
            maps.image_indices,
            maps.layout,
        )
        sample_arguments = (
            cells.contiguous(),
            len(cells),
            boxes.contiguous(),
            thresholds.contiguous(),
            bank_offset,
            len(banks),
        )
        grid = triton.cdiv(len(cells), SAMPLES_PER_STEP), len(boxes), len(chunk_banks)
        _compute_bins_kernel[grid](
            bins, *integral_arguments, *sample_arguments, SAMPLES_PER_STEP, LANE_COUNT, BIN_COUNT
        )
    return bins


@_use_argument_device
def compute_histograms(bins: Tensor, values: Tensor, group_bounds: Tensor) -> Tensor:
    (tile_count, sample_count, _), group_count, value_count = bins.shape, len(group_bounds) - 1, len(values)
    block_width = min(32, _pad_block_size(value_count))
    slab_count = triton.cdiv(value_count, block_width)
    partition_count = max(
        1,
        min(
            TARGET_PROGRAM_COUNT // (tile_count * group_count * slab_count),
            sample_count // (4 * SAMPLES_PER_STEP),
        ),
    )
    # Partial sums are reduced afterwards: atomic adds on so few bins would contend and be nondeterministic.
    sums = values.new_empty(partition_count, group_count, tile_count * LANE_COUNT, BIN_COUNT, value_count)
    _compute_histograms_kernel[group_count * partition_count, tile_count, slab_count](
        sums,
        bins.contiguous(),
        values.contiguous(),
        group_bounds,
        sample_count,
        value_count,
        group_count,
        SAMPLES_PER_STEP,
        LANE_COUNT,
        BIN_COUNT,
        block_width,
        _select_dot_precision(values.device),
    )
    return sums.sum(0).transpose(1, 3)


@_use_argument_device
def add_votes(
    scores: Tensor,
    maps: WordMaps,
    channels: WordChannels,
    features: Tensor,
    thresholds: Tensor,
    votes: Tensor,
    gates: Tensor,
    max_integral_elements: int = MAX_INTEGRAL_ELEMENTS,
) -> None:
    num_classes, cell_count = scores.shape
    used_channels, integral_indices = features[:, 0].unique(return_inverse=True)
    chunk_size = max(1, max_integral_elements // cell_count)
    for start in range(0, len(used_channels), chunk_size):
        learner_indices = (integral_indices // chunk_size == start // chunk_size).nonzero()[:, 0]
        integral_arguments = (
            _compute_integrals(maps, channels, used_channels[start : start + chunk_size]),
            cell_count,
            maps.image_indices,
            maps.layout,
        )
        learners = (
            integral_indices[learner_indices] - start,
            features[learner_indices, 1:],
            thresholds[learner_indices],
            votes[learner_indices],
            gates[:, learner_indices],
        )
        _add_votes_kernel[(triton.cdiv(cell_count, SAMPLES_PER_STEP),)](
            scores,
            *integral_arguments,
            *(tensor.contiguous() for tensor in learners),
            len(learner_indices),
            num_classes,
            SAMPLES_PER_STEP,
            LEARNERS_PER_STEP,
            _pad_block_size(num_classes),
            _select_dot_precision(scores.device),
        )


@cache
def _select_dot_precision(device: torch.device) -> str:
    """Return the `input_precision` of `tl.dot` for `device`.

    Triton's default, TF32, truncates mantissas to 10 bits, which biases sums by up to 1e-3. `tf32x3` keeps
    single precision, but requires an NVIDIA GPU of the Ampere generation or later.
    """
    nvidia = device.type == "cuda" and torch.version.hip is None
    return "tf32x3" if nvidia and torch.cuda.get_device_capability(device) >= (8, 0) else "ieee"


def _pad_block_size(size: int) -> int:
    """Return the smallest valid `tl.dot` dimension that is at least `size`."""
    return max(16, triton.next_power_of_2(size))


def _compute_integrals(maps: WordMaps, channels: WordChannels, channel_indices: Tensor) -> Tensor:
    integrals = maps.image_indices.new_empty(len(channel_indices), len(maps.image_indices))
    _compute_integrals_kernel[len(maps.layout), len(channel_indices)](
        integrals,
        len(maps.image_indices),
        maps.words,
        maps.layout,
        channels.kind[channel_indices],
        channels.members[channel_indices],
        _pad_block_size(maps.max_width),
        channels.members.shape[1],
    )
    return integrals


@triton.jit
def _compute_integrals_kernel(
    integrals: tl.tensor,
    cell_count: tl.tensor,
    words: tl.tensor,
    layout: tl.tensor,
    kinds: tl.tensor,
    members: tl.tensor,
    BLOCK_WIDTH: tl.constexpr,
    WORD_COUNT: tl.constexpr,
) -> None:
    image_index, integral_index = tl.program_id(0), tl.program_id(1).to(tl.int64)
    cell_offset, height, width = _load_image_layout(layout, image_index)
    x = tl.arange(0, BLOCK_WIDTH)
    source = words + tl.load(kinds + integral_index) * cell_count + cell_offset + x
    target = integrals + integral_index * cell_count + cell_offset + x
    column_sums = tl.zeros([BLOCK_WIDTH], tl.int32)
    for y in range(height):
        word = tl.load(source + y * width, x < width, 0).to(tl.int32)
        column_sums += tl.load(members + integral_index * WORD_COUNT + word).to(tl.int32)
        tl.store(target + y * width, tl.cumsum(column_sums, 0), x < width)


@triton.jit
def _load_image_layout(layout: tl.tensor, image_index: tl.tensor) -> tuple:
    row = layout + 3 * image_index
    return tl.load(row), tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)


@triton.jit
def _load_corner(
    integral: tl.tensor, y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Return the count above row `y` and left of column `x`."""
    y, x = tl.minimum(y, height) - 1, tl.minimum(x, width) - 1
    return tl.load(integral + y * width + x, (y >= 0) & (x >= 0), 0)


@triton.jit
def _compute_box_counts(
    integrals: tl.tensor, image_indices: tl.tensor, layout: tl.tensor, cell: tl.tensor, box: tl.tensor
) -> tl.tensor:
    """Return box counts for a column vector of cells and a row vector of integral image and box pointers."""
    cell_offset, height, width = _load_image_layout(layout, tl.load(image_indices + cell))
    y, x = (cell - cell_offset).to(tl.int32) // width, (cell - cell_offset).to(tl.int32) % width
    top, left = y + tl.load(box).to(tl.int32), x + tl.load(box + 1).to(tl.int32)
    bottom, right = y + tl.load(box + 2).to(tl.int32), x + tl.load(box + 3).to(tl.int32)
    integral = integrals + cell_offset
    return (
        _load_corner(integral, bottom, right, height, width)
        - _load_corner(integral, top, right, height, width)
        - _load_corner(integral, bottom, left, height, width)
        + _load_corner(integral, top, left, height, width)
    )


@triton.jit
def _compute_bins_kernel(
    bins: tl.tensor,
    integrals: tl.tensor,
    cell_count: tl.tensor,
    image_indices: tl.tensor,
    layout: tl.tensor,
    cells: tl.tensor,
    sample_count: tl.tensor,
    boxes: tl.tensor,
    thresholds: tl.tensor,
    bank_offset: tl.tensor,
    bank_count: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    BIN_COUNT: tl.constexpr,
) -> None:
    sample = (tl.program_id(0) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES))[:, None]
    bank, lane = tl.program_id(2), tl.arange(0, LANE_COUNT).to(tl.int64)[None, :]
    box = tl.program_id(1).to(tl.int64) * bank_count + bank_offset + bank
    cell = tl.load(cells + sample, sample < sample_count, 0)
    counts = _compute_box_counts(
        integrals + (bank * LANE_COUNT + lane) * cell_count,
        image_indices,
        layout,
        cell,
        boxes + 4 * box + 0 * lane,
    )
    bin_index = tl.zeros([BLOCK_SAMPLES, LANE_COUNT], tl.int32)
    for threshold_index in tl.static_range(BIN_COUNT - 1):
        bin_index += (counts > tl.load(thresholds + box * (BIN_COUNT - 1) + threshold_index).to(tl.int32)).to(
            tl.int32
        )
    tl.store(
        bins + (box * sample_count + sample) * LANE_COUNT + lane,
        bin_index.to(tl.uint8),
        sample < sample_count,
    )


@triton.jit
def _compute_histograms_kernel(
    sums: tl.tensor,
    bins: tl.tensor,
    values: tl.tensor,
    group_bounds: tl.tensor,
    sample_count: tl.tensor,
    value_count: tl.tensor,
    group_count: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    LANE_COUNT: tl.constexpr,
    BIN_COUNT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
) -> None:
    """Compute histograms as the product of the (feature, bin) × sample one-hot matrix and `values`."""
    group = tl.program_id(0) % group_count
    partition = tl.program_id(0) // group_count
    partition_count = tl.num_programs(0) // group_count
    tile = tl.program_id(1).to(tl.int64)
    feature_bin = tl.arange(0, LANE_COUNT * BIN_COUNT)[:, None]
    column = (tl.program_id(2) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)).to(tl.int64)[None, :]
    start, stop = tl.load(group_bounds + group).to(tl.int32), tl.load(group_bounds + group + 1).to(tl.int32)
    block_sums = tl.zeros([LANE_COUNT * BIN_COUNT, BLOCK_WIDTH], tl.float32)
    for block_start in range(start + partition * BLOCK_SAMPLES, stop, partition_count * BLOCK_SAMPLES):
        sample = block_start + tl.arange(0, BLOCK_SAMPLES)
        bin_index = tl.load(
            bins + (tile * sample_count + sample[None, :]) * LANE_COUNT + feature_bin // BIN_COUNT,
            sample[None, :] < stop,
            0,
        )
        value = tl.load(
            values + column * sample_count + sample[:, None],
            (sample[:, None] < stop) & (column < value_count),
            0.0,
        )
        block_sums = tl.dot(
            (bin_index == feature_bin % BIN_COUNT).to(tl.float32),
            value,
            block_sums,
            input_precision=DOT_PRECISION,
        )
    row = (tl.program_id(0) * tl.num_programs(1) + tile) * (LANE_COUNT * BIN_COUNT) + feature_bin
    tl.store(sums + row * value_count + column, block_sums, column < value_count)


@triton.jit
def _add_votes_kernel(
    scores: tl.tensor,
    integrals: tl.tensor,
    cell_count: tl.tensor,
    image_indices: tl.tensor,
    layout: tl.tensor,
    integral_indices: tl.tensor,
    boxes: tl.tensor,
    thresholds: tl.tensor,
    votes: tl.tensor,
    gates: tl.tensor,
    learner_count: tl.tensor,
    num_classes: tl.tensor,
    BLOCK_SAMPLES: tl.constexpr,
    BLOCK_LEARNERS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
) -> None:
    position = (tl.program_id(0) * BLOCK_SAMPLES + tl.arange(0, BLOCK_SAMPLES))[:, None]
    cell, label = tl.minimum(position, cell_count - 1), tl.arange(0, BLOCK_WIDTH).to(tl.int64)[None, :]
    cell_gates = gates + tl.load(image_indices + cell) * learner_count
    score = tl.zeros([BLOCK_SAMPLES, BLOCK_WIDTH], tl.float32)
    for block_start in range(0, learner_count, BLOCK_LEARNERS):
        unclamped_learner = block_start + tl.arange(0, BLOCK_LEARNERS)
        learner = tl.minimum(unclamped_learner, learner_count - 1)[None, :]
        counts = _compute_box_counts(
            integrals + tl.load(integral_indices + learner) * cell_count,
            image_indices,
            layout,
            cell,
            boxes + 4 * learner,
        )
        gated_tests = tl.where(counts > tl.load(thresholds + learner), tl.load(cell_gates + learner), 0.0)
        vote = tl.load(
            votes + unclamped_learner[:, None] * num_classes + label,
            (unclamped_learner[:, None] < learner_count) & (label < num_classes),
            0.0,
        )
        score = tl.dot(gated_tests, vote, score, input_precision=DOT_PRECISION)
    target = scores + label * cell_count + position
    in_bounds = (position < cell_count) & (label < num_classes)
    tl.store(target, tl.load(target, in_bounds) + score, in_bounds)
