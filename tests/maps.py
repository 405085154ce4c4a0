"""Test helpers that write GeoTIFFs and polygon files with GDAL."""

import numpy as np
import pyogrio
import rasterio
import shapely
from rasterio import warp
from rasterio.transform import from_origin

UTM_CRS = "EPSG:32633"
GRID_TRANSFORM = from_origin(500_000, 5_000_000, 10, 10)


def save_geotiff(pixels, path, crs=UTM_CRS, transform=GRID_TRANSFORM, **options):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    band_count, height, width = bands.shape
    path.parent.mkdir(parents=True, exist_ok=True)
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, crs, transform, bands.dtype, **options
    ) as file:
        file.write(bands)
    return path


def make_box(top, left, bottom, right):
    """Return a rectangle in map coordinates, given its pixel bounds on `GRID_TRANSFORM`."""
    return shapely.box(*(GRID_TRANSFORM @ (left, bottom)), *(GRID_TRANSFORM @ (right, top)))


def save_shapes(shapes, path, crs=UTM_CRS, layer=None, **fields):
    """Reproject `shapes` from `UTM_CRS` to `crs`, and save them with the attribute columns `fields`."""
    reprojected = shapely.transform(shapes, lambda xy: np.transpose(warp.transform(UTM_CRS, crs, *xy.T)))
    columns = [np.array(column, object if isinstance(column[0], str) else None) for column in fields.values()]
    path.parent.mkdir(parents=True, exist_ok=True)
    pyogrio.raw.write(
        path,
        shapely.to_wkb(reprojected),
        columns,
        list(fields),
        layer=layer,
        crs=crs,
        geometry_type="Polygon",
    )
    return path
