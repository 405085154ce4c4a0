"""Reader and mask writer for TIFF images and stacks, of any bit depth and channel count."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.axes import AxisLayout
from jcas_torch.io.channels import ChannelMetadata
from jcas_torch.io.formats import tiff_calibration, tiff_metadata
from jcas_torch.io.formats.base import ImageFile, select_member
from jcas_torch.io.formats.tiff_series import TiffImage, open_images
from jcas_torch.io.formats.tiff_writer import write_array, write_levels
from jcas_torch.io.lazy_array import (
    LazyArray,
    get_sample_windows,
    read_whole_array,
)
from jcas_torch.io.legend import Legend
from jcas_torch.io.pixel_size import read_map_pixel_size
from jcas_torch.io.raster import (
    BILEVEL_PALETTE,
    ORIENTATION_TAG,
    ImageHeader,
    Raster,
    StoredGeometry,
    apply_orientation,
    check_size,
    find_nodata_pixels,
    is_colour_ramp,
    is_grey,
    orient_size,
)
from jcas_torch.io.units import get_dtype_range
from jcas_torch.utils.filesystem import get_container_path, get_file_version
from jcas_torch.utils.optional_imports import require_extra

ALPHA_SAMPLE_TYPES = {EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA}

GENERIC_CODECS = {
    COMPRESSION[name] for name in ("NONE", "LZW", "PACKBITS", "DEFLATE", "ADOBE_DEFLATE", "ZSTD")
}
"""These codecs return the stored values, whereas an image codec such as JPEG converts YCbCr to RGB."""

_recent_containers = threading.local()
"""Each thread's last container of several images, so that it is not parsed again for each of them."""


class TiffImageFile(ImageFile):
    """The image is the full-resolution level of one series."""

    supports_windows = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._exit_stack = ExitStack()

    def close(self) -> None:
        self._exit_stack.close()

    @classmethod
    def list_members(cls, path: Path) -> list[str]:
        """An OME image whose planes are in several files is a member only of the first."""
        with closing(cls(path)) as file:
            members = [
                member
                for member, image in file.images.items()
                if not (image.primary_path and image.primary_path.is_file())
            ]
            return [""] if members and len(file.images) == 1 else members

    @cached_property
    def file(self) -> tifffile.TiffFile:
        """The file's pages, regardless of the series that they form."""
        return self._exit_stack.enter_context(tifffile.TiffFile(get_container_path(self.path)))

    @cached_property
    def images(self) -> dict[str, TiffImage]:
        container_path = get_container_path(self.path)
        version = get_file_version(container_path)
        cache = vars(_recent_containers).setdefault("images_by_version", {})
        # The entry is removed while it is in use, so that only one reader has its file handle.
        images = cache.pop(version, None) or open_images(container_path)
        file = next(iter(images.values())).file
        file.filehandle.open()
        if len(images) > 1:
            cache.clear()
            self._exit_stack.callback(cache.update, {version: images})
        self._exit_stack.callback(file.close)
        return images

    @cached_property
    def image(self) -> TiffImage:
        return self.images[select_member(self.path, self.images)]

    @cached_property
    def axes(self) -> AxisLayout:
        return tiff_metadata.read_axis_layout(self.path, self.image)

    @cached_property
    def channels(self) -> ChannelMetadata:
        return tiff_metadata.read_channels(self.path, self.image, self.axes.channel_count)

    @cached_property
    def header(self) -> ImageHeader:
        path, axes, series = self.path, self.axes, self.image.series
        page = series.keyframe
        pixel_size, geotags = tiff_calibration.read_pixel_size(self.image), tiff_metadata.read_geotags(page)
        if geotags:
            pixel_size = read_map_pixel_size(path) or pixel_size
        header = ImageHeader(axes.size, axes.channel_count, pixel_size, channel_names=self.channels.names)
        if axes.stack_axes:
            stack = axes.get_stack_layout(*tiff_calibration.read_aspect_ratio(self.image))
            header = header._replace(stack=stack).validate_size(path)
        else:
            pixel_size = pixel_size and orient_size(pixel_size, _read_orientation(page))
            header = header._replace(pixel_size=pixel_size, geotags=geotags)
        # tifffile would return zeros for the planes that OME lists and the files lack.
        if series.dataoffset is None and any(plane is None for plane in series):
            planes = "stack's slices" if axes.stack_axes else "image's channels"
            raise InputError(f"{path}: cannot be read: some of the {planes} are missing")
        if header.is_large:
            is_memory_mappable = series.dataoffset is not None
            header.validate_size(
                path, 0 if is_memory_mappable else math.prod(page.chunks) * series.dtype.itemsize
            )
            if _read_orientation(page) not in (None, 1):
                raise InputError(f"{path}: is too large to apply its Orientation tag; save it upright")
        if np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size:
            raise InputError(f"{path}: cannot be read: the file is truncated")
        return header

    def read_raster(self, window: Window | None = None) -> Raster:
        header, series = self.header, self.image.series
        page = series.keyframe
        height, width = window.size if window else header.size
        check_size(self.path, height, width, header.channel_count)
        has_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] in ALPHA_SAMPLE_TYPES
        if window:
            array = _open_lazy_array(self.path, series)
            pixels = self.axes.read_pixels(array, window)
            # Detect alpha from fixed sample windows, so that every window has the same channels.
            samples = (self.axes.read_pixels(array, sample) for sample in get_sample_windows(header.size))
            has_alpha = has_alpha and _is_alpha_band(np.stack([sample[..., -1] for sample in samples]))
        else:
            pixels = self.axes.read_pixels(series.asarray(), Window.from_size(header.size))
            pixels = pixels if header.stack else apply_orientation(pixels, _read_orientation(page))
            has_alpha = has_alpha and _is_alpha_band(pixels[..., -1])
        raster = _interpret_pixels(self.path, pixels, page, has_alpha)
        nodata = tiff_metadata.read_nodata_value(page)
        return replace(
            raster,
            raw_pixels=pixels if _has_display_lut(raster, page) else None,
            bit_depth=tiff_metadata.read_bit_depth(self.image),
            pixel_size=header.pixel_size,
            nodata=nodata,
            nodata_mask=self._read_nodata_mask(raster, nodata, window),
            channels=self.channels.select_channels(range(raster.pixels.shape[2])),
        )

    def _read_nodata_mask(
        self, raster: Raster, nodata: float | None, window: Window | None
    ) -> np.ndarray | None:
        """Return the union of the databar and what the `nodata` value, alpha and mask bands exclude."""
        page = self.image.series.keyframe
        nodata_masks = [] if nodata is None else [find_nodata_pixels(raster.pixels, nodata)]
        if databar_row_count := tiff_calibration.count_databar_rows(page):
            nodata_masks.append(self._build_databar_mask(databar_row_count, window))
        if tiff_metadata.read_geotags(page):
            # As in GIS software, transparent pixels of a GeoTIFF are nodata.
            if raster.alpha is not None:
                nodata_masks.append(raster.alpha == 0)
            # Lossy compression does not preserve a nodata value, so GDAL writes a mask band instead.
            for band in self.file.pages:
                if isinstance(band, tifffile.TiffPage) and band.is_mask and band.shape == page.shaped[2:4]:
                    nodata_masks.append(
                        (_open_lazy_array(self.path, band)[window] if window else band.asarray()) == 0
                    )
        return np.any(nodata_masks, axis=0) if nodata_masks else None

    def _build_databar_mask(self, row_count: int, window: Window | None) -> np.ndarray:
        (height, width), stack = self.header.size, self.header.stack
        mask = np.broadcast_to((np.arange(height) >= height - row_count)[:, None], (height, width))
        if stack:
            return np.tile(mask, (stack.slice_count, 1))
        return (
            mask[window] if window else apply_orientation(mask, _read_orientation(self.image.series.keyframe))
        )

    def read_stored_geometry(self) -> StoredGeometry:
        page = self.image.series.keyframe
        return StoredGeometry((page.imagelength, page.imagewidth), _read_orientation(page))

    def count_pages(self) -> int:
        """Return the page count, with each separate sample plane counted as a page.

        tifffile saves a stack of three or four planes as one page of colour samples.
        """
        return len(self.file.pages) * self.file.pages.first.shaped[0]

    def read_page(self, page_index: int) -> np.ndarray:
        planes_per_page = self.file.pages.first.shaped[0]
        stored_index, plane_index = divmod(page_index, planes_per_page)
        self.file.filehandle.seek(
            _read_page_offsets(get_file_version(get_container_path(self.path)))[stored_index]
        )
        page = tifffile.TiffPage(self.file, stored_index)
        check_size(self.path, *page.shaped[2:4], planes_per_page * page.shaped[4])
        return page.asarray(squeeze=False)[plane_index, 0]

    def restore_axis_order(self, slices: np.ndarray) -> np.ndarray:
        """Rearrange N×H×W `slices` to this stack's time and depth axes, in its order."""
        stack_shape = [self.axes.shape[axis] for axis in sorted(self.axes.stack_axes)]
        return self.axes.restore_axis_order(slices).reshape(*stack_shape, *self.axes.size)

    @classmethod
    def write_mask(
        cls, path: Path, values: LazyArray, legend: Legend | None, image_path: Path, header: ImageHeader
    ) -> None:
        """Write a stack with the axes and calibration of its image, or else a plain TIFF or a GeoTIFF."""
        nodata_tag = tiff_metadata.make_text_tag(
            tiff_metadata.NODATA_TAG, str(legend.nodata if legend else 0)
        )
        if not header.stack:
            write_levels(path, values, legend, header, nodata_tag)
            return
        with closing(cls(image_path)) as source:
            options = source._get_stack_options("YX")
            voxels = source.restore_axis_order(read_whole_array(values))
        if options.get("imagej") and voxels.dtype == np.uint32:
            voxels = voxels.astype(np.float32)  # ImageJ has no 32-bit integer type.
        write_array(path, voxels, extratags=[nodata_tag], **options)

    @classmethod
    def write_probabilities(
        cls, path: Path, maps: np.ndarray, names: Sequence[str], image_path: Path
    ) -> None:
        """The classes are a GeoTIFF's bands, or the channel axis that precedes a stack's rows."""
        tags = [tiff_metadata.make_text_tag(tiff_metadata.NODATA_TAG, "nan")]
        with closing(cls(image_path)) as source:
            if stack := source.header.stack:
                options = source._get_stack_options("CYX")
                maps = np.stack(list(map(source.restore_axis_order, maps)), -3)
                if options.get("ome"):
                    options["metadata"]["Channel"] = {"Name": list(names)}
                elif options.get("imagej"):
                    options["metadata"]["Labels"] = list(names) * stack.slice_count
            else:
                options = {
                    "planarconfig": "separate" if len(maps) > 1 else None,
                    "ome": False,
                    "metadata": None,
                }
                band_names_tag = tiff_metadata.make_text_tag(
                    tiff_metadata.GDAL_METADATA_TAG, tiff_metadata.format_band_names(names)
                )
                tags += [*source.header.geotags, band_names_tag]
        write_array(path, maps, extratags=tags, **options)

    def _get_stack_options(self, last_axis_codes: str) -> dict[str, Any]:
        """Return the `tifffile.imwrite` arguments for this stack's calibration and axes."""
        options = tiff_calibration.read_calibration_options(self.image)
        coded_axes = sorted(zip(self.axes.stack_axes, self.axes.stack_axis_codes, strict=True))
        options["metadata"]["axes"] = "".join(code for _, code in coded_axes) + last_axis_codes
        return options


def _open_lazy_array(path: Path, image: tifffile.TiffPageSeries | tifffile.TiffPage) -> LazyArray:
    """Return an array that decodes only the tiles or strips that are indexed."""
    with require_extra("large", path):
        import zarr
    if isinstance(image, tifffile.TiffPage):
        return zarr.open_array(image.aszarr(), mode="r")
    if image.dataoffset is not None:
        # Memory-map uncompressed data, which is often stored as a single strip.
        dtype = image.dtype.newbyteorder(image.keyframe.parent.byteorder)
        return np.memmap(image.keyframe.parent.filehandle.path, dtype, "r", image.dataoffset, image.shape)
    return zarr.open_array(image.aszarr(level=0), mode="r")


def _read_orientation(page: tifffile.TiffPage) -> int | None:
    """Return the Orientation tag, or None for a GeoTIFF, whose coordinates refer to the stored pixels."""
    return None if tiff_metadata.read_geotags(page) else page.tags.valueof(ORIENTATION_TAG)


@lru_cache(maxsize=16)
def _read_page_offsets(version: tuple[Path, int, int, int]) -> list[int]:
    """Return each page's file offset. `version` is the result of `get_file_version`.

    Pages form a linked list, so traversing it once per page would take quadratic time.
    """
    with tifffile.TiffFile(version[0]) as file:
        return [page.offset for page in file.pages]


def _has_display_lut(raster: Raster, page: tifffile.TiffPage) -> bool:
    """Return whether `page` has a display lookup table: a colour or grey ramp, or an ImageJ inversion."""
    if raster.palette is None:
        return page.is_imagej and page.photometric == PHOTOMETRIC.MINISWHITE
    is_grey_lut = page.is_imagej and is_grey(raster.palette)
    return page.bitspersample >= 8 and (is_colour_ramp(raster.palette) or is_grey_lut)


def _interpret_pixels(path: Path, pixels: np.ndarray, page: tifffile.TiffPage, has_alpha: bool) -> Raster:
    is_lossy = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if pixels.dtype == bool:
        is_white = pixels ^ (page.photometric == PHOTOMETRIC.MINISWHITE)
        return Raster(is_white.astype(np.uint8), BILEVEL_PALETTE)
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and pixels.shape[2] == 1:
        palette = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return Raster(pixels, palette.astype(np.uint8))
    is_raw_ycbcr = page.photometric == PHOTOMETRIC.YCBCR and page.compression in GENERIC_CODECS
    if (
        pixels.dtype.kind not in "uif"
        or is_raw_ycbcr
        or page.photometric in (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)
    ):
        raise InputError(f"{path}: complex, Lab and YCbCr pixels are not supported; save it as grey or RGB")
    full_scale, alpha = get_dtype_range(pixels.dtype)[1], None
    if has_alpha:
        pixels, alpha = pixels[..., :-1], pixels[..., -1]
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = full_scale - pixels
    elif page.photometric == PHOTOMETRIC.SEPARATED and pixels.shape[2] == 4:
        key_factor = 1 - pixels[..., 3:] / np.float32(full_scale)
        pixels = ((full_scale - pixels[..., :3]) * key_factor).astype(pixels.dtype)
    return Raster(pixels, alpha=alpha, is_lossy=is_lossy)


def _is_alpha_band(band: np.ndarray) -> bool:
    """Return whether `band` is true alpha: constant, or mostly fully opaque or fully transparent.

    Writers tag any fourth band as alpha, including infrared.
    """
    opaque_count = np.count_nonzero(band == get_dtype_range(band.dtype)[1])
    transparent_count = np.count_nonzero(band == 0)
    return bool(
        band.min() == band.max() or (opaque_count and opaque_count + transparent_count > band.size / 2)
    )
