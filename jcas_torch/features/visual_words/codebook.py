"""Vector quantisation by k-means. The nearest-centre search dominates visual word extraction time."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.errors import InputError
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import (
    ACCUMULATOR_LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_lanes,
    store_vector,
)
from jcas_torch.runtime.threads import launch_kernel
from jcas_torch.serialization.module import ResizableModule, StateChecks

KMEANS_ITERATIONS = 12

MAX_SCORES_PER_CHUNK = 1 << 24
"""The maximum number of descriptor-centre dot products that torch holds at a time."""

LANE_COUNT, CENTRES_PER_BLOCK = ACCUMULATOR_LANE_COUNT, 4
"""The CPU kernel keeps the dot products of this many descriptors and centres in registers only."""

DESCRIPTORS_PER_TASK = 1024


class Codebook(ResizableModule):
    """Maps each descriptor to its visual word: the index of the nearest of `size` centres."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.centres: Tensor = nn.Buffer(torch.empty(0, 0))

    def fit(
        self, descriptors: Tensor, generator: torch.Generator, iteration_count: int = KMEANS_ITERATIONS
    ) -> None:
        """Run Lloyd's algorithm on N×D `descriptors`, N ≥ 1, with initial centres sampled from them."""
        descriptors = descriptors.to(self.centres.device).contiguous()
        permutation = torch.randperm(len(descriptors), generator=generator)
        self.centres = descriptors[permutation[torch.arange(self.size) % len(permutation)]]
        column_major = descriptors.T.contiguous().T
        for _ in range(iteration_count):
            words = self(column_major)
            counts = torch.bincount(words, minlength=self.size)[:, None]
            means = torch.zeros_like(self.centres).index_add_(0, words, descriptors) / counts.clamp(min=1)
            resampled_centres = descriptors[
                torch.randint(len(descriptors), (self.size,), generator=generator)
            ]
            self.centres = torch.where(counts > 0, means, resampled_centres)

    def forward(self, descriptors: Tensor) -> Tensor:
        """Map …×D `descriptors` to … word indices."""
        return find_nearest_centres(descriptors.flatten(0, -2), self.centres).view(descriptors.shape[:-1])

    def check_state(self, num_classes: int) -> StateChecks:
        yield "centres", self.centres.ndim == 2 and len(self.centres) in (0, self.size)


def find_nearest_centres(descriptors: Tensor, centres: Tensor) -> Tensor:
    """Return the index of the nearest of K×D `centres` for N×D `descriptors`. Column-major is fastest."""
    if descriptors.shape[1] != centres.shape[1]:
        raise InputError(f"images: descriptor length {descriptors.shape[1]} does not match the codebook")
    bias = -0.5 * centres.square().sum(1)
    if not descriptors.is_cpu:
        chunks = descriptors.split(MAX_SCORES_PER_CHUNK // len(centres))
        return torch.cat([F.linear(chunk, centres, bias).argmax(1) for chunk in chunks])
    words, padding = torch.empty(len(descriptors), dtype=torch.long), -len(centres) % CENTRES_PER_BLOCK
    centres, bias = F.pad(centres, (0, 0, 0, padding)), F.pad(bias, (0, padding), value=-torch.inf)
    is_row_major = descriptors.stride(0) != 1
    values = descriptors if is_row_major else descriptors.T
    task_count = -(-len(words) // DESCRIPTORS_PER_TASK)
    launch_kernel(_assign_words, task_count, words, values, is_row_major, centres, bias)
    return words


@compile_kernel
def _assign_words(
    start: int,
    stop: int,
    words: NDArray,
    values: NDArray,
    is_row_major: bool,
    centres: NDArray,
    bias: NDArray,
) -> None:
    dimension_count = centres.shape[1]
    tile, indices = np.zeros((dimension_count, LANE_COUNT), np.float32), np.empty(LANE_COUNT, np.int32)
    for offset in range(
        start * DESCRIPTORS_PER_TASK, min(stop * DESCRIPTORS_PER_TASK, len(words)), LANE_COUNT
    ):
        count = min(LANE_COUNT, len(words) - offset)
        for d in range(dimension_count):
            if count == LANE_COUNT and not is_row_major:
                store_vector(
                    tile, d * LANE_COUNT, load_vector(values, d * values.shape[1] + offset, LANE_COUNT)
                )
                continue
            for i in range(count):
                tile[d, i] = values[offset + i, d] if is_row_major else values[d, offset + i]
        _search_centres(indices, tile, centres, bias)
        for i in range(count):
            words[offset + i] = indices[i]


@inline_function
def _search_centres(indices: NDArray, tile: NDArray, centres: NDArray, bias: NDArray) -> None:
    """Write to `indices` the nearest centre of each column of a D×LANE_COUNT `tile`. Ties go to the first."""
    best_score = broadcast_scalar(np.float32(-np.inf), LANE_COUNT)
    word = broadcast_scalar(np.int32(0), LANE_COUNT)
    for k in range(0, len(centres), CENTRES_PER_BLOCK):
        a, b = broadcast_scalar(bias[k], LANE_COUNT), broadcast_scalar(bias[k + 1], LANE_COUNT)
        c, d = broadcast_scalar(bias[k + 2], LANE_COUNT), broadcast_scalar(bias[k + 3], LANE_COUNT)
        p, q, r, s = centres[k], centres[k + 1], centres[k + 2], centres[k + 3]
        for i in range(len(tile)):
            x = load_vector(tile, i * LANE_COUNT, LANE_COUNT)
            a, b, c, d = a + p[i] * x, b + q[i] * x, c + r[i] * x, d + s[i] * x
        word, best_score = select_lanes(a > best_score, k, word), select_lanes(a > best_score, a, best_score)
        word = select_lanes(b > best_score, k + 1, word)
        best_score = select_lanes(b > best_score, b, best_score)
        word = select_lanes(c > best_score, k + 2, word)
        best_score = select_lanes(c > best_score, c, best_score)
        word = select_lanes(d > best_score, k + 3, word)
        best_score = select_lanes(d > best_score, d, best_score)
    store_vector(indices, 0, word)
