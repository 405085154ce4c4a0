"""Units of physical pixel sizes, and the size of an image after resampling."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from jcas_torch.errors import InputError
from jcas_torch.io.limits import DEFAULT_LIMITS
from jcas_torch.io.raster import PixelSize
from jcas_torch.utils.optional_imports import require_extra

METRIC_PREFIXES = [
    ("f", "femto", 1e-9),
    ("p", "pico", 1e-6),
    ("n", "nano", 1e-3),
    ("μ", "micro", 1),
    ("m", "milli", 1e3),
    ("c", "centi", 1e4),
    ("d", "deci", 1e5),
    ("", "", 1e6),
    ("h", "hecto", 1e8),
    ("k", "kilo", 1e9),
]
"""The symbol and the name of each prefix of the metre, and that unit in micrometres."""

MICROMETRES_PER_UNIT = {
    **{
        unit: length
        for symbol, name, length in METRIC_PREFIXES
        for unit in (f"{symbol}m", f"{name}meter", f"{name}metre")
    },
    **dict.fromkeys(("å", "angstrom", "ångström"), 1e-4),
    **dict.fromkeys(("um", "micron"), 1),
    **dict.fromkeys(("in", "inch", "inches"), 25_400),
    **dict.fromkeys(("ft", "foot", "feet"), 304_800),
    **dict.fromkeys(("yd", "yard"), 914_400),
    **dict.fromkeys(("mi", "mile"), 1_609_344_000),
}
"""Keyed by case-folded unit name."""

SAME_PIXEL_SIZE_RATIO = 1.05
"""Pixel sizes whose ratio is at most this value are treated as equal."""

MAX_RESAMPLING_RATIO = 8
"""A larger ratio of pixel sizes indicates different image content or incorrect metadata."""


def get_unit_micrometres(unit: str) -> float:
    """Return `unit` in micrometres, or raise `KeyError`. ImageJ escapes non-ASCII characters."""
    name = re.sub(r"\\u([0-9A-Fa-f]{4})", lambda escape: chr(int(escape[1], 16)), unit).strip().casefold()
    # A plural is a full name, whereas "ms" is a time.
    return MICROMETRES_PER_UNIT[name.removesuffix("s") if len(name) > 3 and name != "inches" else name]


def read_map_pixel_size(path: Path, on_ground: bool = True) -> PixelSize | None:
    """Return the size of a GeoTIFF's centre pixel on the ground, or else in its projection, if it has one."""
    with require_extra("geo", path):
        from jcas_torch.io.georeference import MapGrid
        from jcas_torch.io.ground_scale import compute_ground_pixel_size, compute_planar_pixel_size
    compute_size = compute_ground_pixel_size if on_ground else compute_planar_pixel_size
    if not ((grid := MapGrid.from_path(path)) and (metres := compute_size(grid))):
        return None
    return metres[0] * MICROMETRES_PER_UNIT["m"], metres[1] * MICROMETRES_PER_UNIT["m"]


def compute_resampled_size(
    size: Sequence[int], pixel_size: PixelSize | None, target_pixel_size: PixelSize | None
) -> tuple[int, int]:
    """Return the (height, width) of an image of `size` after resampling to `target_pixel_size`.

    The size is unchanged if `pixel_size` or `target_pixel_size` is None.
    """
    if not (pixel_size and target_pixel_size):
        return size[0], size[1]
    scale_factors = [pixel_size[0] / target_pixel_size[0], pixel_size[1] / target_pixel_size[1]]
    max_ratio = max(max(scale_factors), 1 / min(scale_factors))
    if max_ratio <= SAME_PIXEL_SIZE_RATIO:
        return size[0], size[1]
    if max_ratio > MAX_RESAMPLING_RATIO or math.prod([*size, *scale_factors]) > DEFAULT_LIMITS.max_pixels:
        cause = (
            "too different to resample"
            if max_ratio > MAX_RESAMPLING_RATIO
            else "and is too large once resampled"
        )
        raise InputError(
            f"images: has pixels of {_format_pixel_size(pixel_size)}, against "
            f"{_format_pixel_size(target_pixel_size)} in the training images, {cause}; if the file's pixel "
            "size is wrong, correct it or set resample=false (model.resample=false in training)"
        )
    return max(1, round(size[0] * scale_factors[0])), max(1, round(size[1] * scale_factors[1]))


def _format_pixel_size(size: PixelSize) -> str:
    unit = next((unit for unit in ("m", "mm", "μm") if min(size) >= MICROMETRES_PER_UNIT[unit] / 10), "nm")
    return f"{size[1] / MICROMETRES_PER_UNIT[unit]:.4g}×{size[0] / MICROMETRES_PER_UNIT[unit]:.4g} {unit}"
