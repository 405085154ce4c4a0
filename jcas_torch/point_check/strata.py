"""Stratified sampling of pixels, by predicted class and by distance to the nearest predicted boundary."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.geometry import Tile, Window
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.limits import get_limits
from jcas_torch.utils.progress import track_progress

DISTANCE_BIN_STARTS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64])
"""The smallest city-block distance, in pixels, of each histogram bin. The last bin is unbounded."""

BIN_COUNT = len(DISTANCE_BIN_STARTS)

BIN_BY_DISTANCE = (np.searchsorted(DISTANCE_BIN_STARTS, np.arange(256), "right") - 1).astype(np.uint8)

BLOCK_TO_MARGIN_RATIO = 32
"""The default block size then has a margin of 64 pixels, within which every distance bin is exact."""

DISTANCE_EXPONENT = -0.25
"""The sampling density is proportional to this power of 1 + distance, since errors cluster at boundaries."""

CLASS_AREA_EXPONENT = -0.4
"""The density is also proportional to this power of the class's area, so that rare classes get points."""

MAX_STRATA_PER_CLASS = 4

POINTS_PER_STRATUM = 5
"""A class is divided only into as many strata as get about this many points each."""

INITIAL_POINTS_PER_STRATUM = 2
"""Each stratum gets this many points before any gets more, since one point cannot show its variance."""

GOLDEN_RATIO_FRACTION = (math.sqrt(5) - 1) / 2


class MaskBlock(NamedTuple):
    """The unit of reading: a tile of a 2D mask or of one slice."""

    image_index: int
    slice_index: int
    tile: Tile


class SamplePoint(NamedTuple):
    stratum: int
    image_index: int
    slice_index: int
    """0 in a 2D image."""
    row: int
    column: int


class Stratification:
    """A partition of the labelled pixels of several masks, of which only one block is in memory at a time.

    A pixel's rank is its index within its stratum, in the order of images, blocks, rows and columns.
    """

    def __init__(
        self, mask_openers: Sequence[Callable[[], LazyArray]], class_count: int, point_count: int
    ) -> None:
        """Scan the masks, and choose strata that suit a sample of `point_count` points."""
        self._open_mask = lru_cache(maxsize=1)(lambda image_index: mask_openers[image_index]())
        self.blocks: list[MaskBlock] = []
        block_histograms = []
        for image_index in track_progress(range(len(mask_openers)), "Scanning masks"):
            for block in track_progress(self._split_mask(image_index), "Scanning blocks"):
                bin_counts = np.bincount(self._read_bins(block).ravel(), minlength=class_count * BIN_COUNT)
                self.blocks.append(block)
                block_histograms.append(bin_counts[: class_count * BIN_COUNT].astype(np.uint32))
        histograms = np.stack(block_histograms)
        bin_strata, self.allocation = _merge_bins(histograms.sum(0, dtype=np.int64), point_count)
        """The fraction of the points that each stratum gets."""
        self._stratum_by_bin = np.full((UNLABELLED + 1) * BIN_COUNT, -1, np.int16)
        self._stratum_by_bin[: len(bin_strata)] = bin_strata
        self._block_sizes = np.stack(
            [
                histograms[:, bin_strata == stratum].sum(1, dtype=np.int64)
                for stratum in range(len(self.allocation))
            ],
            1,
        )
        self.sizes = self._block_sizes.sum(0)
        """The pixel count of each stratum."""

    def read_strata(self, block: MaskBlock) -> np.ndarray:
        """Return the stratum of each pixel in the core of `block`, or -1 at no-data."""
        return self._stratum_by_bin[self._read_bins(block)]

    def draw_ranks(self, point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the strata and ranks of up to `point_count` distinct pixels.

        Every prefix of the result is itself a stratified sample with about the proportions of `allocation`.
        """
        ranks, priorities = [], []
        for size, fraction, stratum_rng in zip(
            self.sizes, self.allocation, rng.spawn(len(self.sizes)), strict=True
        ):
            count = math.ceil(fraction * point_count) + INITIAL_POINTS_PER_STRATUM
            ranks.append(_draw_spread_ranks(size, count, stratum_rng))
            # The jitter interleaves the strata at random, so the order reveals no point's predicted class.
            steps = np.arange(len(ranks[-1])) + stratum_rng.random(len(ranks[-1]))
            is_initial = steps < INITIAL_POINTS_PER_STRATUM
            priorities.append(np.where(is_initial, steps - INITIAL_POINTS_PER_STRATUM, steps / fraction))
        order = np.concatenate(priorities).argsort()[:point_count]
        return np.arange(len(ranks)).repeat(list(map(len, ranks)))[order], np.concatenate(ranks)[order]

    def locate_points(self, strata: np.ndarray, ranks: np.ndarray) -> list[SamplePoint]:
        """Return the pixels with `strata` and `ranks`. Only the blocks that contain one are read."""
        block_ends = self._block_sizes.cumsum(0).T.copy()
        block_indices = np.array(
            [
                block_ends[stratum].searchsorted(rank, "right")
                for stratum, rank in zip(strata, ranks, strict=True)
            ]
        )
        block_ranks = ranks - block_ends[strata, block_indices] + self._block_sizes[block_indices, strata]
        points: dict[int, SamplePoint] = {}
        for block_index in track_progress(np.unique(block_indices), "Sampling points"):
            block, is_in_block = self.blocks[block_index], block_indices == block_index
            pixel_strata, (top, left) = self.read_strata(block), block.tile.core.corner
            for stratum in np.unique(strata[is_in_block]).tolist():
                pixel_indices = np.flatnonzero(pixel_strata == stratum)
                for index in np.flatnonzero(is_in_block & (strata == stratum)).tolist():
                    row, column = divmod(int(pixel_indices[block_ranks[index]]), pixel_strata.shape[1])
                    points[index] = SamplePoint(
                        stratum, block.image_index, block.slice_index, top + row, left + column
                    )
        return [points[index] for index in range(len(points))]

    def _split_mask(self, image_index: int) -> list[MaskBlock]:
        *stack_shape, height, width = self._open_mask(image_index).shape
        block_size = get_limits().array_block_size
        tiles = Window.from_size((height, width)).split_tiles(block_size, block_size // BLOCK_TO_MARGIN_RATIO)
        return [
            MaskBlock(image_index, index, tile) for index in range(math.prod(stack_shape)) for tile in tiles
        ]

    def _read_bins(self, block: MaskBlock) -> np.ndarray:
        """Return label × `BIN_COUNT` + distance bin, for each pixel in the core of `block`."""
        mask, window = self._open_mask(block.image_index), block.tile.window
        if len(mask.shape) == 3:
            labels = mask[Window([slice(block.slice_index, block.slice_index + 1), *window.spans])][0]
        else:
            labels = mask[window]
        is_interior = cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
        distances = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L1, 3, dstType=cv2.CV_8U)
        core = block.tile.core_in_window
        return labels[core].astype(np.uint16) * BIN_COUNT + BIN_BY_DISTANCE[distances[core]]


def _merge_bins(histogram: np.ndarray, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Merge each class's distance bins into strata that get about equal numbers of points.

    Return the stratum of each bin of `histogram`, or -1 if it is empty, and each stratum's allocation.
    """
    counts = histogram.reshape(-1, BIN_COUNT)
    class_areas = counts.sum(1, keepdims=True).clip(min=1)
    masses = counts * (1 + DISTANCE_BIN_STARTS) ** DISTANCE_EXPONENT * class_areas**CLASS_AREA_EXPONENT
    masses /= masses.sum()
    labels, bins = counts.nonzero()
    class_masses = masses.sum(1)[labels]
    level_counts = (point_count * class_masses // POINTS_PER_STRATUM).clip(1, MAX_STRATA_PER_CLASS)
    levels = (level_counts * (masses.cumsum(1) - masses / 2)[labels, bins] / class_masses).astype(int)
    strata = np.full(counts.shape, -1)
    strata[labels, bins] = np.unique(labels * BIN_COUNT + levels, return_inverse=True)[1]
    return strata.ravel(), np.bincount(strata[labels, bins], masses[labels, bins])


def _draw_spread_ranks(size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to `count` distinct ranks below `size`, each of which is uniformly distributed.

    They are a golden-ratio sequence with a random cyclic shift, so every prefix is spread evenly over images.
    """
    offsets = (np.arange(count) * GOLDEN_RATIO_FRACTION % 1 * size).astype(np.int64)
    first_indices = np.sort(np.unique(offsets, return_index=True)[1])
    return (offsets[first_indices] + rng.integers(size)) % size
