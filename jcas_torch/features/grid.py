"""The grid of square cells on which visual words and boosted scores are defined."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.constants import MAX_CLASSES, MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.features.filters import upsample_bilinearly
from jcas_torch.geometry import Window

MAX_CELL_SIZE = 4
"""Images are downsampled until a cell is at most this wide, so descriptors scale with the cells."""

DEFAULT_CELLS_PER_IMAGE = 8000
"""The grid resolution if no class is thin."""

MAX_TOTAL_CELLS = 5_000_000
"""The grid is coarsened until the training images have at most this many cells, which bounds the run time."""

MAX_COARSENING_FACTOR = 2
"""The maximum factor by which that limit increases the stride. Beyond it, the thinnest class is missed."""

MIN_BOUNDARY_LENGTH = 200
"""A class with at most this total boundary length over all masks is too small to set the grid resolution."""


class MaskStatistics:
    """The sizes of a set of masks, and each class's area and length of boundary with other classes."""

    def __init__(self, masks: Iterable[Tensor] = ()) -> None:
        self.pixel_counts: list[int] = []
        self.class_areas, self.boundary_lengths = torch.zeros(2, MAX_CLASSES + 1)
        for mask in masks:
            self.add_mask(mask)

    def add_mask(self, mask: Tensor) -> None:
        self.pixel_counts.append(mask.numel())
        self.class_areas += torch.bincount(mask.flatten(), minlength=MAX_CLASSES + 1).cpu()
        for labels, neighbours in (mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1]):
            is_boundary = (labels != neighbours) & (labels != UNLABELLED) & (neighbours != UNLABELLED)
            boundary_labels = torch.cat([labels[is_boundary], neighbours[is_boundary]])
            self.boundary_lengths += torch.bincount(boundary_labels, minlength=MAX_CLASSES + 1).cpu()

    @property
    def is_sparse(self) -> bool:
        """Whether the masks are scribbles rather than dense labels."""
        return bool(self.class_areas[:MAX_CLASSES].sum() < MIN_DENSE_COVERAGE * sum(self.pixel_counts))

    @property
    def class_widths(self) -> Tensor:
        """The mean width of each class in pixels, 2 · area / boundary length, or zero if it is absent."""
        return (2 * self.class_areas / self.boundary_lengths.clamp(min=1))[:MAX_CLASSES]

    @property
    def min_class_width(self) -> float:
        """The minimum over the classes of their mean width in pixels: infinite if no two classes touch."""
        is_large_enough = self.boundary_lengths[:MAX_CLASSES] > MIN_BOUNDARY_LENGTH
        return min(self.class_widths[is_large_enough].tolist(), default=math.inf)


@dataclass(frozen=True)
class CellGrid:
    """Cell (i, j) covers the `stride`×`stride` pixels from (i·stride, j·stride). The last may be partial."""

    stride: int

    @classmethod
    def from_mask_statistics(cls, mask_statistics: MaskStatistics, detailed: bool = True) -> Self:
        """Return a grid that resolves the thinnest class, coarsened for a large dataset.

        Pass `detailed=False` if a pixel classifier provides the detail. The grid then has at most four
        times the default cell count, no more than that count for scribbles, and a cell is a single pixel only
        in a tiny image.
        """
        default_stride = math.sqrt(median(mask_statistics.pixel_counts) / DEFAULT_CELLS_PER_IMAGE)
        # Scribbles label few cells, and do not reveal the width of a class.
        target_stride = min(
            default_stride / 2 if mask_statistics.is_sparse else default_stride,
            mask_statistics.min_class_width / 1.5,
        )
        if not detailed:
            min_stride = default_stride if mask_statistics.is_sparse else default_stride / 2
            target_stride = max(target_stride, min_stride, min(2, default_stride))
        fine_stride = max(1, round(target_stride))
        return cls(
            min(
                max(fine_stride, math.ceil(math.sqrt(sum(mask_statistics.pixel_counts) / MAX_TOTAL_CELLS))),
                MAX_COARSENING_FACTOR * fine_stride,
            )
        )

    @property
    def cell_size(self) -> int:
        """The size of a cell in the images that `resample_images` returns."""
        return self.stride if self.stride <= MAX_CELL_SIZE else min(MAX_CELL_SIZE, round(self.stride / 2))

    def get_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the row and column counts of the cells that cover a `height`×`width` image."""
        return -(-height // self.stride), -(-width // self.stride)

    def resample_images(self, images: Tensor) -> Tensor:
        """Pad and downsample B×C×H×W `images` to exactly `cell_size`×`cell_size` pixels per cell."""
        images = F.pad(images, self._get_padding(images), mode="replicate")
        if self.cell_size == self.stride:
            return images
        size = [length * self.cell_size for length in self.get_shape(*images.shape[-2:])]
        return F.interpolate(images, size, mode="bilinear", antialias=True)

    def downsample_labels(self, mask: Tensor) -> Tensor:
        """Give each cell the label of its most central labelled pixel, so that no thin scribble is missed."""
        cells = F.pixel_unshuffle(F.pad(mask, self._get_padding(mask), value=UNLABELLED)[None], self.stride)
        offsets = torch.arange(self.stride, device=mask.device)[:, None] - (self.stride - 1) / 2
        # At an even stride four pixels tie. Always taking the same one would shift every boundary.
        row_distances, column_distances = (
            (offsets + torch.arange(n, device=mask.device) % 2 / 2 - 0.25).square() for n in cells.shape[1:]
        )
        distances = (row_distances[:, None, :, None] + column_distances[:, None]).flatten(0, 1)
        return cells.gather(0, distances.masked_fill_(cells == UNLABELLED, torch.inf).min(0, True).indices)[0]

    def pool_maps(self, maps: Tensor) -> Tensor:
        """Average L×H×W `maps` over each cell."""
        return F.avg_pool2d(maps, self.stride, ceil_mode=True)

    def upsample_scores(self, scores: Tensor, size: Sequence[int]) -> Tensor:
        """Interpolate L×h×w cell `scores` to L×H×W pixels, where (H, W) is `size`."""
        return upsample_bilinearly(scores, self.stride, size)

    def sample_maps(
        self, maps: Tensor, size: Sequence[int], cell_window: Window, mode: str = "bilinear"
    ) -> Tensor:
        """Resample D×a×b `maps` that span an image of `size` pixels to the cells in `cell_window`."""
        y, x = (
            (2 * torch.arange(span.start, span.stop, device=maps.device) + 1) * self.stride / length - 1
            for span, length in zip(cell_window.spans, size, strict=True)
        )
        coordinates = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        return F.grid_sample(maps[None].float(), coordinates[None], mode, "border", align_corners=False)[0]

    def _get_padding(self, images: Tensor) -> tuple[int, int, int, int]:
        return 0, -images.shape[-1] % self.stride, 0, -images.shape[-2] % self.stride
