"""The context of a slice in its volume: the mean image of a few depth layers before and after it."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from jcas_torch.features.cache import ImageSource, SliceContext
from jcas_torch.geometry import Window
from jcas_torch.io.volume import VolumeSlice

LAYER_EDGES = 0.5, 1.5, 3.5, 7.5, 15.5
"""The layer boundaries, in multiples of the slice spacing of the training images."""

MAX_LAYER_START_PIXELS = 32
"""A layer that starts further away shows unrelated structures, and is omitted unless it is the first."""


def compute_layer_edges(slice_spacing: float) -> list[float]:
    """Return the layer boundaries in pixels, for a model trained on slices `slice_spacing` pixels apart."""
    layer_count = max(1, sum(edge * slice_spacing <= MAX_LAYER_START_PIXELS for edge in LAYER_EDGES[:-1]))
    return [edge * slice_spacing for edge in LAYER_EDGES[: layer_count + 1]]


def compute_layer_means(image: Tensor, volume_slice: VolumeSlice, edges: Sequence[float]) -> list[Tensor]:
    """Return each layer's C×H×W mean before and after `volume_slice`. Here `edges` are in slices.

    Slices are weighted by their overlap with the layer, so a different spacing covers the same tissue. The
    first and last slices are replicated beyond the volume, and nodata pixels take their values from `image`.
    """
    slices, means = volume_slice.volume.slices, []
    for near, far in pairwise(edges):
        for start, stop in (
            (volume_slice.slice_index - far, volume_slice.slice_index - near),
            (volume_slice.slice_index + near, volume_slice.slice_index + far),
        ):
            mean = torch.zeros_like(image)
            for slice_index, weight in _compute_slice_weights(start, stop, len(slices)):
                neighbour = slices[slice_index].to(image)
                mean.add_(neighbour.where(~neighbour.isnan(), image), alpha=weight)
            means.append(mean)
    return means


def _compute_slice_weights(start: float, stop: float, slice_count: int) -> list[tuple[int, float]]:
    """Return the index of each slice between depths `start` and `stop`, and its fraction of that interval."""
    first_index, last_index = (
        min(max(math.floor(depth + 0.5), 0), slice_count - 1) for depth in (start, stop)
    )
    boundaries = [start, *(slice_index + 0.5 for slice_index in range(first_index, last_index)), stop]
    return [
        (slice_index, (b - a) / (stop - start))
        for slice_index, (a, b) in enumerate(pairwise(boundaries), first_index)
        if b > a
    ]


def build_slice_context(
    image: ImageSource, means: Sequence[ImageSource], edges: Sequence[float]
) -> SliceContext | None:
    """Build the context from a model's layer `edges` and a slice's layer `means`.

    Return None if `edges` is empty. `means` is empty for a 2D image.
    """
    if not (distances := tuple((near + far) / 2 for near, far in pairwise(edges))):
        return None
    return SliceContext(
        _ConcatenatedSource(means or [image] * 2 * len(distances)), distances, is_from_volume=bool(means)
    )


class _ConcatenatedSource:
    """Several images, lazily concatenated along the channel axis."""

    def __init__(self, means: Sequence[ImageSource]) -> None:
        channels, height, width = means[0].shape
        self.means, self.shape = means, torch.Size([len(means) * channels, height, width])

    def __getitem__(self, window: Window) -> Tensor:
        return torch.cat([mean[window] for mean in self.means])
