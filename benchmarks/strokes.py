"""Simulated scribbles: random walks one pixel wide that stay inside their class."""

import math

import numpy as np
import torch
from torch import Tensor

from jcas_torch import UNLABELLED

SCRIBBLE_FRACTION = 0.01
"""The fraction of each image's pixels to label, split among classes by the square roots of their areas."""

MAX_STROKE_FRACTION = 0.3
"""The maximum stroke length, as a fraction of the image diagonal."""

TURN_ANGLES_RADIANS = (0, 0.4, -0.4, 0.8, -0.8, 1.3, -1.3)
"""The heading changes, in radians, that a stroke tries before it ends at a class boundary."""


def simulate_scribbles(mask: Tensor, rng: np.random.Generator) -> Tensor:
    """Return a copy of the H×W `mask` that is `UNLABELLED` except under simulated strokes."""
    ground_truth, is_scribbled = mask.numpy(), np.zeros(mask.shape, bool)
    labels, pixel_counts = np.unique(ground_truth[ground_truth != UNLABELLED], return_counts=True)
    quotas = np.minimum(
        pixel_counts,
        np.ceil(SCRIBBLE_FRACTION * ground_truth.size * np.sqrt(pixel_counts) / np.sqrt(pixel_counts).sum()),
    )
    for label, quota in zip(labels, quotas.astype(int), strict=True):
        available = np.pad(ground_truth == label, 2)
        while quota > 0:
            path = _sample_stroke(
                available, min(quota, MAX_STROKE_FRACTION * math.hypot(*ground_truth.shape)), rng
            )
            is_scribbled[tuple(np.transpose(path) - 2)] = True
            quota -= len(path)
    return mask.masked_fill(torch.from_numpy(~is_scribbled), UNLABELLED)


def _sample_stroke(
    available: np.ndarray, max_length: float, rng: np.random.Generator
) -> list[tuple[int, int]]:
    """Return a random walk of up to `max_length` pixels of `available`, and clear them in that mask."""
    position, heading = complex(*rng.choice(np.argwhere(available))), rng.uniform(0, 2 * math.pi)
    path = []
    while len(path) < max_length:
        path.append(_round_to_pixel(position))
        available[path[-1]] = False
        heading += rng.normal(0, 0.1)
        for turn in TURN_ANGLES_RADIANS:
            step = np.exp(1j * (heading + turn))
            if available[
                _round_to_pixel(next_position := position + step / max(abs(step.real), abs(step.imag)))
            ]:
                position, heading = next_position, heading + turn
                break
        else:
            break
    return path


def _round_to_pixel(position: complex) -> tuple[int, int]:
    return round(position.real), round(position.imag)
