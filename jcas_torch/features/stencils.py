"""Non-linear functions of a pixel's 3×3 neighbourhood. Each formula serves a CPU kernel and torch."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.runtime.heap import allocate_tensor
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import load_padded_vector, store_first_lanes
from jcas_torch.runtime.simd_math import VectorOrTensor
from jcas_torch.runtime.threads import MIN_PIXELS_PER_THREAD, launch_kernel

LANE_COUNT = 16

Neighbourhood = tuple[VectorOrTensor, ...]
"""The nine values around each pixel, in row-major order."""


def compute_local_shape(maps: Tensor, sigma: float, out: Tensor | None = None) -> Tensor:
    """Return 3×n×H×W: the gradient magnitude, and the larger and the smaller principal curvature.

    The n×H×W `maps` have been smoothed by `sigma`, which normalises the results for scale. `out` must be
    contiguous.
    """
    out = _allocate_outputs(3, maps) if out is None else out
    return _apply_stencil(_evaluate_local_shape, _write_local_shape, out, maps, float(sigma))


def compute_doubled_gradients(maps: Tensor) -> Tensor:
    """Return 2×n×H×W gradients of n×H×W `maps` with their angles doubled, so that opposite ones add up."""
    return _apply_stencil(_double_gradient, _write_doubled_gradients, _allocate_outputs(2, maps), maps)


@inline_function
def _evaluate_local_shape(neighbourhood: Neighbourhood, sigma: float) -> tuple[VectorOrTensor, ...]:
    up_left, up, up_right, left, centre, right, down_left, down, down_right = neighbourhood
    vertical, horizontal = up + down, left + right
    diagonal = 0.5 * (down_right + up_left - down_left - up_right)
    mean_curvature = sigma * sigma / 2 * (vertical + horizontal - 4 * centre)
    half_difference = sigma * sigma / 2 * (vertical - horizontal).hypot(diagonal)
    gradient_magnitude = sigma / 2 * (down - up).hypot(right - left)
    return gradient_magnitude, mean_curvature + half_difference, mean_curvature - half_difference


@inline_function
def _double_gradient(neighbourhood: Neighbourhood) -> tuple[VectorOrTensor, ...]:
    _, up, _, left, _, right, _, down, _ = neighbourhood
    dy, dx = down - up, right - left
    inverse_magnitude = 1 / (dy.hypot(dx) + 1e-6)
    return (dx - dy) * inverse_magnitude * (dx + dy), 2 * dx * inverse_magnitude * dy


def _allocate_outputs(output_count: int, maps: Tensor) -> Tensor:
    shape = output_count, *maps.shape
    return allocate_tensor(*shape) if maps.is_cpu else maps.new_empty(shape)


def _apply_stencil(
    formula: Callable[..., Any], kernel: Any, out: Tensor, maps: Tensor, *parameters: float
) -> Tensor:
    """Fill K×n×H×W `out` by `kernel` on the CPU, and by its `formula` elsewhere. Borders are replicated."""
    (map_count, height, width), padded = maps.shape, F.pad(maps, [1] * 4, mode="replicate")
    if not maps.is_cpu:
        neighbourhood = tuple(padded[:, y : y + height, x : x + width] for y in range(3) for x in range(3))
        return out.copy_(torch.stack(formula(neighbourhood, *parameters)))
    grain_size = MIN_PIXELS_PER_THREAD // width
    launch_kernel(kernel, map_count * height, out, padded, *parameters, grain_size=grain_size)
    return out


@compile_kernel
def _write_local_shape(start: int, stop: int, out: NDArray, padded: NDArray, sigma: float) -> None:
    for row in range(start, stop):
        for x in range(0, out.shape[3], LANE_COUNT):
            _store_outputs(out, row, x, _evaluate_local_shape(_load_neighbourhood(padded, row, x), sigma))


@compile_kernel
def _write_doubled_gradients(start: int, stop: int, out: NDArray, padded: NDArray) -> None:
    for row in range(start, stop):
        for x in range(0, out.shape[3], LANE_COUNT):
            _store_outputs(out, row, x, _double_gradient(_load_neighbourhood(padded, row, x)))


@inline_function
def _load_neighbourhood(padded: NDArray, row: int, x: int) -> Neighbourhood:
    """Load the neighbourhoods from column `x` on. `row` counts the unpadded rows of all maps."""
    _, height, width = padded.shape
    offset = (row + row // (height - 2) * 2) * width + x
    return (
        _load_triple(padded, offset)
        + _load_triple(padded, offset + width)
        + _load_triple(padded, offset + 2 * width)
    )


@inline_function
def _load_triple(values: NDArray, offset: int) -> tuple[VectorOrTensor, ...]:
    return (
        load_padded_vector(values, offset, LANE_COUNT),
        load_padded_vector(values, offset + 1, LANE_COUNT),
        load_padded_vector(values, offset + 2, LANE_COUNT),
    )


@inline_function
def _store_outputs(out: NDArray, row: int, x: int, outputs: tuple[VectorOrTensor, ...]) -> None:
    _, map_count, height, width = out.shape
    for index in range(len(outputs)):
        store_first_lanes(out, (index * map_count * height + row) * width + x, outputs[index], width - x)
