"""The size of a map's pixels on the ground, which its projection may distort. Requires the `geo` extra."""

import math
from collections.abc import Callable

import numpy as np
from rasterio import warp
from scipy.interpolate import RegularGridInterpolator

from jcas_torch.io.georeference import MapGrid

GEOCENTRIC_CRS = "EPSG:4978"
"""Earth-centred Cartesian coordinates, in metres."""

MAX_IGNORED_AREA_ERROR = 0.005
"""A projection with at most this relative error, such as UTM in its zone, is measured in its plane."""

AREA_SAMPLES_PER_AXIS = 129
"""Pixel areas are computed on a grid of this size, and interpolated linearly."""

PixelAreaFunction = Callable[[np.ndarray], np.ndarray]
"""Maps N×2 (row, column) indices to the areas of those pixels, relative to the centre pixel's."""


def compute_planar_pixel_size(grid: MapGrid) -> tuple[float, float] | None:
    """Return the pixel height and width in metres in the CRS's plane, or None if it has no plane."""
    if not grid.crs or grid.crs.is_geographic:
        return None
    width = math.hypot(grid.transform.a, grid.transform.d)
    return abs(grid.transform.determinant) / width * grid.crs.units_factor[1], width * grid.crs.units_factor[
        1
    ]


def compute_ground_pixel_size(grid: MapGrid) -> tuple[float, float] | None:
    """Return the height and width in metres of the centre pixel, whose product is its area."""
    planar_size = compute_planar_pixel_size(grid)
    if (sizes := _measure_pixels(grid, (np.array([grid.size]) - 1) / 2)) is None:
        return planar_size
    height, width = sizes[0].tolist()
    if planar_size and math.isclose(height * width, math.prod(planar_size), rel_tol=MAX_IGNORED_AREA_ERROR):
        return planar_size
    return height, width


def build_pixel_area_function(grid: MapGrid, centre_area: float) -> PixelAreaFunction | None:
    """Return each pixel's area divided by `centre_area`, in m², or None if all have about that area."""
    axes = [
        np.linspace(0, max(1, length - 1), min(max(2, length), AREA_SAMPLES_PER_AXIS)) for length in grid.size
    ]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    if (sizes := _measure_pixels(grid, points.reshape(-1, 2))) is None:
        return None
    areas = sizes.prod(1).reshape(points.shape[:2]) / centre_area
    return RegularGridInterpolator(axes, areas) if np.abs(areas - 1).max() > MAX_IGNORED_AREA_ERROR else None


def _measure_pixels(grid: MapGrid, indices: np.ndarray) -> np.ndarray | None:
    """Return the N×2 ground heights and widths at N×2 `indices`, or None if they are not on the Earth."""
    # The midpoints of each pixel's top, bottom, left and right edges.
    rows, columns = (indices + np.array([[[0, 0.5]], [[1, 0.5]], [[0.5, 0]], [[0.5, 1]]])).reshape(-1, 2).T
    x, y = grid.transform @ (columns, rows)
    if grid.crs and grid.crs.is_geographic:
        y = y.clip(-90, 90)  # A global grid may centre its first and last rows on the poles.
    try:
        points = np.transpose(warp.transform(grid.crs, GEOCENTRIC_CRS, x, y, np.zeros(len(x))))
    except Exception:  # rasterio's classes for a local CRS, or a point outside the projection, are private.
        return None
    top, bottom, left, right = points.reshape(4, -1, 3)
    widths = np.linalg.norm(right - left, axis=1)
    areas = np.linalg.norm(np.cross(bottom - top, right - left), axis=1)
    if not (np.isfinite(areas).all() and areas.any()):
        return None
    return np.column_stack([areas / widths.clip(min=1e-12), widths])
