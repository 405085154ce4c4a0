"""The physical unit, spacing and coordinate transform for object measurements."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jcas_torch.io.raster import ImageHeader
from jcas_torch.utils.optional_imports import require_extra


class MeasurementScale(NamedTuple):
    unit: str
    spacing: tuple[float, ...]
    """The pixel (height, width), or the voxel (depth, height, width)."""
    pixel_to_world: np.ndarray
    """The 2×3 matrix that maps (row, column, 1) to (x, y). In 3D it is 3×4, with the slice index first."""
    get_relative_areas: Callable[[np.ndarray], np.ndarray] | None = None
    """If a projection distorts areas, it maps N×2 (row, column) to pixel areas relative to `spacing`'s."""


def get_measurement_scale(image_path: Path, header: ImageHeader) -> MeasurementScale:
    """Return the scale in metres (GeoTIFF), millimetres (NIfTI), micrometres (if calibrated) or pixels."""
    if header.geotags and (scale := _get_map_scale(image_path)):
        return scale
    stack = header.stack
    if stack and stack.affine:
        matrix = np.array(stack.affine) if stack.depth > 1 else np.array(stack.affine)[:2, 1:]
        voxel_size = np.linalg.norm(np.array(stack.affine)[:, :3], axis=0)[-len(matrix) :]
        return MeasurementScale("mm", tuple(voxel_size.tolist()), matrix)
    unit, origin = ("um", header.origin) if header.pixel_size else ("pixel", (0, 0, 0))
    spacing: tuple[float, ...] = header.pixel_size or (1, 1)
    if stack and stack.depth > 1:
        spacing = (stack.aspect_ratio * spacing[1], *spacing)
        if not stack.has_slice_spacing:
            unit, spacing, origin = "pixel", (1, 1, 1), (0, 0, 0)
    return MeasurementScale(unit, spacing, np.column_stack([np.diag(spacing), origin[-len(spacing) :]])[::-1])


def _get_map_scale(image_path: Path) -> MeasurementScale | None:
    with require_extra("geo", image_path):
        from jcas_torch.io.georeference import MapGrid
        from jcas_torch.io.ground_scale import build_pixel_area_function, compute_ground_pixel_size
    if not ((grid := MapGrid.from_path(image_path)) and (spacing := compute_ground_pixel_size(grid))):
        return None
    a, b, c, d, e, f = (grid.transform @ grid.transform.translation(0.5, 0.5))[:6]
    get_relative_areas = build_pixel_area_function(grid, spacing[0] * spacing[1])
    return MeasurementScale("m", spacing, np.array([(b, a, c), (e, d, f)]), get_relative_areas)
