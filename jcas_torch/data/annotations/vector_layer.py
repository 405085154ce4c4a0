"""A file of geospatial shapes, and their reprojection to the grid of an image. Requires the `geo` extra."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyogrio
import shapely
from rasterio import warp
from rasterio.crs import CRS

from jcas_torch.errors import InputError
from jcas_torch.io.georeference import MapGrid, is_earth_referenced, requires_reprojection
from jcas_torch.io.limits import get_limits
from jcas_torch.utils.filesystem import format_list, wrap_read_errors

FILE_SIGNATURES = {".geojson": b"{", ".gpkg": b"SQLite format 3", ".shp": b"\0\0\x27\x0a"}
"""Required leading bytes. GDAL selects a driver by content, and some drivers open other files and URLs."""

MAX_SEGMENT_PIXELS = 16
"""Edges are split into segments of about this length, since a straight edge is curved after reprojection."""


class GridShapes(NamedTuple):
    """The shapes of a layer that intersect a grid."""

    indices: np.ndarray
    geometries: np.ndarray
    """In the coordinate system of the grid, and possibly clipped outside it."""
    relative_areas: np.ndarray
    """The unclipped areas, as multiples of the area of the grid's bounds."""


@dataclass(frozen=True)
class VectorLayer:
    path: Path
    crs: CRS | None
    """None if the shapes are in the coordinates of their images."""
    spatial_index: shapely.STRtree
    fields: dict[str, np.ndarray]
    """Attribute columns by name, each with one value per shape in `spatial_index`."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with wrap_read_errors(path):
            _validate_file(path)
            layer_names = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
            if len(layer_names) > 1:
                raise InputError(
                    f"{path}: has the layers {format_list(layer_names)}; export the labels to a separate file"
                )
            metadata, _, geometry, values = pyogrio.raw.read(
                path, layer=next(iter(layer_names), None), force_2d=True
            )
            shapes = shapely.from_wkb([] if geometry is None else geometry)
            crs = CRS.from_user_input(metadata["crs"]) if metadata["crs"] else None
        if len(shapes) and path.suffix.lower() == ".shp" and shapely.is_missing(shapes).all():
            raise InputError(f"{path}: has no shape that can be read, so it may be damaged")
        has_geometry = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
        # GeoJSON without a CRS is in degrees by default, but some programs write projected coordinates.
        if crs and crs.is_geographic and np.abs(shapely.get_coordinates(shapes)).max(initial=0) > 360:
            crs = None
        if crs and crs.is_geographic:
            shapes = _unwrap_longitudes(shapes)
        fields = {name: column[has_geometry] for name, column in zip(metadata["fields"], values, strict=True)}
        return cls(
            path, crs if is_earth_referenced(crs) else None, shapely.STRtree(shapes[has_geometry]), fields
        )

    def query_shapes(self, grid: MapGrid) -> tuple[np.ndarray, np.ndarray]:
        """Return the sorted indices of the shapes that intersect `grid`, and the longitude offset of each."""
        with wrap_read_errors(self.path):
            west, south, east, north = grid.get_bounds(self.crs)
            offsets = np.array(grid.list_longitude_offsets(self.crs))
            boxes = shapely.box(west + offsets, south, east + offsets, north)
            box_indices, indices = self.spatial_index.query(boxes, "intersects")
        order = np.argsort(indices, stable=True)
        return indices[order], offsets[box_indices[order]]

    def find_shapes(self, grid: MapGrid) -> GridShapes:
        indices, offsets = self.query_shapes(grid)
        with wrap_read_errors(self.path):
            shapes = self.spatial_index.geometries[indices]
            point_offsets = np.outer(offsets.repeat(shapely.get_num_coordinates(shapes)), [1, 0])
            shapes = shapely.transform(shapes, lambda points: points - point_offsets)
            box = shapely.box(*grid.get_bounds(self.crs))
            relative_areas = shapely.area(shapes) / box.area
            if len(shapes) and requires_reprojection(self.crs, grid.crs):
                shapes = self._reproject_shapes(shapes, box, grid)
        return GridShapes(indices, shapes, relative_areas)

    def _reproject_shapes(self, shapes: np.ndarray, box: shapely.Polygon, grid: MapGrid) -> np.ndarray:
        """Transform `shapes` to the system of `grid`, whose bounds in this layer's system are `box`."""
        segment_length = MAX_SEGMENT_PIXELS * box.length / (2 * sum(grid.size))
        # Clipping bounds the number of segments, and omits points outside the domain of the grid's system.
        clip_box = box.buffer(segment_length, join_style="mitre")
        is_clipped = ~shapely.covers(clip_box, shapely.envelope(shapes))
        shapes[is_clipped] = shapely.intersection(shapely.make_valid(shapes[is_clipped]), clip_box)
        centre_x = np.mean(grid.get_bounds(grid.crs)[::2])

        def transform_points(points: np.ndarray) -> np.ndarray:
            x, y = np.array(warp.transform(self.crs, grid.crs, *points.T))
            if grid.crs and grid.crs.is_geographic:
                x += 360 * np.round((centre_x - x) / 360)
            return np.c_[x, y]

        return shapely.transform(shapely.segmentize(shapes, segment_length), transform_points)


def _unwrap_longitudes(shapes: np.ndarray) -> np.ndarray:
    """Return `shapes` with longitudes from 0° to 360° in those that cross the antimeridian.

    Such a shape has vertices in both hemispheres, all nearer to the antimeridian than to the prime meridian.
    A shape whose vertices all lie on the antimeridian circles the Earth instead.
    """
    shapes, bounds = shapes.copy(), shapely.bounds(shapes)
    for index in np.flatnonzero((bounds[:, 0] < -90) & (bounds[:, 2] > 90)):
        if 90 < np.abs(shapely.get_coordinates(shapes[index])[:, 0]).min() < 180:
            shapes[index] = shapely.transform(shapes[index], lambda xy: np.c_[xy[:, 0] % 360, xy[:, 1]])
    return shapes


def _validate_file(path: Path) -> None:
    if path.stat().st_size > (max_bytes := get_limits().max_vector_file_bytes):
        raise InputError(f"{path}: is over the limit of {max_bytes >> 30} GiB; clip it to the images")
    with path.open("rb") as file:
        leading_bytes = file.read(256).removeprefix(codecs.BOM_UTF8).lstrip()
    if not leading_bytes.startswith(FILE_SIGNATURES[path.suffix.lower()]):
        raise InputError(f"{path}: not a {path.suffix} file, or damaged")
