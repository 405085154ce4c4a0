"""Writing of arrays as TIFF files, with tiles and a pyramid if they are large."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, compute_pyramid_steps, make_strided_view, read_whole_array
from jcas_torch.io.legend import Legend
from jcas_torch.io.limits import get_limits
from jcas_torch.io.pixel_size import MICROMETRES_PER_UNIT
from jcas_torch.io.raster import ImageHeader

MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25
"""The maximum data size of a classic TIFF. Larger data is written as BigTIFF."""


def write_array(path: Path, array: np.ndarray, **options: Any) -> None:
    bigtiff = array.nbytes > MAX_CLASSIC_TIFF_BYTES
    tifffile.imwrite(path, array, photometric="minisblack", compression="zlib", bigtiff=bigtiff, **options)


def write_levels(
    path: Path, values: LazyArray, legend: Legend | None, header: ImageHeader, nodata_tag: Any
) -> None:
    """Write H×W `values`. A GeoTIFF gets a colour table, and a large image gets tiles and a pyramid."""
    colour_map = legend.colour_table.T.astype(np.uint16) * 257 if legend and header.geotags else None
    # Without `ome=False`, tifffile writes each level of a *.ome.tif file as a separate OME image.
    with tifffile.TiffWriter(path, bigtiff=header.is_large, ome=False) as file:
        for step in compute_pyramid_steps(values.shape) if header.is_large else [1]:
            level = make_strided_view(values, step)
            file.write(
                # Only large images are tiled, because ImageJ cannot open tiled files.
                **(_get_tiled_write_options(level) if header.is_large else {"data": read_whole_array(level)}),
                **_get_resolution_options(header, step),
                subfiletype=int(step > 1),
                compression="zlib",
                photometric="minisblack" if colour_map is None else "palette",
                colormap=colour_map,
                extratags=[*header.geotags, nodata_tag] if step == 1 else [nodata_tag],
                metadata=None,
            )


def _get_resolution_options(header: ImageHeader, step: int) -> dict[str, Any]:
    if header.geotags or not header.pixel_size:
        return {}
    resolution = tuple(MICROMETRES_PER_UNIT["cm"] / (size * step) for size in reversed(header.pixel_size))
    # The tags overflow if, for example, metres are labelled μm.
    return {"resolution": resolution, "resolutionunit": "centimeter"} if max(resolution) < 2**32 - 1 else {}


def _get_tiled_write_options(values: LazyArray) -> dict[str, Any]:
    """Return the `TiffWriter.write` arguments that make tifffile read `values` one tile at a time."""
    tile_size = get_limits().tiff_tile_size
    tile_origins = product(*(range(0, size, tile_size) for size in values.shape))
    tiles = (values[Window.from_corner(origin, (tile_size,) * 2)] for origin in tile_origins)
    return {
        "data": tiles,
        "shape": values.shape,
        "dtype": values.dtype,
        "tile": (tile_size, tile_size),
        "buffersize": 1 << 24,
    }
