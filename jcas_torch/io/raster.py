"""The header and the decoded pixels of a file, before they are interpreted as an image or a mask."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.io.channels import NO_CHANNEL_METADATA, ChannelMetadata, ChannelNames
from jcas_torch.io.limits import get_limits

EXTREME_NODATA_THRESHOLD = 1e38
"""Nodata values above this magnitude are treated as equal: programs round float32's minimum differently."""

ORIENTATION_TAG = 0x0112
"""The code of the EXIF and TIFF Orientation tag."""

BILEVEL_PALETTE = np.array([[0] * 3, [255] * 3], np.uint8)
"""The palette of a 1-bit image."""

PixelSize = tuple[float, float]
"""A pixel's height and width, in micrometres."""


@dataclass(frozen=True)
class Raster:
    pixels: np.ndarray
    """H×W×C, in the file's dtype, with the orientation applied and without alpha."""
    palette: np.ndarray | None = None
    """N×3 uint8 colours, if the only channel of `pixels` contains palette indices."""
    alpha: np.ndarray | None = None
    """H×W, in the dtype of `pixels`."""
    is_lossy: bool = False
    raw_pixels: np.ndarray | None = None
    """H×W×1 measured values, if the file's colour table is only a display lookup table."""
    bit_depth: int | None = None
    """The bit depth declared in the file."""
    pixel_size: PixelSize | None = None
    nodata: float | None = None
    """The nodata value declared in the file."""
    nodata_mask: np.ndarray | None = None
    """H×W mask of the pixels that the file marks as nodata, by value, alpha or mask band."""
    channels: ChannelMetadata = NO_CHANNEL_METADATA
    quantization_step: float = 0
    """The interval between the values of float `pixels` that the file stores as scaled integers."""

    @cached_property
    def missing_mask(self) -> np.ndarray | None:
        """H×W mask of the pixels that are in `nodata_mask` or contain NaN. None if there are none."""
        mask = np.False_ if self.nodata_mask is None else self.nodata_mask
        if self.pixels.dtype.kind == "f" and np.isnan(self.pixels.max()):
            mask = mask | np.isnan(self.pixels).any(2)
        return np.asarray(mask) if mask.any() else None

    def crop_window(self, *spans: slice) -> Self:
        """Return the raster cropped to `spans`: a slice of rows and, optionally, a slice of columns."""
        return replace(self, **{name: array[spans] for name, array in self._pixel_arrays.items()})

    def select_channels(self, names: ChannelNames) -> Self:
        """Return the raster with the channels `names`, in that order. It is unchanged if it has no names."""
        if (indices := self.channels.find_indices(names)) is None:
            return self
        return replace(
            self,
            pixels=self.pixels[..., indices],
            raw_pixels=None if self.raw_pixels is None else self.raw_pixels[..., indices],
            channels=self.channels.select_channels(indices),
        )

    @classmethod
    def concatenate_rows(cls, rasters: Sequence[Self]) -> Self:
        """Concatenate vertically `rasters`, which are crops of one image with equal widths."""
        arrays: dict[str, Any] = {
            name: np.concatenate([raster._pixel_arrays[name] for raster in rasters])
            for name in rasters[0]._pixel_arrays
        }
        return replace(rasters[0], **arrays)

    @property
    def _pixel_arrays(self) -> dict[str, Any]:
        """The per-pixel array fields that are not None, by field name."""
        names = "pixels", "alpha", "raw_pixels", "nodata_mask"
        return {name: array for name in names if (array := getattr(self, name)) is not None}

    def zero_missing_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return H×W×C `pixels` with zeros where `missing_mask` is true."""
        return (
            pixels
            if self.missing_mask is None
            else np.where(self.missing_mask[..., None], pixels.dtype.type(0), pixels)
        )


def is_grey(palette: np.ndarray) -> bool:
    return bool((palette == palette[:, :1]).all())


def is_colour_ramp(palette: np.ndarray) -> bool:
    """Return whether `palette` is a smooth display lookup table, as in Fiji, and not an image's colours."""
    if len(palette) != 256 or is_grey(palette):
        return False
    steps = np.abs(np.diff(palette.astype(int), axis=0)).max(1)
    # A quantised image's palette has large steps between entries, and its unused entries are padding.
    steps = np.trim_zeros(steps, "b")
    return len(steps) >= 128 and bool(np.mean(steps > 8) < 0.1)


def find_nodata_pixels(pixels: np.ndarray, nodata: float) -> np.ndarray:
    """Return the H×W mask of the pixels of H×W×C `pixels` that have the `nodata` value."""
    is_extreme = pixels.dtype.kind == "f" and abs(nodata) > EXTREME_NODATA_THRESHOLD
    mask = np.abs(pixels) > EXTREME_NODATA_THRESHOLD if is_extreme else pixels == nodata
    # Zero, or any 8-bit value, can be a valid measurement in one band, so all bands must match.
    return mask.all(2) if nodata == 0 or pixels.itemsize == 1 else mask.any(2)


def fits_in_memory(height: int, width: int, channel_count: int = 1) -> bool:
    limits = get_limits()
    return height * width <= limits.max_pixels and height * width * channel_count <= limits.max_samples


def check_size(path: Path, height: int, width: int, channel_count: int = 1) -> None:
    """Raise `InputError` if the size in a file's header exceeds the limits, before memory is allocated."""
    limits = get_limits()
    if height * width > limits.max_pixels:
        raise make_size_limit_error(path)
    if height * width * channel_count > limits.max_samples:
        raise InputError(
            f"{path}: {channel_count} channels of {width}×{height} are over the limit of "
            f"{limits.max_samples:,} values; crop the image or drop channels"
        )


def make_size_limit_error(path: Path) -> InputError:
    return InputError(
        f"{path}: over the limit of {get_limits().max_pixels // 10**6} megapixels for an image that is "
        "decoded whole; crop or downscale it, or pass a tiled TIFF or a Zarr to the commands"
    )


def orient_size[T](size: tuple[T, T], orientation: int | None) -> tuple[T, T]:
    """Convert a stored (height, width) to the one displayed under the EXIF `orientation`, or the reverse."""
    return (size[1], size[0]) if orientation in (5, 6, 7, 8) else size


def apply_orientation(pixels: np.ndarray, orientation: int | None) -> np.ndarray:
    """Return a view of H×W×C `pixels` with the EXIF `orientation` applied, as image viewers do."""
    pixels = np.moveaxis(pixels, (0, 1), orient_size((0, 1), orientation))
    return pixels[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


class StackLayout(NamedTuple):
    """The time and depth axes of a stack. A slice's index is `time_index * depth + depth_index`."""

    time_count: int
    depth: int
    aspect_ratio: float = 1
    """The slice spacing divided by the pixel width."""
    has_named_axes: bool = True
    """Whether the file names its axes. This is optional for a mask, which uses its image's axes."""
    is_depth_first: bool = False
    """Whether the file's depth axis precedes its time axis."""
    affine: tuple[tuple[float, ...], ...] | None = None
    """The NIfTI 3×4 matrix that maps (slice, row, column, 1) to millimetres."""
    has_slice_spacing: bool = True
    """Whether the file states the slice spacing. If not, `aspect_ratio` is an assumption."""

    @property
    def slice_count(self) -> int:
        return self.time_count * self.depth

    def format_slice_name(self, slice_index: int) -> str:
        """Return a name such as "t2 z3" for `slice_index`, with 1-based indices as in ImageJ."""
        time_index, depth_index = divmod(slice_index, self.depth)
        if self.time_count == 1:
            return f"z{depth_index + 1}"
        return f"t{time_index + 1}" + (f" z{depth_index + 1}" if self.depth > 1 else "")

    def __str__(self) -> str:
        if self.time_count == 1:
            return f"{self.depth} slices"
        return f"{self.time_count} time points" + (f" of {self.depth} slices" if self.depth > 1 else "")


class StoredGeometry(NamedTuple):
    """An image's stored height and width, before its EXIF orientation is applied, and that orientation."""

    size: tuple[int, int]
    orientation: int | None

    @property
    def is_reoriented(self) -> bool:
        return self.orientation in range(2, 9)


class ImageHeader(NamedTuple):
    size: tuple[int, int] = (0, 0)
    channel_count: int = 1
    pixel_size: PixelSize | None = None
    geotags: tuple[Any, ...] = ()
    """The georeferencing tags of a GeoTIFF, in the format of tifffile's `extratags`."""
    stack: StackLayout | None = None
    channel_names: ChannelNames = ()
    origin: tuple[float, float, float] = (0, 0, 0)
    """The (depth, row, column) coordinates of the first pixel in micrometres, if `pixel_size` is known."""

    @property
    def is_large(self) -> bool:
        """Whether the image is too large to decode whole, and is therefore read by windows."""
        return not self.stack and not fits_in_memory(*self.size, self.channel_count)

    def validate_size(self, path: Path, chunk_bytes: int = 0) -> Self:
        """Return `self`, or raise `InputError` if a stack or a large image exceeds the size limits.

        `chunk_bytes` is the decoded size of the smallest unit that a windowed read decodes.
        """
        if not (self.stack or self.is_large):
            return self
        limits = get_limits()
        height, width = self.size
        slice_samples = height * width * self.channel_count
        if self.stack and (
            self.stack.slice_count * slice_samples > limits.max_samples
            or self.stack.slice_count > limits.max_slices
            or slice_samples > limits.max_slice_samples
            or self.channel_count > limits.max_channels
        ):
            raise InputError(
                f"{path}: {self.stack} of {width}×{height}×{self.channel_count} are over the limit for a "
                f"stack: {limits.max_samples:,} values in total, {limits.max_slices:,} slices, "
                f"{limits.max_channels} channels and {limits.max_slice_samples:,} values per slice; "
                "crop it, or save each time point separately"
            )
        if height * width > limits.max_windowed_pixels or self.channel_count > limits.max_channels:
            raise InputError(
                f"{path}: {self.channel_count} channels of {width}×{height} are over the limit of "
                f"{limits.max_windowed_pixels // 10**9} gigapixels, or of {limits.max_channels} channels; "
                "crop the image"
            )
        if chunk_bytes > limits.max_chunk_bytes:
            raise InputError(
                f"{path}: {width}×{height} is too large to read whole, and its strips or chunks are over the "
                f"limit of {limits.max_chunk_bytes >> 20} MiB; save it in tiles of about 512×512"
            )
        return self

    def check_axes_named(self, path: Path) -> None:
        """Raise `InputError` if the image is a stack with unnamed, and thus ambiguous, axes."""
        if self.stack and not self.stack.has_named_axes:
            raise InputError(
                f"{path}: a stack of {self.stack.slice_count} pages, which may be channels, depth slices or "
                "video frames; save it from ImageJ, or as OME with its axes named (CYX, ZYX or TYX)"
            )


NO_HEADER = ImageHeader()
"""The placeholder header for formats that are always decoded whole."""
