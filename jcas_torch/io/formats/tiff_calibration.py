"""The pixel size, slice spacing and databar of a TIFF image, from OME, ImageJ and microscope metadata."""

import math
import re
from typing import Any, NamedTuple

from tifffile import RESUNIT, TiffPage

from jcas_torch.io.formats.tiff_series import SIS_TAG, UNDECLARED_SERIES_KINDS, TiffImage
from jcas_torch.io.pixel_size import MICROMETRES_PER_UNIT, get_unit_micrometres
from jcas_torch.io.raster import PixelSize

FEI_TAGS, ZEISS_TAG, TVIPS_TAG, TESCAN_TAG = (34682, 34680), 34118, 37706, 50431

ZEISS_REFERENCE_WIDTH = 1024
"""The unnamed pixel size in a Zeiss tag is that of a scan with this many columns."""

METADATA_PARSE_ERRORS = (LookupError, ValueError, TypeError, ArithmeticError)
"""The exceptions that parsing a missing or malformed length can raise."""

PRINT_DPI = (72, 96, 150, 180, 240, 300, 350, 600)
"""Default resolutions that cameras and editors write for any image, and that ImageJ and OME propagate."""

IMAGEJ_KEYS = ("spacing", "unit", "yunit", "zunit", "finterval", "tunit", "xorigin", "yorigin", "zorigin")
OME_KEY_PREFIXES = ("PhysicalSize", "TimeIncrement")
"""Prefixes of the OME calibration keys that are copied to a mask, as `IMAGEJ_KEYS` are for ImageJ."""


class Length(NamedTuple):
    value: float
    unit: str

    @property
    def micrometres(self) -> float:
        """Raises `KeyError` if `unit` is not a physical unit."""
        return self.value * get_unit_micrometres(self.unit)

    def compute_ratio(self, other: "Length") -> float:
        """Return this length divided by `other`. Equal units need not be physical."""
        return self.value / other.value if self.unit == other.unit else self.micrometres / other.micrometres


def read_pixel_size(image: TiffImage) -> PixelSize | None:
    """Return the pixel size of an image that is not a map, or None if it is missing or a print resolution."""
    try:
        height, width = (
            _read_ome_pixel_size(image) or _read_instrument_pixel_size(image) or _read_resolution_tags(image)
        )
        size = height.micrometres, width.micrometres
        dpi = MICROMETRES_PER_UNIT["inch"] / size[1]
    except METADATA_PARSE_ERRORS:
        return None
    # The native TIFF units, inch and centimetre, indicate a print resolution below the highest `PRINT_DPI`.
    is_tiff_unit = width.unit.casefold() in ("inch", "inches", "in", "centimeter")
    if (is_tiff_unit and dpi < max(PRINT_DPI)) or any(abs(dpi - print_dpi) < 0.1 for print_dpi in PRINT_DPI):
        return None
    return size if all(0 < length < math.inf for length in size) else None


def read_aspect_ratio(image: TiffImage) -> tuple[float | None, bool]:
    """Return the slice spacing divided by the pixel width, if any, and whether the file states it."""
    series, imagej_metadata = image.series, image.file.imagej_metadata
    try:
        if image.ome_pixels is not None:
            return _read_ome_length(image, "Z").compute_ratio(_read_ome_length(image, "X")), True
        if imagej_metadata:
            width = _read_resolution_tags(image)[1]
            # ImageJ omits `spacing` both if it is 1 and if it was never set.
            unit = str(imagej_metadata.get("zunit", imagej_metadata.get("unit", width.unit)))
            spacing = Length(abs(float(imagej_metadata.get("spacing", 1))), unit)
            return spacing.compute_ratio(width), "spacing" in imagej_metadata
        spacing, width = (Length(abs(series.coord_scales[axis]), series.coord_units[axis]) for axis in "ZX")
        return spacing.compute_ratio(width), True
    except METADATA_PARSE_ERRORS:
        return None, False


def count_databar_rows(page: TiffPage) -> int:
    """Return the height of the bar of text that an FEI or TESCAN electron microscope appends to the scan."""
    try:
        if fei_metadata := _get_fei_metadata(page):
            scan = fei_metadata["Image"]
            row_count = (
                page.imagelength - scan["ResolutionY"] if scan["ResolutionX"] == page.imagewidth else 0
            )
        else:
            row_count = _read_tescan_value(page, "ImageStripSize")
        return int(row_count) if 0 < row_count < page.imagelength else 0
    except METADATA_PARSE_ERRORS:
        return 0


def read_calibration_options(image: TiffImage) -> dict[str, Any]:
    """Return the `tifffile.imwrite` arguments that reproduce the calibration of `image`."""
    page = image.series.keyframe
    options: dict[str, Any] = {"metadata": {}}
    if "XResolution" in page.tags and "YResolution" in page.tags:
        options["resolution"] = page.tags["XResolution"].value, page.tags["YResolution"].value
        options["resolutionunit"] = page.resolutionunit
    if image.file.is_ome:
        calibration = {
            key: value for key, value in image.ome_attributes.items() if key.startswith(OME_KEY_PREFIXES)
        }
        return options | {"ome": True, "metadata": calibration}
    if imagej_metadata := image.file.imagej_metadata:
        calibration = {key: imagej_metadata[key] for key in IMAGEJ_KEYS if key in imagej_metadata}
        # ImageJ's description must be ASCII, and ImageJ decodes Unicode escapes.
        for key in calibration.keys() & {"unit", "yunit", "zunit", "tunit"}:
            calibration[key] = "".join(
                character if character.isascii() else f"\\u{ord(character):04X}"
                for character in str(calibration[key])
            )
        return options | {"imagej": True, "metadata": calibration}
    return options | {"ome": False}


def _read_ome_length(image: TiffImage, axis: str) -> Length:
    attributes = image.ome_attributes
    return Length(float(attributes[f"PhysicalSize{axis}"]), attributes.get(f"PhysicalSize{axis}Unit", "µm"))


def _read_ome_pixel_size(image: TiffImage) -> tuple[Length, Length] | None:
    if "PhysicalSizeX" not in image.ome_attributes:
        return None
    return _read_ome_length(image, "Y"), _read_ome_length(image, "X")


def _read_instrument_pixel_size(image: TiffImage) -> tuple[Length, Length] | None:
    """Return the pixel height and width that an electron microscope or a slide scanner states."""
    series, page = image.series, image.series.keyframe
    if fei_metadata := _get_fei_metadata(page):
        scan = fei_metadata.get("Scan", {})
        height, width, unit = scan.get("PixelHeight"), scan.get("PixelWidth"), "m"
    elif zeiss_metadata := page.tags.valueof(ZEISS_TAG):
        if "ap_image_pixel_size" in zeiss_metadata:
            _, width, unit = zeiss_metadata["ap_image_pixel_size"]
        else:
            width, unit = zeiss_metadata[""][3] * ZEISS_REFERENCE_WIDTH / page.imagewidth, "m"
        height = width
    elif tvips_metadata := page.tags.valueof(TVIPS_TAG):
        height, width, unit = tvips_metadata.get("PixelSizeY"), tvips_metadata.get("PixelSizeX"), "nm"
    elif isinstance(sis_metadata := page.tags.valueof(SIS_TAG), dict):
        height, width, unit = sis_metadata.get("pixelsizey"), sis_metadata.get("pixelsizex"), "m"
    elif TESCAN_TAG in page.tags:
        height, width, unit = *(_read_tescan_value(page, f"PixelSize{axis}") for axis in "YX"), "m"
    elif series.kind not in (*UNDECLARED_SERIES_KINDS, "imagej", "ome") and series.mpp:
        (width, height), unit = series.mpp, "um"
    else:
        return None
    # An uncalibrated instrument states 0 or 1 m.
    return (
        (Length(height, unit), Length(width, unit))
        if height and width and (width, unit) != (1, "m")
        else None
    )


def _get_fei_metadata(page: TiffPage) -> dict[str, Any] | None:
    return next(filter(None, map(page.tags.valueof, FEI_TAGS)), None)


def _read_tescan_value(page: TiffPage, key: str) -> float:
    """Return the number `key` from the INI text within TESCAN's binary tag, or 0 if it is missing."""
    match = re.search(rf"\b{key}=([\d.eE+-]+)".encode(), bytes(page.tags.valueof(TESCAN_TAG, b"")))
    return float(match[1]) if match else 0


def _read_resolution_tags(image: TiffImage) -> tuple[Length, Length]:
    """Return the pixel height and width, in ImageJ's units if the file has them."""
    page, imagej_metadata = image.series.keyframe, image.file.imagej_metadata or {}
    unit = str(imagej_metadata.get("unit") or getattr(page.resolutionunit, "name", ""))
    # For exactly this unit, ImageJ keeps the tag's centimetres and converts them.
    if unit == "um" and page.resolutionunit == RESUNIT.CENTIMETER:
        unit = "cm"
    default_resolution = (1, 1) if imagej_metadata else None
    (y_pixels, y_units), (x_pixels, x_units) = (
        page.tags.valueof(name, default_resolution) for name in ("YResolution", "XResolution")
    )
    return Length(y_units / y_pixels, str(imagej_metadata.get("yunit", unit))), Length(
        x_units / x_pixels, unit
    )
