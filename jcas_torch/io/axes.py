"""Mapping from an array's named axes to image rows, columns, channels and stack slices."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.raster import StackLayout


class AxisLayout(NamedTuple):
    """The role of each axis of an array. Every axis that is not listed here is a channel axis."""

    shape: tuple[int, ...]
    row_axis: int
    column_axis: int
    stack_axes: tuple[int, ...] = ()
    """Indices of the axes that enumerate slices, with time before depth."""
    stack_axis_codes: str = ""
    """One code for each of `stack_axes`: T (time), Z (depth) or Q (unknown)."""

    @classmethod
    def from_axis_codes(cls, path: Path, axis_codes: str, shape: Sequence[int]) -> Self:
        """Build the layout from `axis_codes`, one tifffile code per axis. Q and I are unknown axes."""
        shape, axis_codes = tuple(shape), axis_codes.replace("I", "Q")
        if axis_codes == "QYX" and shape[2] <= 16 < min(shape[:2]):
            # An H×W×C array saved without axis names: a last axis of at most 16 cannot be the width.
            return cls(shape, 0, 1)
        stack_axes = [axis for axis, code in enumerate(axis_codes) if shape[axis] > 1 and code not in "YXCS"]
        for axis in stack_axes:
            if axis_codes[axis] not in "TZQ":
                raise InputError(
                    f"{path}: has {shape[axis]} images along axis {axis_codes[axis]}, which is not depth, "
                    "time or channels; save each image as a separate file"
                )
        stack_axes.sort(key=lambda axis: axis_codes[axis] != "T")
        stack_axis_codes = "".join(axis_codes[axis] for axis in stack_axes)
        return cls(shape, axis_codes.index("Y"), axis_codes.index("X"), tuple(stack_axes), stack_axis_codes)

    @property
    def size(self) -> tuple[int, int]:
        return self.shape[self.row_axis], self.shape[self.column_axis]

    @property
    def slice_count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.stack_axes)

    @property
    def channel_count(self) -> int:
        return math.prod(self.shape) // math.prod(self.size) // self.slice_count

    def get_stack_layout(
        self, aspect_ratio: float | None = None, is_stated: bool = True
    ) -> StackLayout | None:
        """Return the stack layout, or None for a 2D image. A missing or invalid `aspect_ratio` becomes 1.

        `is_stated` is whether `aspect_ratio` is from the file's slice spacing, and not a format's default.
        """
        if not self.stack_axes:
            return None
        # With two unknown axes, the first is treated as time, as in napari.
        time_count = (
            self.shape[self.stack_axes[0]] if self.stack_axis_codes == "T" or len(self.stack_axes) > 1 else 1
        )
        if not (aspect_ratio and 0 < aspect_ratio < math.inf):
            aspect_ratio, is_stated = 1, False
        return StackLayout(
            time_count,
            self.slice_count // time_count,
            aspect_ratio,
            "Q" not in self.stack_axis_codes,
            self.stack_axes[0] > self.stack_axes[-1],
            has_slice_spacing=is_stated,
        )

    def build_index(
        self, window: Window, other_axes_index: slice | int = slice(None)
    ) -> tuple[slice | int, ...]:
        """Return the array index that selects `window`, with `other_axes_index` on the remaining axes."""
        slices_by_axis = {self.row_axis: window.spans[0], self.column_axis: window.spans[1]}
        return tuple(slices_by_axis.get(axis, other_axes_index) for axis in range(len(self.shape)))

    def read_pixels(self, array: LazyArray, window: Window) -> np.ndarray:
        """Read `window` of `array` as H×W×C. The slices of a stack are concatenated vertically."""
        pixels = np.moveaxis(array[self.build_index(window)], self._axis_order, range(len(self._axis_order)))
        pixels = pixels.reshape(-1, pixels.shape[len(self.stack_axes) + 1], self.channel_count)
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    def restore_axis_order(self, slices: np.ndarray) -> np.ndarray:
        """Rearrange N×H×W `slices` to the array's axis order, with one channel."""
        sizes = [self.shape[axis] for axis in self._axis_order]
        expanded = slices.reshape(*sizes, *[1] * (len(self.shape) - len(sizes)))
        return np.moveaxis(expanded, range(len(sizes)), self._axis_order)

    @property
    def _axis_order(self) -> tuple[int, ...]:
        return *self.stack_axes, self.row_axis, self.column_axis
