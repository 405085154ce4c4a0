"""TIFF metadata: axes, channels, bit depth, georeferencing and nodata, from ImageJ, OME and GDAL."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from tifffile import DATATYPE, TiffFile, TiffPage

from jcas_torch.errors import InputError
from jcas_torch.io.axes import AxisLayout
from jcas_torch.io.channels import IDENTITY_SCALING, ChannelMetadata
from jcas_torch.io.formats.tiff_series import TiffImage
from jcas_torch.utils.optional_imports import require_extra

GEO_TRANSFORM_TAGS = (33550, 33922, 34264, 50844)
"""ModelPixelScale, ModelTiepoint, ModelTransformation and RPCCoefficient."""

GEO_ASCII_PARAMS_TAG, NODATA_TAG = 34737, 42113

GEO_KEY_TAGS = (34735, 34736, GEO_ASCII_PARAMS_TAG)
"""GeoKeyDirectory, GeoDoubleParams and GeoAsciiParams."""

GDAL_METADATA_TAG = 42112


def read_axis_layout(path: Path, image: TiffImage) -> AxisLayout:
    file, series = image.file, image.series
    axis_codes = series.axes
    # For a truncated stack, tifffile returns the remaining pages. The OME metadata, stored last, is lost.
    if series.kind in ("generic", "uniform") and _read_next_page_offset(file) >= file.filehandle.size:
        raise InputError(f"{path}: cannot be read: the file is truncated")
    if file.is_imagej and not file.is_ome:
        if (file.imagej_metadata or {}).get("images", 1) * series.keyframe.size > series.size:
            raise InputError(f"{path}: cannot be read: some of the stack's slices are missing")
        axis_codes = axis_codes.replace("I", "Z")  # ImageJ opens an unnamed axis as depth.
    return AxisLayout.from_axis_codes(path, axis_codes, series.shape)


def read_channels(path: Path, image: TiffImage, channel_count: int) -> ChannelMetadata:
    """Return the channel names and band scaling of `image`, from OME, GDAL, ImageJ or a microscope."""
    series, names, scaling = image.series, list[Any](), IDENTITY_SCALING
    if image.ome_pixels is not None:
        names = [
            channel.get("Name") or channel.get("Fluor") for channel in image.ome_pixels.findall("{*}Channel")
        ]
    elif "C" in series.axes:
        names = [name for name in series.coords.get("C", ()) if isinstance(name, str)]
    # GDAL writes to a sidecar file if the TIFF is read-only.
    if not series.keyframe.index and (
        GDAL_METADATA_TAG in series.keyframe.tags or Path(f"{path}.aux.xml").exists()
    ):
        with require_extra("geo", path):
            from jcas_torch.io.georeference import open_dataset
        with open_dataset(path) as dataset:
            descriptions, scaling = (
                dataset.descriptions,
                tuple(zip(dataset.scales, dataset.offsets, strict=True)),
            )
        names = names if any(names) else list(descriptions)
        if not all(scale and math.isfinite(scale + offset) for scale, offset in scaling):
            raise InputError(f"{path}: a band's scale is 0 or not finite; set it with gdal_edit -scale")
    return ChannelMetadata.from_file(channel_count, names, scaling)


def read_geotags(page: TiffPage) -> tuple[Any, ...]:
    """Return the georeferencing tags of `page` as `extratags`, or an empty tuple if it has none.

    They are copied verbatim to a mask.
    """
    if not any(code in page.tags for code in GEO_TRANSFORM_TAGS):
        return ()
    tags = (page.tags[code] for code in GEO_TRANSFORM_TAGS + GEO_KEY_TAGS if code in page.tags)
    return tuple((tag.code, int(tag.dtype), tag.count, _get_tag_value(tag), True) for tag in tags)


def read_nodata_value(page: TiffPage) -> float | None:
    try:
        return float(page.tags.valueof(NODATA_TAG, "").replace(",", "."))
    except ValueError:
        return None


def read_bit_depth(image: TiffImage) -> int | None:
    """Return the smallest bit depth declared by OME, Micro-Manager or the TIFF tags.

    Many writers set MaxSampleValue to the brightest pixel, so only 10-, 12- and 14-bit maxima are used.
    """
    page = image.series.keyframe
    settings = page.tags.valueof("MicroManagerMetadata")
    significant_bits = image.ome_attributes.get("SignificantBits", "")
    max_sample_value = page.tags.valueof("MaxSampleValue")
    bit_depths = (
        int(significant_bits) if significant_bits.isdecimal() else None,
        settings.get("BitDepth") if isinstance(settings, dict) else None,
        {1023: 10, 4095: 12, 16383: 14}.get(
            max_sample_value[0] if isinstance(max_sample_value, tuple) else max_sample_value
        ),
        page.bitspersample,
    )
    return min(
        (bit_depth for bit_depth in bit_depths if isinstance(bit_depth, int) and bit_depth > 0), default=None
    )


def _read_next_page_offset(file: TiffFile) -> int:
    """Return the next-page offset stored in the last page that was read. It is 0 if no page follows."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    return int.from_bytes(
        file.filehandle.read(file.tiff.offsetsize), "big" if file.byteorder == ">" else "little"
    )


def _get_tag_value(tag: Any) -> Any:
    if tag.code == GEO_ASCII_PARAMS_TAG:
        # Text is copied as raw bytes: tifffile strips it, which would invalidate the geokeys' offsets.
        return tag.astuple()[3]
    return tuple(tag.value) if tag.count > 1 else tag.value


def make_text_tag(code: int, text: str) -> tuple[Any, ...]:
    return code, DATATYPE.ASCII, 0, text.encode(), True


def format_band_names(names: Sequence[str]) -> str:
    """Return GDAL's metadata for bands with the descriptions `names`. GDAL unescapes each text twice."""
    items = (
        f'<Item name="DESCRIPTION" sample="{index}" role="description">{escape(escape(name))}</Item>'
        for index, name in enumerate(names)
    )
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>"
