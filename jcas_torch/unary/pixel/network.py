"""A small multilayer perceptron, with CPU kernels for inference, backpropagation and AdamW.

The inference kernel keeps hidden activations in the L1 cache. Training runs on the CPU for every device,
since a step costs less than launching its GPU kernels would.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jcas_torch.features.filter_bank import COARSE_STRIDE
from jcas_torch.features.filters import find_adjacent_cells
from jcas_torch.features.grid import CellGrid
from jcas_torch.runtime.heap import allocate_tensor
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import (
    ACCUMULATOR_LANE_COUNT,
    broadcast_scalar,
    load_padded_vector,
    load_vector,
    select_lanes,
    store_vector,
    sum_lanes,
)
from jcas_torch.runtime.simd_math import select_maximum
from jcas_torch.runtime.threads import launch_kernel
from jcas_torch.serialization.module import ResizableModule, StateChecks
from jcas_torch.unary.pixel.training import TrainingConfig

WARMUP_STEPS = 20


HIDDEN_UNITS = 64
"""The width of a hidden layer, which is processed as one SIMD vector."""

PIXELS_PER_BLOCK = 32
"""The number of adjacent pixels that the inference kernel passes through each layer at a time."""

LayerMatrices = tuple[NDArray, NDArray, NDArray]
"""The first, middle and last layers."""


class MultilayerPerceptron(ResizableModule):
    """Each layer is a matrix with its bias in the last row. With one hidden layer, `middle` is empty."""

    def __init__(self) -> None:
        super().__init__()
        self.first: Tensor = nn.Buffer(torch.empty(0, 0))
        self.middle: Tensor = nn.Buffer(torch.empty(0, 0))
        self.last: Tensor = nn.Buffer(torch.empty(0, 0))
        self._prior_offsets: Tensor | float = 0

    def forward(self, rows: Tensor) -> Tensor:
        """Map the N×F input `rows` to N×L logits."""
        return self.apply_remaining_layers(_apply_affine_layer(rows, self.first))

    def apply_remaining_layers(self, hidden: Tensor) -> Tensor:
        """Return logits from `hidden`, the first layer's N×`HIDDEN_UNITS` output, which is overwritten."""
        if len(self.middle):
            hidden = _apply_affine_layer(hidden.relu_(), self.middle)
        return _apply_affine_layer(hidden.relu_(), self.last)

    def fit(
        self,
        batches: Iterable[tuple[NDArray, NDArray]],
        template_row: Tensor,
        num_classes: int,
        config: TrainingConfig,
        generator: torch.Generator,
        resume: bool = False,
    ) -> None:
        """Minimise the cross-entropy of `batches` of input rows and labels.

        `template_row` gives the input width, dtype and device. The weights are initialised randomly, unless
        `resume` is true.
        """
        widths = [len(template_row), *[HIDDEN_UNITS] * config.hidden_layer_count, num_classes]
        shapes = [(input_count + 1, output_count) for input_count, output_count in pairwise(widths)]
        initial_weights = [(2 * torch.rand(a * b, generator=generator) - 1) / a**0.5 for a, b in shapes]
        if resume:
            self.last[-1] -= self._prior_offsets
            initial_weights = [
                layer.flatten() for layer in (self.first, self.middle, self.last) if len(layer)
            ]
        weights = torch.cat(initial_weights).cpu().numpy()
        gradient, moments = np.zeros_like(weights), np.zeros((2, len(weights)), np.float32)

        def split_layers(flat: NDArray) -> LayerMatrices:
            flat_layers = np.split(flat, np.cumsum(list(map(len, initial_weights)))[:-1])
            first, *middle, last = map(np.reshape, flat_layers, shapes)
            return first, middle[0] if middle else np.empty((0, 0), np.float32), last

        layers, layer_gradients = split_layers(weights), split_layers(gradient)
        for step, (rows, labels) in enumerate(batches, 1):
            compute_gradients(layers, rows, labels, layer_gradients)
            learning_rate = config.learning_rate * min(step / WARMUP_STEPS, 1 - (step - 1) / config.steps)
            apply_adamw_step(weights, gradient, moments, step, learning_rate, config.weight_decay)
        self.first, self.middle, self.last = map(template_row.new_tensor, layers)

    def add_prior_offsets(self, offsets: Tensor) -> None:
        """Add L `offsets` to the logits. A resumed `fit` removes them, as its batches are balanced."""
        self._prior_offsets = offsets
        self.last[-1] += offsets

    def check_state(self, num_classes: int) -> StateChecks:
        yield "first", self.first.shape[1:] == (HIDDEN_UNITS,)
        yield "middle", self.middle.shape in ((0, 0), (HIDDEN_UNITS + 1, HIDDEN_UNITS))
        yield "last", self.last.shape == (HIDDEN_UNITS + 1, num_classes)


def _apply_affine_layer(rows: Tensor, layer: Tensor) -> Tensor:
    return torch.addmm(layer[-1], rows, layer[:-1])


def compute_pixel_logits(network: MultilayerPerceptron, fine: Tensor, coarse_grid: Tensor) -> Tensor:
    """Return L×H×W logits for the n×H×W inputs `fine`.

    `coarse_grid` is h×w×`HIDDEN_UNITS`: the contribution of all other inputs to the first layer.
    """
    if not fine.is_cpu:
        return compute_pixel_logits_torch(network, fine, coarse_grid)
    (input_count, height, width), last = fine.shape, network.last
    logits = allocate_tensor(last.shape[1], height, width)
    layers = network.first[:input_count], network.middle, last[:-1].T, last[-1]
    launch_kernel(_compute_logit_rows, height, logits, fine, coarse_grid, *layers)
    return logits


def compute_pixel_logits_torch(network: MultilayerPerceptron, fine: Tensor, coarse_grid: Tensor) -> Tensor:
    """Compute the same result as `compute_pixel_logits` with torch operations, for non-CPU devices."""
    hidden = CellGrid(COARSE_STRIDE).upsample_scores(coarse_grid.movedim(2, 0), fine.shape[1:]).flatten(1).T
    logits = network.apply_remaining_layers(
        torch.addmm(hidden, fine.flatten(1).T, network.first[: len(fine)])
    )
    return logits.T.unflatten(1, fine.shape[1:]).contiguous()


@compile_kernel
def _compute_logit_rows(
    start_row: int,
    stop_row: int,
    logits: NDArray,
    fine: NDArray,
    coarse_grid: NDArray,
    first: NDArray,
    middle: NDArray,
    last: NDArray,
    bias: NDArray,
) -> None:
    (rows, columns, _), (input_count, height, width) = coarse_grid.shape, fine.shape
    interpolated_row = np.empty((columns, HIDDEN_UNITS), np.float32)
    # A block's inputs are copied, since maps of a power-of-two size would compete for one cache set.
    inputs = np.empty((input_count, PIXELS_PER_BLOCK), np.float32)
    for y in range(start_row, stop_row):
        above, below, fraction = find_adjacent_cells(y, COARSE_STRIDE, rows)
        for column in range(columns):
            interpolated = _interpolate_cells(
                coarse_grid, above * columns + column, below * columns + column, fraction
            )
            store_vector(interpolated_row, column * HIDDEN_UNITS, interpolated)
        for start in range(0, width, PIXELS_PER_BLOCK):
            pixel_count = min(PIXELS_PER_BLOCK, width - start)
            for i in range(input_count):
                values = load_padded_vector(fine, (i * height + y) * width + start, PIXELS_PER_BLOCK)
                store_vector(inputs, i * PIXELS_PER_BLOCK, values)
            hidden = _multiply_matrices(inputs.T, first)
            for x in range(pixel_count):
                units = _interpolate_cells(
                    interpolated_row, *find_adjacent_cells(start + x, COARSE_STRIDE, columns)
                )
                units += load_vector(hidden, x * HIDDEN_UNITS, HIDDEN_UNITS)
                store_vector(hidden, x * HIDDEN_UNITS, select_maximum(units, 0))
            if len(middle):
                hidden = _compute_activations(hidden, middle)
            for label in range(len(logits)):
                weights = load_vector(last, label * HIDDEN_UNITS, HIDDEN_UNITS)
                label_logits = logits[label, y, start:]
                for x in range(pixel_count):
                    units = load_vector(hidden, x * HIDDEN_UNITS, HIDDEN_UNITS)
                    label_logits[x] = bias[label] + sum_lanes(units * weights)


@inline_function
def _interpolate_cells(cells: NDArray, start: int, end: int, fraction: float) -> Any:
    """Interpolate the hidden units linearly, at `fraction` of the way from cell `start` to cell `end`."""
    units = load_vector(cells, start * HIDDEN_UNITS, HIDDEN_UNITS)
    return units + fraction * (load_vector(cells, end * HIDDEN_UNITS, HIDDEN_UNITS) - units)


@compile_kernel
def compute_gradients(
    layers: LayerMatrices, rows: NDArray, labels: NDArray, gradients: LayerMatrices
) -> None:
    """Write the gradient of the mean cross-entropy of the N×F input `rows` to `gradients`."""
    (first, middle, last), (first_gradient, middle_gradient, last_gradient) = layers, gradients
    first_activations = _compute_activations(rows, first)
    last_activations = _compute_activations(first_activations, middle) if len(middle) else first_activations
    class_weights = _transpose_weights(last)
    errors = _compute_output_errors(last_activations, class_weights, last[-1], labels)

    class_gradients = _multiply_matrices(errors.T, last_activations)
    for label in range(len(class_weights)):
        for unit in range(HIDDEN_UNITS):
            last_gradient[unit, label] = class_gradients[label, unit]
        last_gradient[-1, label] = 0
        for row in range(len(rows)):
            last_gradient[-1, label] += errors[row, label]

    errors = _backpropagate_errors(errors, class_weights, last_activations)
    if len(middle):
        _write_layer_gradient(middle_gradient, first_activations, errors)
        errors = _backpropagate_errors(errors, _transpose_weights(middle), first_activations)
    _write_layer_gradient(first_gradient, rows, errors)


@compile_kernel
def apply_adamw_step(
    weights: NDArray,
    gradient: NDArray,
    moments: NDArray,
    step: int,
    learning_rate: float,
    weight_decay: float,
) -> None:
    """Update flat `weights` in place by AdamW. `step` counts from 1, and the 2×N `moments` start at zero."""
    decay_factor = np.float32(1 - learning_rate * weight_decay)
    step_size = np.float32(learning_rate / (1 - 0.9**step))
    first_moment, second_moment, bias_correction = moments[0], moments[1], np.float32(1 / (1 - 0.99**step))
    for i in range(len(weights)):
        first_moment[i] += np.float32(0.1) * (gradient[i] - first_moment[i])
        second_moment[i] += np.float32(0.01) * (gradient[i] * gradient[i] - second_moment[i])
        weights[i] = decay_factor * weights[i] - step_size * first_moment[i] / np.sqrt(
            bias_correction * second_moment[i] + np.float32(1e-16)
        )


@inline_function
def _multiply_matrices(left: NDArray, right: NDArray) -> NDArray:
    """Multiply N×K `left` by the first K rows of …×`HIDDEN_UNITS` `right`. Four rows share each load."""
    result, last_row = np.empty((len(left), HIDDEN_UNITS), np.float32), len(left) - 1
    for row in range(0, len(left), 4):
        indices = row, min(row + 1, last_row), min(row + 2, last_row), min(row + 3, last_row)
        row_0, row_1, row_2, row_3 = left[indices[0]], left[indices[1]], left[indices[2]], left[indices[3]]
        for unit in range(0, HIDDEN_UNITS, ACCUMULATOR_LANE_COUNT):
            sum_0 = sum_1 = sum_2 = sum_3 = broadcast_scalar(np.float32(0), ACCUMULATOR_LANE_COUNT)
            for k in range(len(row_0)):
                values = load_vector(right, k * HIDDEN_UNITS + unit, ACCUMULATOR_LANE_COUNT)
                sum_0, sum_1 = sum_0 + row_0[k] * values, sum_1 + row_1[k] * values
                sum_2, sum_3 = sum_2 + row_2[k] * values, sum_3 + row_3[k] * values
            store_vector(result, indices[0] * HIDDEN_UNITS + unit, sum_0)
            store_vector(result, indices[1] * HIDDEN_UNITS + unit, sum_1)
            store_vector(result, indices[2] * HIDDEN_UNITS + unit, sum_2)
            store_vector(result, indices[3] * HIDDEN_UNITS + unit, sum_3)
    return result


@inline_function
def _compute_activations(inputs: NDArray, layer: NDArray) -> NDArray:
    activations = _multiply_matrices(inputs, layer)
    bias = load_vector(layer, layer.size - HIDDEN_UNITS, HIDDEN_UNITS)
    for offset in range(0, activations.size, HIDDEN_UNITS):
        store_vector(
            activations, offset, select_maximum(load_vector(activations, offset, HIDDEN_UNITS) + bias, 0)
        )
    return activations


@inline_function
def _transpose_weights(layer: NDArray) -> NDArray:
    """Return the transposed weights of `layer`, without the bias row."""
    result = np.empty((layer.shape[1], HIDDEN_UNITS), np.float32)
    for column in range(len(result)):
        for unit in range(HIDDEN_UNITS):
            result[column, unit] = layer[unit, column]
    return result


@inline_function
def _compute_output_errors(
    activations: NDArray, class_weights: NDArray, bias: NDArray, labels: NDArray
) -> NDArray:
    """Return the gradient of the loss with respect to the N×L logits."""
    errors = np.empty((len(activations), len(bias)), np.float32)
    for row in range(len(activations)):
        row_activations = load_vector(activations, row * HIDDEN_UNITS, HIDDEN_UNITS)
        max_logit = np.float32(-np.inf)
        total = np.float32(0)
        for label in range(len(bias)):
            errors[row, label] = bias[label] + sum_lanes(
                row_activations * load_vector(class_weights, label * HIDDEN_UNITS, HIDDEN_UNITS)
            )
            max_logit = max(max_logit, errors[row, label])
        for label in range(len(bias)):
            # Clamp the exponent at −30: much smaller probabilities would be subnormal, which is slow.
            errors[row, label] = np.exp(max(errors[row, label] - max_logit, np.float32(-30)))
            total += errors[row, label]
        for label in range(len(bias)):
            errors[row, label] = (errors[row, label] / total - (label == labels[row])) / len(activations)
    return errors


@inline_function
def _backpropagate_errors(errors: NDArray, transposed: NDArray, activations: NDArray) -> NDArray:
    """Return the gradient before the ReLU of `activations`, given `errors` at the next layer's output."""
    input_errors = _multiply_matrices(errors, transposed)
    for offset in range(0, input_errors.size, HIDDEN_UNITS):
        store_vector(
            input_errors,
            offset,
            select_lanes(
                load_vector(activations, offset, HIDDEN_UNITS) > 0,
                load_vector(input_errors, offset, HIDDEN_UNITS),
                0,
            ),
        )
    return input_errors


@inline_function
def _write_layer_gradient(gradient: NDArray, inputs: NDArray, errors: NDArray) -> None:
    weights, bias = _multiply_matrices(inputs.T, errors), broadcast_scalar(np.float32(0), HIDDEN_UNITS)
    for offset in range(0, weights.size, HIDDEN_UNITS):
        store_vector(gradient, offset, load_vector(weights, offset, HIDDEN_UNITS))
    for offset in range(0, errors.size, HIDDEN_UNITS):
        bias += load_vector(errors, offset, HIDDEN_UNITS)
    store_vector(gradient, weights.size, bias)
