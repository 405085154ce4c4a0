"""Tile-by-tile access to the caller's arrays, which are 2-D images or stacks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch.errors import InputError
from jcas_torch.features.filter_bank import PYRAMID_PERIOD
from jcas_torch.geometry import Tile, Tiling, Window
from jcas_torch.io.lazy_array import get_sample_windows
from jcas_torch.preprocessing.validation import describe_value
from jcas_torch.unary.pixel.classifier import CONTEXT_MARGIN_PIXELS


class TileId(NamedTuple):
    """Identifies one tile of one slice of one image."""

    image_index: int
    slice_index: int
    """0 in a 2-D image."""
    tile_index: int


class TileStrokes(NamedTuple):
    """The annotated pixels of one tile."""

    coordinates: Tensor
    """N×2 (row, column), relative to the tile's window, in row-major order."""
    values: Tensor

    @property
    def pixel_keys(self) -> Tensor:
        """An int64 for each pixel that uniquely encodes its coordinates and value."""
        return (self.coordinates[:, 0] << 42) + (self.coordinates[:, 1] << 21) + self.values


def collect_class_values(strokes: Mapping[TileId, TileStrokes]) -> Tensor:
    return torch.cat([tile_strokes.values for tile_strokes in strokes.values()]).unique()


class ArrayLayout(NamedTuple):
    """The axis order of the arrays. The channel axis is optional."""

    stacked: bool = False
    channel_axis: int = -1

    @classmethod
    def from_shapes(cls, strokes_shape: Sequence[int], image_shape: Sequence[int]) -> "ArrayLayout":
        """Infer the layout. A third image axis may be depth or channels, but strokes have no channel axis."""
        channels_first = (
            image_shape[:-1] != strokes_shape
            and (*image_shape[:-3], *image_shape[-2:]) == strokes_shape != image_shape
        )
        return cls(len(strokes_shape) == 3, -3 if channels_first else -1)


class TiledImages:
    """Tiles of `images`, which need only a shape and slicing, so may be Zarr, Dask or other lazy arrays."""

    def __init__(
        self, images: Sequence[Any], layout: ArrayLayout, tile_size: int, tile_limit_bytes: float
    ) -> None:
        """Limit tiles to `tile_size` pixels per axis and to about `tile_limit_bytes` of features."""
        self.images, self.layout = images, layout
        self._tile_size, self._tile_limit_bytes = tile_size, tile_limit_bytes
        self._get_array = lru_cache(maxsize=1)(self._load_array)
        self._get_full_shape = cache(self._read_full_shape)

    def get_shape(self, image_index: int) -> tuple[int, ...]:
        """Return (H, W), or (D, H, W) for a stack."""
        return self._get_full_shape(image_index)[-3 - self.layout.stacked : -1]

    def count_slices(self, image_index: int) -> int:
        return self._get_full_shape(image_index)[0]

    def list_tiles(self, image_index: int) -> list[Tile]:
        _, height, width, channel_count = self._get_full_shape(image_index)
        # Four float32 responses per channel plus 20 others. In a stack, slice context adds twice as many.
        pixel_bytes = 16 * (channel_count + 5) * (3 if self.layout.stacked else 1)
        tile_size = max(
            2 * CONTEXT_MARGIN_PIXELS,
            min(self._tile_size, math.isqrt(int(self._tile_limit_bytes / pixel_bytes))),
        )
        return Tiling(tile_size).make_tiles((height, width), CONTEXT_MARGIN_PIXELS, PYRAMID_PERIOD)

    def resolve_region(self, image_index: int, region: tuple[slice, ...] | None) -> Window:
        """Return the window that `region` selects, with NumPy slicing semantics. None selects everything."""
        shape = self.get_shape(image_index)
        region = (slice(None),) * len(shape) if region is None else region
        if not (
            isinstance(region, tuple)
            and len(region) == len(shape)
            and all(isinstance(span, slice) and span.step in (None, 1) for span in region)
        ):
            raise InputError(f"region: expected {len(shape)} slices with step 1, as from numpy.s_")
        ranges = [range(length)[span] for span, length in zip(region, shape, strict=True)]
        return Window(slice(indices.start, indices.start + len(indices)) for indices in ranges)

    def iter_overlapping_tiles(
        self, image_index: int, window: Window | None = None
    ) -> Iterator[tuple[TileId, Tile, Window]]:
        """Yield the id, the tile and the intersection with its core, for each tile that overlaps `window`.

        In a stack, `window` and the intersections have three axes. The default window is the whole image.
        """
        *depth_spans, rows, columns = (window or Window.from_size(self.get_shape(image_index))).spans
        slice_indices = range(depth_spans[0].start, depth_spans[0].stop) if depth_spans else range(1)
        for slice_index, (tile_index, tile) in product(
            slice_indices, enumerate(self.list_tiles(image_index))
        ):
            pairs = zip(tile.core.spans, (rows, columns), strict=True)
            spans = [slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
            intersection = Window([slice(slice_index, slice_index + 1), *spans] if depth_spans else spans)
            if min(intersection.size) > 0:
                yield TileId(image_index, slice_index, tile_index), tile, intersection

    def get_central_tile(self, image_index: int) -> TileId:
        centre = Window(slice(length // 2, length // 2 + 1) for length in self.get_shape(image_index))
        return next(self.iter_overlapping_tiles(image_index, centre))[0]

    def read_tile(self, tile_id: TileId) -> np.ndarray:
        """Read the H×W×C pixels in the window of `tile_id`."""
        window = self.list_tiles(tile_id.image_index)[tile_id.tile_index].window
        return self._read_window(tile_id.image_index, tile_id.slice_index, window)

    def is_single_tile(self, image_index: int) -> bool:
        return self.count_slices(image_index) == len(self.list_tiles(image_index)) == 1

    def read_sample(self, image_index: int) -> np.ndarray:
        """Read small windows from all over an image or stack, concatenated vertically as H×W×C."""
        windows = get_sample_windows(self.get_shape(image_index)[-2:])
        # Shuffle the slices, so that a window's depth is independent of its row.
        slice_indices = np.linspace(0, self.count_slices(image_index) - 1, len(windows)).round().astype(int)
        np.random.default_rng(0).shuffle(slice_indices)
        return np.concatenate(
            list(map(partial(self._read_window, image_index), slice_indices.tolist(), windows))
        )

    def _read_window(self, image_index: int, slice_index: int, window: Window) -> np.ndarray:
        array, (stacked, axis) = self._get_array(image_index), self.layout
        index: list[Any] = [*[slice_index] * stacked, *window.spans]
        if len(array.shape) == len(index):
            return np.asarray(array[tuple(index)])[..., None]
        index.insert(len(index) + 1 + axis, slice(0, array.shape[axis]))
        return np.moveaxis(np.asarray(array[tuple(index)]), axis, -1)

    def _read_full_shape(self, image_index: int) -> tuple[int, ...]:
        """Return (D, H, W, C)."""
        shape, (stacked, axis) = list(self._get_array(image_index).shape), self.layout
        channel_count = shape.pop(axis) if len(shape) > 2 + stacked else 1
        return (*[1] * (not stacked), *shape, channel_count)

    def _load_array(self, image_index: int) -> Any:
        array = validate_array(self.images[image_index], image_index)
        if len(array.shape) - self.layout.stacked not in (2, 3):
            axes = "D×H×W" if self.layout.stacked else "H×W"
            raise InputError(
                f"images[{image_index}]: expected {axes} or {axes}×C, not {describe_value(array)}"
            )
        return array


def validate_array(image: Any, image_index: int) -> Any:
    if not (hasattr(image, "shape") and hasattr(image, "dtype") and math.prod(image.shape)):
        raise InputError(f"images[{image_index}]: expected a non-empty array, not {type(image).__name__}")
    return image
