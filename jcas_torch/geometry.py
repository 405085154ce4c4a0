"""Windows on arrays, and their splitting into overlapping tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any, NamedTuple, Self

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor


MAX_UNTILED_AREA_RATIO = 1.5
"""An image with up to this multiple of a tile's pixel count is not split."""

HORIZONTAL_FLIP_AXES, ROTATE_180_AXES = (-1,), (-2, -1)
"""The axes that a horizontal flip and a 180° rotation reverse."""


class Window(tuple[Any, ...]):
    """An N-dimensional box. As an index, it selects its `spans` from the last N axes of an array.

    The last two spans are the rows and the columns. In a stack, the first of three selects slices.
    """

    __slots__ = ()

    def __new__(cls, spans: Iterable[slice]) -> Self:
        """Each of the `spans` must have an explicit start and stop."""
        return super().__new__(cls, (..., *spans))

    def __getnewargs__(self) -> tuple[tuple[slice, ...]]:
        return (self.spans,)

    @classmethod
    def from_corner(cls, corner: Sequence[int], size: Sequence[int]) -> Self:
        return cls(slice(start, start + length) for start, length in zip(corner, size, strict=True))

    @classmethod
    def from_size(cls, size: Sequence[int]) -> Self:
        return cls(slice(0, length) for length in size)

    @property
    def spans(self) -> tuple[slice, ...]:
        return self[1:]

    @property
    def corner(self) -> tuple[int, ...]:
        return tuple(span.start for span in self.spans)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(span.stop - span.start for span in self.spans)

    def scale_up(self, factor: int) -> Window:
        """Convert a window of cells to pixels. The result may extend beyond the image."""
        return Window(slice(span.start * factor, span.stop * factor) for span in self.spans)

    def scale_down(self, factor: int) -> Window:
        """Convert a window of pixels to the cells that it intersects."""
        return Window(slice(span.start // factor, -(-span.stop // factor)) for span in self.spans)

    def add_margin(self, margin: int, size: Sequence[int]) -> Window:
        """Extend the window by `margin` on every side, clipped to an array of shape `size`."""
        return Window(
            slice(max(0, span.start - margin), min(length, span.stop + margin))
            for span, length in zip(self.spans, size, strict=True)
        )

    def make_relative_to(self, outer: Window) -> Window:
        """Return the same box in coordinates relative to the corner of `outer`."""
        offsets = [start - origin for start, origin in zip(self.corner, outer.corner, strict=True)]
        return Window.from_corner(offsets, self.size)

    def split_tiles(self, tile_size: int, margin: int = 0, period: int = 1) -> list[Tile]:
        """Split the window evenly into tiles, in row-major order, whose cores are at most about `tile_size`.

        A tile's window has at least `margin` around its core, within this window. It starts at a multiple of
        `period` from this window's corner, and its lengths equal this window's modulo `period`. A grid with
        that stride therefore aligns with a tile as with this window, whether corner-aligned or centred.
        """
        margin = -(-margin // period) * period

        def split_axis(span: slice) -> Iterator[tuple[slice, slice]]:
            length = span.stop - span.start
            period_count = max(1, length // period)
            tile_count = min(period_count, -(-length // tile_size))
            starts = [span.start + index * period_count // tile_count * period for index in range(tile_count)]
            for start, stop in pairwise([*starts, span.stop]):
                outer = slice(
                    max(span.start, start - margin), min(span.stop, stop + margin + length % period)
                )
                yield slice(start, stop), outer

        return [
            Tile(*map(Window, zip(*spans, strict=True))) for spans in product(*map(split_axis, self.spans))
        ]

    def split_blocks(self, block_size: int) -> list[Window]:
        """Return the cores of `split_tiles`."""
        return [tile.core for tile in self.split_tiles(block_size)]


class Tile(NamedTuple):
    """Results are computed on `window` and written to `core`. The cores of an image do not overlap."""

    core: Window
    window: Window

    @property
    def core_in_window(self) -> Window:
        """`core` in coordinates relative to `window`."""
        return self.core.make_relative_to(self.window)


class NormalizedBox(NamedTuple):
    """The bounding box of a crop, as fractions of its image's height and width."""

    top: float = 0
    left: float = 0
    height: float = 1
    width: float = 1

    def locate_window(self, window: Window, size: Sequence[int]) -> NormalizedBox:
        """Return the box of `window`, which lies in this crop of `size` pixels."""
        (y, x), (rows, columns) = window.corner, window.size
        top, left = self.top + self.height * y / size[0], self.left + self.width * x / size[1]
        return NormalizedBox(top, left, self.height * rows / size[0], self.width * columns / size[1])

    def flip_axes(self, axes: Sequence[int]) -> NormalizedBox:
        """Return the box in the image reversed along `axes`: -2 for rows and -1 for columns."""
        top = 1 - self.top - self.height if -2 in axes else self.top
        return self._replace(top=top, left=1 - self.left - self.width if -1 in axes else self.left)


FULL_IMAGE_BOX = NormalizedBox()


@dataclass(frozen=True)
class Tiling:
    tile_size: int = 1024
    """The approximate maximum height and width of a core, in pixels."""

    def fits_one_tile(self, size: Sequence[int]) -> bool:
        return size[0] * size[1] <= MAX_UNTILED_AREA_RATIO * self.tile_size**2

    def make_tiles(self, size: Sequence[int], margin: int = 0, period: int = 1) -> list[Tile]:
        """Return `Window.split_tiles` of an image of `size`, or one tile if the image is not much larger."""
        return Window.from_size(size).split_tiles(
            max(size) if self.fits_one_tile(size) else self.tile_size, margin, period
        )


def subsample_pixels(maps: Tensor, max_pixels: int) -> Tensor:
    """Return a strided view of …×H×W `maps` with at most about `max_pixels` pixels."""
    step = math.ceil(math.sqrt(math.prod(maps.shape[-2:]) / max_pixels))
    return maps[..., ::step, ::step]
