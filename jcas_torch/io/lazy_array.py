"""Lazily indexed arrays, which need not fit in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Protocol

import numpy as np

from jcas_torch.geometry import Window
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import fits_in_memory

SAMPLE_WINDOWS_PER_AXIS = 5
"""A large array is sampled on a grid with this many windows per axis."""


class LazyArray(Protocol):
    """An indexable array of per-pixel values, such as a NumPy or Zarr array."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, window: Any, /) -> Any: ...


@dataclass(frozen=True)
class ArrayView:
    """A `LazyArray` that calls `read_window` when it is indexed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_window: Callable[[Any], np.ndarray]

    def __getitem__(self, window: Any) -> np.ndarray:
        return self.read_window(window)


def make_lookup_view(indices: LazyArray, table: np.ndarray) -> ArrayView:
    """Return a lazy view of `table[indices]`."""
    return ArrayView(indices.shape, table.dtype, lambda window: table[indices[window]])


def make_strided_view(array: LazyArray, step: int) -> ArrayView:
    """Return a lazy view of `array`, subsampled with stride `step` along each axis."""

    def read_window(window: Window) -> np.ndarray:
        return array[Window(slice(span.start, span.stop, step) for span in window.scale_up(step).spans)]

    return ArrayView(Window.from_size(array.shape).scale_down(step).size, array.dtype, read_window)


def read_whole_array(array: LazyArray) -> np.ndarray:
    return array[Window.from_size(array.shape)]


def get_block_size(size: Sequence[int]) -> int:
    """Return the block size for an array of shape `size`. It is smaller for 3D than for 2D arrays."""
    return get_limits().array_block_size // (1 if len(size) == 2 else 8)


def allocate_zeros(size: Sequence[int], dtype: type[np.generic]) -> Any:
    """Return a writable array of zeros. For a large 2D image, it is a compressed in-memory Zarr array."""
    if len(size) > 2 or fits_in_memory(size[0], size[1]):
        return np.zeros(size, dtype)
    import zarr

    return zarr.create_array({}, shape=tuple(size), dtype=dtype, chunks=(512, 512))


def compute_pyramid_steps(size: Sequence[int]) -> list[int]:
    """Return the subsampling stride of each pyramid level, starting with 1 for the full resolution."""
    steps = (4**level for level in range(16))
    return [step for step in steps if step == 1 or max(size) / step >= get_limits().min_overview_size]


def get_sample_windows(size: Sequence[int]) -> list[Window]:
    """Return small, equally sized windows that are evenly spaced over an array of shape `size`."""

    def sample_axis(length: int) -> list[slice]:
        window_size = min(length, get_limits().sample_window_size)
        starts = (
            (2 * index + 1) * (length - window_size) // (2 * SAMPLE_WINDOWS_PER_AXIS)
            for index in range(SAMPLE_WINDOWS_PER_AXIS)
        )
        return [slice(start, start + window_size) for start in starts]

    return list(map(Window, product(*map(sample_axis, size))))


def make_slice_windows(slice_count: int, size: Sequence[int]) -> list[Window]:
    """Return one window for each slice of a stack whose slices have shape `size`."""
    return [Window.from_corner((slice_index, 0, 0), (1, *size)) for slice_index in range(slice_count)]
