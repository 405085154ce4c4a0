"""SIFT descriptors on a regular grid."""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.features.filters import apply_separable_filters

ORIENTATION_BINS, SPATIAL_BINS = 8, 4
SIFT_DIMENSIONS = ORIENTATION_BINS * SPATIAL_BINS**2

MAX_ELEMENT_VALUE = 0.2
"""Lowe's limit on each element of a unit-length descriptor, so that one strong edge cannot dominate it."""


def compute_dense_sift(grey: Tensor, bin_size: int, stride: int) -> Tensor:
    """Return B×128×⌈H/stride⌉×⌈W/stride⌉ RootSIFT of B×1×H×W images, with 4×4 bins of `bin_size` pixels.

    Output (i, j) is centred on the cell of pixels [i·stride, (i + 1)·stride) × [j·stride, (j + 1)·stride):
    exactly at an even stride, and within half a pixel at an odd one. Border pixels are replicated.
    A GPU runs kornia's `DenseSIFTDescriptor`. The CPU has its own kernel, which is 5 to 11 times as fast.
    """
    return (_compute_cpu_sift if grey.is_cpu else compute_kornia_sift)(grey, bin_size, stride)


def compute_kornia_sift(grey: Tensor, bin_size: int, stride: int) -> Tensor:
    """Implement `compute_dense_sift` in torch, on any device. This is the reference for the CPU kernel."""
    (rows, columns), extra_cells, padding = _align_to_cells(grey, bin_size, stride)
    descriptors = _build_kornia_sift(bin_size, stride, grey.device)(F.pad(grey, padding, mode="replicate"))
    return descriptors[..., extra_cells : extra_cells + rows, extra_cells : extra_cells + columns]


@lru_cache(16)
def _build_kornia_sift(bin_size: int, stride: int, device: torch.device) -> nn.Module:
    from kornia.feature import DenseSIFTDescriptor  # A slow import, which the CPU path avoids.

    # Its convolutions sample initial weights from the global generator, and are trainable by default.
    with torch.random.fork_rng(devices=[]):
        module = DenseSIFTDescriptor(
            ORIENTATION_BINS, SPATIAL_BINS, bin_size, clipval=MAX_ELEMENT_VALUE, stride=stride, padding=0
        )
    return module.requires_grad_(False).to(device)


def _align_to_cells(grey: Tensor, bin_size: int, stride: int) -> tuple[list[int], int, list[int]]:
    """Return the output size, the number of leading cells to discard, and the padding for `F.pad`."""
    size = [math.ceil(length / stride) for length in grey.shape[-2:]]
    span = (SPATIAL_BINS - 1) * bin_size + bin_size % 2
    # Cells wider than the bins' span would need the image cropped. Prepend an extra cell instead.
    extra_cells = int(stride > span)
    leading_padding = (span - stride) // 2 + extra_cells * stride
    bottom, right = (
        max(0, (extra_cells + cell_count - 1) * stride + span - leading_padding - length)
        for cell_count, length in zip(size, grey.shape[-2:], strict=True)
    )
    return size, extra_cells, [leading_padding, right, leading_padding, bottom]


def _compute_cpu_sift(grey: Tensor, bin_size: int, stride: int) -> Tensor:
    size, extra_cells, padding = _align_to_cells(grey, bin_size, stride)
    # Central differences consume one more pixel on each side.
    votes = _compute_orientation_votes(F.pad(grey, [length + 1 for length in padding], mode="replicate"))
    # The outer half of a bin may extend beyond that margin, where the votes are zero.
    votes = F.pad(votes.flatten(0, 1), [bin_size // 2] * 4)[:, extra_cells * stride :, extra_cells * stride :]
    sums = apply_separable_filters(votes, _make_bin_kernels(bin_size), 0, stride, size)
    return _normalize_descriptors(sums.reshape(len(grey), SIFT_DIMENSIONS, *size))


def _compute_orientation_votes(grey: Tensor) -> Tensor:
    """Return B×ORIENTATION_BINS×h×w: each inner pixel's gradient magnitude, split between adjacent bins."""
    dy, dx = grey[..., 2:, 1:-1] - grey[..., :-2, 1:-1], grey[..., 1:-1, 2:] - grey[..., 1:-1, :-2]
    magnitude = torch.hypot(dy, dx)
    bin_position = torch.atan2(dy, dx).mul_(ORIENTATION_BINS / math.tau).add_(ORIENTATION_BINS)
    lower_bin, upper_vote = bin_position.long(), bin_position.frac_().mul_(magnitude)
    votes = dy.new_zeros(len(dy), ORIENTATION_BINS, *dy.shape[2:])
    votes.scatter_(1, lower_bin & (ORIENTATION_BINS - 1), magnitude.sub_(upper_vote))
    return votes.scatter_(1, lower_bin.add_(1).bitwise_and_(ORIENTATION_BINS - 1), upper_vote)


@lru_cache(64)
def _make_bin_kernels(bin_size: int) -> Tensor:
    """Return the SPATIAL_BINS×T weights of each pixel along one axis of a descriptor for each spatial bin."""
    triangle = bin_size / 2 - (torch.arange(bin_size) + 0.5 - bin_size / 2).abs()
    return torch.eye(SPATIAL_BINS).kron(triangle[None]).float()


def _normalize_descriptors(sums: Tensor) -> Tensor:
    """Clip and L1-normalise B×D×h×w `sums`, and take the square root. A flat patch stays near zero."""
    # Accumulate in chunks of channels, since squaring all of `sums` would allocate a large copy.
    squares = torch.zeros_like(sums[:, : SPATIAL_BINS**2])
    for chunk in sums.split(SPATIAL_BINS**2, 1):
        squares.addcmul_(chunk, chunk)
    sums.clamp_(max=MAX_ELEMENT_VALUE * squares.sum(1, keepdim=True).sqrt_())
    return sums.div_(sums.sum(1, keepdim=True).clamp_(min=1e-30)).add_(1e-10).sqrt_()
