"""Dense descriptors. Each maps a `DescriptorInput` to B×D×h×w vectors: one per cell, or fewer if smooth."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_greyscale, to_lab
from jcas_torch.features.filters import apply_separable_filters, compute_block_means, make_gaussian_kernels
from jcas_torch.features.grid import CellGrid
from jcas_torch.features.visual_words.sift import compute_dense_sift
from jcas_torch.geometry import FULL_IMAGE_BOX, NormalizedBox

ORIENTATION_COUNT = 8
"""Must be a power of two."""

GAUSSIAN_SIGMAS = (1, 2, 4, 8)

MAX_DESCRIPTOR_RADIUS = 24
"""The maximum distance from its cell at which a descriptor reads, in pixels of a `DescriptorInput`."""

MAX_DESCRIPTOR_SPACING = 4
"""The spacing of every descriptor type, in cells, divides this."""


@dataclass
class DescriptorInput:
    """B×C×H×W `images` in [0, 1] with cells of `cell_size` pixels, and cached intermediate results."""

    images: Tensor
    cell_size: int
    crop_box: NormalizedBox = FULL_IMAGE_BOX

    @classmethod
    def from_batch(cls, batch: Sequence[ImageFeatures], grid: CellGrid) -> Self:
        """Build the input from a `batch` of windows with the same size and `crop_box`."""
        first = batch[0]
        crop_box = first.crop_box.locate_window(
            first.window.scale_down(grid.stride), grid.get_shape(*first.full_image.size)
        )
        inputs = cls(
            grid.resample_images(torch.stack([features.pixels for features in batch])),
            grid.cell_size,
            crop_box,
        )
        if grid.cell_size == grid.stride:  # Otherwise Lab is computed from the downsampled images.
            inputs.lab = grid.resample_images(torch.stack([features.lab for features in batch]))
        return inputs

    @cached_property
    def lab(self) -> Tensor:
        return to_lab(self.images)

    @cached_property
    def derivatives(self) -> tuple[Tensor, ...]:
        """The smoothed lightness and its derivatives by y, x, yy, xx and xy: each B×sigmas×h×w."""
        lightness = self.lab[:, :1] if self.images.shape[1] == 3 else to_greyscale(self.lab)
        filtered = [
            compute_gaussian_derivatives(lightness, sigma, self.cell_size, order_count=3)
            for sigma in GAUSSIAN_SIGMAS
        ]
        orders = (0, 0), (1, 0), (0, 1), (2, 0), (0, 2), (1, 1)
        return tuple(torch.cat([responses[:, :, y, x] for responses in filtered], 1) for y, x in orders)

    @cached_property
    def orientations(self) -> Tensor:
        """Mean gradient magnitude per Lab channel, unsigned orientation and cell: B×C×orientations×h×w."""
        padded = F.pad(self.lab, (1, 1, 1, 1), mode="replicate")
        dy = padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1]
        dx = padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2]
        orientation_indices = (
            torch.atan2(dy, dx).mul_(ORIENTATION_COUNT / math.pi).add_(ORIENTATION_COUNT + 0.5).long()
        )
        height, width = dy.shape[-2:]
        rows, columns = (torch.arange(n, device=dy.device) // self.cell_size for n in (height, width))
        shape = height // self.cell_size, width // self.cell_size
        bin_indices = (
            orientation_indices.bitwise_and_(ORIENTATION_COUNT - 1)
            .mul_(math.prod(shape))
            .add_(rows[:, None] * shape[1] + columns)
        )
        sums = dy.new_zeros(*dy.shape[:2], ORIENTATION_COUNT * math.prod(shape))
        sums.scatter_add_(2, bin_indices.flatten(2), torch.hypot(dy, dx).flatten(2))
        return sums.unflatten(2, (ORIENTATION_COUNT, *shape)).div_(self.cell_size**2)


def compute_gaussian_derivatives(
    images: Tensor, sigma: float, cell_size: int, order_count: int = 1
) -> Tensor:
    """Return scale-normalised Gaussian derivatives at the cell centres, as B×C×K×K×h×w.

    K is `order_count`. The two K axes index the derivative order by y and by x.
    """
    kernels = make_gaussian_kernels(sigma, cell_size, images.device)[:order_count]
    filtered = apply_separable_filters(
        images.flatten(0, 1), kernels, (kernels.shape[1] - cell_size) // 2, cell_size
    )
    return filtered.unflatten(0, images.shape[:2])


def compute_sift(inputs: DescriptorInput) -> Tensor:
    """Compute RootSIFT over 24×24 pixels, at half resolution. HOG covers the finer scale."""
    return compute_dense_sift(
        compute_block_means(to_greyscale(inputs.images), 2), bin_size=3, stride=max(2, inputs.cell_size)
    )


def compute_hog(inputs: DescriptorInput) -> Tensor:
    """Compute gradient orientation histograms of the lightness, in blocks of 3×3 adjacent cells."""
    histograms = inputs.orientations[:, 0] if inputs.images.shape[1] == 3 else inputs.orientations.mean(1)
    return _compute_normalized_blocks(histograms, block_size=3, spacing=1)


def compute_colour_hog(inputs: DescriptorInput) -> Tensor:
    """Compute gradient orientation histograms of every channel, per quadrant of a block of 6×6 cells."""
    pooled = compute_block_means(inputs.orientations.flatten(1, 2), 3, step=1)
    return _compute_normalized_blocks(pooled, block_size=2, spacing=4)


def compute_texton(inputs: DescriptorInput) -> Tensor:
    """Apply TextonBoost's filter bank: Gaussians per channel, Laplacians and derivatives of lightness."""
    colours = [
        _scale_chroma(compute_gaussian_derivatives(inputs.lab, sigma, inputs.cell_size)[:, :, 0, 0]) / 3
        for sigma in GAUSSIAN_SIGMAS[:3]
    ]
    _, y, x, yy, xx, _ = inputs.derivatives
    return torch.cat(
        [*colours, *(4 * _compress_responses(response) for response in (yy + xx, y[:, 1:3], x[:, 1:3]))], 1
    )


def compute_ridge(inputs: DescriptorInput) -> Tensor:
    """Compute the gradient magnitude, principal curvatures and local contrast of the lightness.

    They respond to lines and blobs at any orientation.
    """
    mean, y, x, yy, xx, xy = (derivative[:, :3] for derivative in inputs.derivatives)
    mean_curvature, half_difference = (yy + xx) / 2, torch.hypot((yy - xx) / 2, xy)
    contrast = (mean - inputs.derivatives[0][:, 3:]) / 4
    return _compress_responses(
        torch.cat(
            [torch.hypot(y, x), mean_curvature + half_difference, mean_curvature - half_difference, contrast],
            1,
        )
    )


def compute_mean_colour(inputs: DescriptorInput) -> Tensor:
    """Compute the mean colour of each cell."""
    return _scale_chroma(compute_block_means(inputs.lab, inputs.cell_size))


def compute_location(inputs: DescriptorInput) -> Tensor:
    """Compute each cell's position as fractions of the full image's size.

    The vertical coordinate predicts the class better, so it has twice the weight.
    """
    shape = [length // inputs.cell_size for length in inputs.images.shape[-2:]]
    rows, columns = ((torch.arange(n, device=inputs.images.device) + 0.5) / n for n in shape)
    top, left, height, width = inputs.crop_box
    rows, columns = top + height * rows, left + width * columns
    return torch.stack(torch.meshgrid(2 * rows, columns, indexing="ij")).expand(
        len(inputs.images), -1, -1, -1
    )


DESCRIPTORS: dict[str, Callable[[DescriptorInput], Tensor]] = {
    "sift": compute_sift,
    "hog": compute_hog,
    "colour_hog": compute_colour_hog,
    "texton": compute_texton,
    "ridge": compute_ridge,
    "colour": compute_mean_colour,
    "location": compute_location,
}
"""Descriptor functions by the names that settings and model files use."""


def _compress_responses(values: Tensor) -> Tensor:
    """Compress strong responses, which would otherwise occupy most of a codebook."""
    return values * (values.abs() + 1).rsqrt()


def _scale_chroma(colours: Tensor) -> Tensor:
    """Double the weight of a and b relative to L, which varies more with illumination."""
    return torch.cat([colours[:, :1], 2 * colours[:, 1:]], 1) if colours.shape[1] == 3 else colours


def _concatenate_blocks(histograms: Tensor, block_size: int, spacing: int) -> Tensor:
    """Concatenate the histograms of each cell's `block_size`×`block_size` neighbours, `spacing` apart."""
    height, width = histograms.shape[-2:]
    padded = F.pad(histograms, [(block_size - 1) * spacing // 2] * 4, mode="replicate")
    starts = range(0, block_size * spacing, spacing)
    return torch.cat([padded[..., y : y + height, x : x + width] for y in starts for x in starts], 1)


def _compute_normalized_blocks(histograms: Tensor, block_size: int, spacing: int) -> Tensor:
    """Return Hellinger-normalised blocks. A constant keeps flat regions' norms below textured ones'."""
    # Take roots before the blocks duplicate each value. The epsilon avoids MKL's 10× slower path for zero.
    roots = _concatenate_blocks((histograms + 1e-30).sqrt_(), block_size, spacing)
    totals = _concatenate_blocks(histograms.sum(1, keepdim=True), block_size, spacing).sum(1, keepdim=True)
    return roots.mul_((totals + roots.shape[1] / 4).rsqrt())
