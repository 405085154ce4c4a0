"""Photometric shifts of C×H×W images in [0, 1], like those of another day or another camera."""

from collections.abc import Callable

import torch
from torch import Tensor


def apply_vignetting(image: Tensor) -> Tensor:
    """Darken quadratically with the distance from the centre, by 30 % in the corners."""
    rows, columns = (torch.linspace(-1, 1, length) for length in image.shape[1:])
    return image * (1 - 0.3 * (rows[:, None] ** 2 + columns**2) / 2)


def apply_colour_cast(image: Tensor) -> Tensor:
    """A greyscale image gets a gain instead."""
    return image * (torch.tensor([1.08, 1, 0.9])[:, None, None] if len(image) == 3 else 1.15)


SHIFTS: tuple[Callable[[Tensor], Tensor], ...] = (
    lambda image: 0.8 * image,
    lambda image: image**0.75,
    lambda image: image**1.3,
    lambda image: image.mean() + 0.75 * (image - image.mean()),
    apply_vignetting,
    apply_colour_cast,
)


def shift_image(image: Tensor, index: int) -> Tensor:
    """Apply the shift at `index`, modulo their number, and round to 8 bits as a file would."""
    return SHIFTS[index % len(SHIFTS)](image).clamp(0, 1).mul(255).round().div(255)
