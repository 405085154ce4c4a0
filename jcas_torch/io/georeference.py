"""Georeferencing of GeoTIFF pixel grids. Requires the `geo` extra."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import rasterio
from affine import Affine
from rasterio import warp
from rasterio.crs import CRS
from rasterio.errors import NotGeoreferencedWarning

from jcas_torch.constants import UNLABELLED
from jcas_torch.geometry import Window
from jcas_torch.utils.filesystem import split_member_path, wrap_read_errors

FALLBACK_CRS = CRS.from_epsg(3857)
"""Used if either of two files has no CRS. Any CRS works, provided that both use the same one."""

MapBounds = tuple[float, float, float, float]
"""(min x, min y, max x, max y)."""


def is_earth_referenced(crs: CRS | None) -> bool:
    """Return False for a missing, local or undefined Cartesian `crs`, which cannot be reprojected."""
    return bool(crs and (crs.is_geographic or crs.is_projected))


def requires_reprojection(crs: CRS | None, other_crs: CRS | None) -> bool:
    """Return whether two systems differ. One that is not Earth-referenced is assumed to equal the other."""
    return is_earth_referenced(crs) and is_earth_referenced(other_crs) and crs != other_crs


@contextmanager
def open_dataset(path: Path) -> Iterator[rasterio.DatasetReader]:
    """Open a TIFF with GDAL. The member of a member path is a page index."""
    container_path, member = split_member_path(path)
    name = f"GTIFF_DIR:{int(member) + 1}:{container_path}" if member else path
    with (
        wrap_read_errors(path),
        warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
        rasterio.open(name, driver="GTiff") as file,
    ):
        yield file


class MapGrid(NamedTuple):
    crs: CRS | None
    transform: Affine
    """Maps (column, row), measured from the image's top left corner, to (x, y)."""
    size: tuple[int, int]

    @classmethod
    def from_path(cls, path: Path) -> Self | None:
        """Read the grid of a GeoTIFF. Return None if it has no affine transform, e.g. only control points."""
        with open_dataset(path) as file:
            has_transform = not (file.transform.is_identity or file.transform.is_degenerate)
            return cls(file.crs or None, file.transform, file.shape) if has_transform else None

    def crop_window(self, window: Window) -> "MapGrid":
        height, width = window.size
        return MapGrid(self.crs, self.transform @ Affine.translation(*window.corner[::-1]), (height, width))

    def matches_grid(self, other: "MapGrid") -> bool:
        """Return whether `other` has the same pixel grid, to within 0.01 pixels."""
        if self.size != other.size or requires_reprojection(self.crs, other.crs):
            return False
        return bool(
            np.allclose(
                self._transform_corners(~other.transform), self._transform_corners(~self.transform), 0, 0.01
            )
        )

    def get_bounds(self, crs: CRS | None) -> MapBounds:
        """Return the grid's bounds in `crs`. Across the antimeridian, the eastern bound exceeds 180°."""
        corners = self._transform_corners(Affine.identity())
        (west, south), (east, north) = corners.min(0), corners.max(0)
        if requires_reprojection(self.crs, crs):
            west, south, east, north = warp.transform_bounds(self.crs, crs, west, south, east, north)
        return west, south, east + 360 if east < west else east, north

    def list_longitude_offsets(self, crs: CRS | None) -> tuple[int, ...]:
        """Return the x offsets in `crs` that give the same position on this grid."""
        return (0, -360, 360) if crs and crs.is_geographic and is_earth_referenced(self.crs) else (0,)

    def find_overlap_window(self, other: "MapGrid") -> Window | None:
        """Return a window that contains all pixels overlapping `other`, or None if there are none."""
        west, south, east, north = other.get_bounds(self.crs)
        overlap_corners = []
        for offset in other.list_longitude_offsets(self.crs):
            corners = np.array(
                [~self.transform @ (x + offset, y) for x in (west, east) for y in (south, north)]
            )[:, ::-1]
            start, stop = np.floor(corners.min(0)).clip(min=0), np.ceil(corners.max(0)).clip(max=self.size)
            overlap_corners += [start, stop] if (start < stop).all() else []
        if not overlap_corners:
            return None
        start, stop = np.min(overlap_corners, 0), np.max(overlap_corners, 0)
        return Window(map(slice, map(int, start), map(int, stop))).add_margin(1, self.size)

    def reproject_labels(self, labels: np.ndarray, source: "MapGrid") -> np.ndarray:
        """Reproject `labels` from the `source` grid to this one. Uncovered pixels are `UNLABELLED`."""
        reprojected = np.full(self.size, UNLABELLED, np.uint8)
        has_two_systems = is_earth_referenced(source.crs) and is_earth_referenced(self.crs)
        warp.reproject(
            labels,
            reprojected,
            src_transform=source.transform,
            src_crs=source.crs if has_two_systems else FALLBACK_CRS,
            src_nodata=UNLABELLED,
            dst_transform=self.transform,
            dst_crs=self.crs if has_two_systems else FALLBACK_CRS,
        )
        return reprojected

    def _transform_corners(self, post_transform: Affine) -> np.ndarray:
        """Return the 4×2 (x, y) coordinates of the grid's corners, mapped through `post_transform`."""
        return np.array(
            [post_transform @ self.transform @ (x, y) for x in (0, self.size[1]) for y in (0, self.size[0])]
        )
