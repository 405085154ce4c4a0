"""Volumes as sequences of slices, each of which has a reference to its volume and an index in it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor


MAX_SAMPLE_SLICES, MAX_SAMPLE_VOXELS = 16, 1 << 14
"""The maximum slice count, and the approximate maximum voxel count, of a volume's sample."""

BACKGROUND_THRESHOLD_FRACTION = 1 / 8
"""Values below this fraction of the mean are background outside the body, as in SPM's global mean."""


@dataclass(frozen=True, eq=False)
class Volume:
    """One time point of a stack."""

    slices: Sequence[Tensor]
    """C×H×W images, which may be read lazily."""
    aspect_ratio: float
    """The slice spacing divided by the pixel width."""
    sample: Tensor
    """The result of `sample_slices` for `slices`."""
    foreground_mean: Tensor
    """The C×1×1 result of `compute_foreground_mean`, in raw file values."""
    stack_id: object = None
    """An identifier that all time points of one stack have in common."""


class VolumeSlice(NamedTuple):
    volume: Volume
    slice_index: int

    @property
    def image(self) -> Tensor:
        return self.volume.slices[self.slice_index]


def select_sample_indices(slice_count: int) -> list[int]:
    """Return the indices of up to `MAX_SAMPLE_SLICES` evenly spaced slices."""
    import torch

    return torch.linspace(0, slice_count - 1, min(slice_count, MAX_SAMPLE_SLICES)).round().int().tolist()


def sample_slices(slices: Sequence[Tensor]) -> Tensor:
    """Return a C×H×W image of evenly spaced `slices`, subsampled and concatenated vertically."""
    import torch

    slice_indices = select_sample_indices(len(slices))
    step = 1 + int((len(slice_indices) * slices[0][0].numel() / MAX_SAMPLE_VOXELS) ** 0.5)
    return torch.cat([slices[slice_index][:, ::step, ::step] for slice_index in slice_indices], 1)


def compute_foreground_mean(values: Tensor) -> Tensor:
    """Return the C×1×1 mean absolute value of C×H×W `values`, excluding the dark background.

    The result is 1 for a blank channel.
    """
    values = values.abs()
    foreground = values.where(
        values > BACKGROUND_THRESHOLD_FRACTION * values.nanmean((1, 2), keepdim=True), math.nan
    )
    return foreground.nanmean((1, 2), keepdim=True).nan_to_num(1)
