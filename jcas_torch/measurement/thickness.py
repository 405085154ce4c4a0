"""Local thickness: the diameter of the largest ball that contains a pixel and fits in its object."""

import math
from functools import cached_property

import numpy as np
from edt import edt

from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, allocate_zeros, get_block_size
from jcas_torch.runtime.jit import compile_kernel

BLOCK_SIZE_PER_RADIUS = 16
"""A block's context contains every ball whose radius is at most the block size divided by this."""

MAX_RIDGE_SLOPE = 0.9
"""The distance map has a slope of 1 except on its ridges, which are the centres of the maximal balls."""


class ThicknessMap:
    """The local thickness of `object_ids`, in the unit of `spacing`, computed when a `Window` is indexed.

    A ball that does not fit in a block's context is found in a copy at half the resolution, recursively.
    """

    def __init__(self, object_ids: LazyArray, spacing: tuple[float, ...]) -> None:
        self.object_ids, self.size = object_ids, object_ids.shape
        self.unit = min(spacing)
        self.spacing = tuple(length / self.unit for length in spacing)
        self.max_radius = max(2, get_block_size(self.size) // BLOCK_SIZE_PER_RADIUS)
        self.factors = tuple(2 if length < 2 else 1 for length in self.spacing)
        """The downsampling factor of each axis."""

    def __getitem__(self, window: Window) -> np.ndarray:
        context = window.add_margin(2 * self.max_radius, self.size)
        ids = np.ascontiguousarray(self.object_ids[context], np.uint32)
        volume_shape, spacing = (1, *ids.shape)[-3:], np.array((math.inf, *self.spacing)[-3:])
        distances = edt(ids, self.spacing, black_border=True).reshape(volume_shape)
        thickness, is_ridge = _find_balls(ids.reshape(volume_shape), distances, spacing)
        centres = np.argwhere(is_ridge)[np.argsort(-thickness[is_ridge])]
        _paint_balls(thickness, ids.reshape(volume_shape), centres, distances, spacing)
        thickness = thickness.reshape(ids.shape)[window.make_relative_to(context)]
        if context.size != self.size and distances.max() >= self.max_radius:
            coarse_thickness = self._read_coarse_thickness(window)
            thickness = np.maximum(thickness, coarse_thickness * (coarse_thickness > 2 * self.max_radius))
        return self.unit * thickness

    def _read_coarse_thickness(self, window: Window) -> np.ndarray:
        indices = [
            np.arange(span.start, span.stop) // f for span, f in zip(window.spans, self.factors, strict=True)
        ]
        values = self._coarse_thickness[Window(slice(int(index[0]), int(index[-1]) + 1) for index in indices)]
        return values[np.ix_(*(index - index[0] for index in indices))]

    @cached_property
    def _coarse_thickness(self) -> LazyArray:
        """The thickness at the lower resolution, where a cell is in an object if all of its pixels are."""
        size = [math.ceil(length / factor) for length, factor in zip(self.size, self.factors, strict=True)]
        blocks = Window.from_size(size).split_blocks(get_block_size(size))
        coarse_ids, thickness = allocate_zeros(size, np.uint32), allocate_zeros(size, np.float32)
        for block in blocks:
            spans = (slice(s.start * f, s.stop * f) for s, f in zip(block.spans, self.factors, strict=True))
            ids = self.object_ids[Window(spans).add_margin(0, self.size)]
            for axis in np.flatnonzero(np.equal(self.factors, 2)):
                starts = np.arange(0, ids.shape[axis], 2)
                lowest_ids = np.minimum.reduceat(ids, starts, axis)
                ids = lowest_ids * (lowest_ids == np.maximum.reduceat(ids, starts, axis))
            coarse_ids[block] = ids
        coarse_map = ThicknessMap(coarse_ids, tuple(np.multiply(self.spacing, self.factors).tolist()))
        for block in blocks:
            # On average, downsampling erodes each side of an object by half a pixel.
            thickness[block] = coarse_map[block] + 1
        return thickness


@compile_kernel
def _find_balls(ids: np.ndarray, distances: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the diameter of the largest ball around each voxel of D×H×W `ids`, and whether it is maximal.

    `distances` are those to the nearest voxel of another id. The first axis is ignored if its `spacing` is
    infinite.
    """
    depth, height, width = ids.shape
    diameters, is_ridge = np.zeros(ids.shape, np.float32), np.zeros(ids.shape, np.bool_)
    for z, y, x in np.ndindex(depth, height, width):
        if not ids[z, y, x]:
            continue
        distance, opposite_distance, squared_slope = distances[z, y, x], np.inf, 0.0
        for axis in range(1 if np.isinf(spacing[0]) else 0, 3):
            neighbour_distance = 0.0
            for step in (-1, 1):
                k, j, i = z + step * (axis == 0), y + step * (axis == 1), x + step * (axis == 2)
                if 0 <= k < depth and 0 <= j < height and 0 <= i < width and ids[k, j, i] == ids[z, y, x]:
                    neighbour_distance = max(neighbour_distance, distances[k, j, i])
            opposite_distance = min(opposite_distance, neighbour_distance)
            squared_slope += (max(0.0, neighbour_distance - distance) / spacing[axis]) ** 2
        # Unlike twice the distance, this sum is exact for layers of both odd and even width.
        diameters[z, y, x] = distance + opposite_distance
        is_ridge[z, y, x] = squared_slope < MAX_RIDGE_SLOPE**2
    return diameters, is_ridge


@compile_kernel
def _paint_balls(
    thickness: np.ndarray, ids: np.ndarray, centres: np.ndarray, distances: np.ndarray, spacing: np.ndarray
) -> None:
    """Raise `thickness` in place to its value at each of the N×3 `centres`, within that centre's ball.

    `centres` are in descending order of that value, so a voxel is final once painted.
    """
    depth, height, width = ids.shape
    diameters, z_spacing = thickness.copy(), spacing[0] if depth > 1 else 0.0
    is_redundant = np.zeros(ids.shape, np.bool_)
    # A painted voxel links to a later column of its row, so that no ball visits it again.
    next_columns = np.empty((depth, height, width + 1), np.int32)
    for z, y, x in np.ndindex(depth, height, width + 1):
        next_columns[z, y, x] = x
    for index in range(len(centres)):
        z, y, x = centres[index, 0], centres[index, 1], centres[index, 2]
        if is_redundant[z, y, x]:
            continue
        if depth > 1:
            # In 3D, ridges are sheets and a ball has r² rows. Centres about √r/2 apart keep the time linear.
            gap = math.sqrt(distances[z, y, x]) / 2.5
            dz, dy, dx = int(gap / spacing[0]), int(gap / spacing[1]), int(gap / spacing[2])
            is_redundant[
                max(0, z - dz) : z + dz + 1, max(0, y - dy) : y + dy + 1, max(0, x - dx) : x + dx + 1
            ] = True
        # The extra half pixel covers the boundary pixels that discretisation leaves outside every ball.
        radius = distances[z, y, x] + 0.5
        z_radius, y_radius = int(radius / spacing[0]), int(radius / spacing[1])
        for k in range(max(0, z - z_radius), min(depth, z + z_radius + 1)):
            squared_radius = radius**2 - ((k - z) * z_spacing) ** 2
            for j in range(max(0, y - y_radius), min(height, y + y_radius + 1)):
                squared_half_chord = squared_radius - ((j - y) * spacing[1]) ** 2
                if squared_half_chord < 0:
                    continue
                x_radius = int(math.sqrt(squared_half_chord) / spacing[2])
                i, stop = max(0, x - x_radius), min(width, x + x_radius + 1)
                while i < stop:
                    if next_columns[k, j, i] != i:
                        next_columns[k, j, i] = next_columns[k, j, next_columns[k, j, i]]
                        i = next_columns[k, j, i]
                        continue
                    if ids[k, j, i] == ids[z, y, x]:
                        thickness[k, j, i] = max(thickness[k, j, i], diameters[z, y, x])
                        next_columns[k, j, i] = i + 1
                    i += 1
