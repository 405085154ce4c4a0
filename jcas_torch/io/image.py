"""Decoding of image files to rasters, tensors and lazy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.channels import IDENTITY_SCALING, NO_CHANNEL_METADATA, ChannelMetadata, ChannelNames
from jcas_torch.io.lazy_array import ArrayView, LazyArray, get_sample_windows, make_slice_windows
from jcas_torch.io.raster import ImageHeader, PixelSize, Raster, is_grey
from jcas_torch.io.registry import (
    IMAGE_FORMATS,
    IMAGE_SUFFIXES,
    FileFormat,
    list_images,
    open_file,
    read_header,
)
from jcas_torch.io.units import IntensityUnits, get_dtype_range
from jcas_torch.io.volume import (
    Volume,
    VolumeSlice,
    compute_foreground_mean,
    sample_slices,
)
from jcas_torch.runtime.file_cache import DecodedFileCache
from jcas_torch.utils.filesystem import StrPath, find_files, require_directory, wrap_read_errors
from jcas_torch.utils.sequences import LazySequence

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor


class ImageMetadata(NamedTuple):
    """Image properties that are stored in the file but not in the tensor."""

    units: IntensityUnits | None = None
    pixel_size: PixelSize | None = None
    slice: VolumeSlice | None = None
    """The image's volume and slice index, if it is part of a stack."""
    channels: ChannelMetadata = NO_CHANNEL_METADATA
    whole_sample: Tensor | None = None
    """If the image is a tile of a larger one, a C×h×w sample of that, which all its tiles share."""

    @property
    def parent(self) -> Volume | Tensor | None:
        """The volume of a slice, or the `whole_sample` of a tile, which its other slices or tiles share."""
        return self.slice.volume if self.slice else self.whole_sample

    @property
    def parent_id(self) -> int | None:
        return None if self.parent is None else id(self.parent)

    @classmethod
    def from_raster(cls, raster: Raster, pixels: np.ndarray) -> Self:
        """Build the metadata from `raster` and `pixels`, the result of `get_intensities`.

        Palette colours are 8-bit, regardless of the bit depth of the indices.
        """
        uses_palette = raster.palette is not None and pixels is not raster.raw_pixels
        return cls(
            IntensityUnits.from_pixels(
                raster.zero_missing_pixels(pixels), None if uses_palette else raster.bit_depth
            ),
            raster.pixel_size,
            channels=raster.channels,
        )


NO_METADATA = ImageMetadata()
"""The metadata of a tensor that has no source file."""


def find_images(root: StrPath) -> list[Path]:
    """Return the images under `root`, recursively and sorted. A file of several gives their member paths."""
    return [
        image for path in find_files(require_directory(root), IMAGE_SUFFIXES) for image in list_images(path)
    ]


def read_image(path: StrPath, window: Window | None = None, channel_names: ChannelNames = ()) -> Tensor:
    """Read a float32 C×H×W image, with its orientation applied, without alpha, and NaN at nodata pixels.

    Integer values are scaled to [0, 1]. If the file names its channels, `channel_names` selects them.
    """
    raster = decode_raster(Path(path), window).select_channels(channel_names)
    return as_tensor(get_intensities(Path(path), raster), raster)


def to_tensor_with_metadata(
    path: Path, raster: Raster, apply_display_lut: bool = False
) -> tuple[Tensor, ImageMetadata]:
    """Convert `raster` to a tensor as `read_image` does, and return it with its metadata."""
    pixels = get_intensities(path, raster, apply_display_lut)
    return as_tensor(pixels, raster), ImageMetadata.from_raster(raster, pixels)


def get_intensities(path: Path, raster: Raster, apply_display_lut: bool = False) -> np.ndarray:
    """Return the H×W×C intensities of `raster`, in the file's dtype.

    A display lookup table (LUT) is applied only if `apply_display_lut` is true.
    """
    pixels = raster.pixels
    if raster.raw_pixels is not None and not apply_display_lut:
        pixels = raster.raw_pixels
    elif raster.palette is not None:
        is_grey_palette = is_grey(raster.palette)
        pixels = raster.palette[:, : 1 if is_grey_palette else 3].take(pixels[..., 0], axis=0, mode="clip")
    if pixels.dtype.kind == "f" and not np.isfinite(raster.zero_missing_pixels(pixels)).all():
        raise InputError(f"{path}: some values are infinite")
    return pixels


def as_tensor(pixels: np.ndarray, raster: Raster) -> Tensor:
    """Convert `pixels`, the result of `get_intensities`, to a scaled float32 C×H×W tensor."""
    import torch

    image = torch.from_numpy(
        raster.zero_missing_pixels(pixels).transpose(2, 0, 1).astype(np.float32, order="C")
    )
    if raster.missing_mask is not None:
        image.masked_fill_(torch.from_numpy(raster.missing_mask.copy()), torch.nan)
    low, high = get_dtype_range(pixels.dtype)
    return (image.sub_(low) if low else image).div_(float(high - low))


@dataclass(frozen=True, eq=False)
class DecodedStack:
    """A file that is decoded whole and then read by windows. A 2D image is a stack of one slice."""

    path: Path
    header: ImageHeader
    raster: Raster
    """All slices, concatenated vertically."""
    _metadata_by_channels: dict[ChannelNames, list[ImageMetadata]] = field(default_factory=dict)

    @classmethod
    def from_path(cls, path: Path) -> Self:
        with open_file(path) as file:
            return cls(path, file.header, file.read_raster())

    def __getitem__(self, window: Window) -> Raster:
        """Return the slice that the first axis of a 3D `window` selects, or a 2D `window` of a 2D image."""
        if len(window.spans) == 2:
            return self.raster.crop_window(*window.spans)
        return self.raster.crop_window(window.scale_up(self.header.size[0]).spans[0])

    @property
    def metadata(self) -> list[ImageMetadata]:
        return self.get_metadata(())

    def get_metadata(self, channel_names: ChannelNames) -> list[ImageMetadata]:
        """Return per-slice metadata for `channel_names`. Every call gives the same `Volume` objects."""
        cache = self._metadata_by_channels
        return cache.get(channel_names) or cache.setdefault(
            channel_names, self._build_metadata(channel_names)
        )

    def _build_metadata(self, channel_names: ChannelNames) -> list[ImageMetadata]:
        """The units come from the whole stack, since a slice may be blank or dark."""
        self.header.check_axes_named(self.path)
        stack, raster = self.header.stack, self.raster.select_channels(channel_names)
        stack_metadata = ImageMetadata.from_raster(raster, get_intensities(self.path, raster))
        assert stack
        assert stack_metadata.units
        windows = make_slice_windows(stack.slice_count, self.header.size)
        slice_metadata: list[ImageMetadata] = []
        for start in range(0, stack.slice_count, stack.depth):
            # The lazy sequence keeps no reference to the decoded pixels.
            slices = LazySequence(
                partial(read_image, self.path, channel_names=channel_names),
                windows[start : start + stack.depth],
            )
            values = stack_metadata.units.to_raw_values(sample := sample_slices(slices))
            volume = Volume(
                slices,
                stack.aspect_ratio,
                sample,
                compute_foreground_mean(values),
                self.path,
            )
            slice_metadata += (
                stack_metadata._replace(slice=VolumeSlice(volume, slice_index))
                for slice_index in range(stack.depth)
            )
        return slice_metadata


STACK_CACHE = DecodedFileCache(DecodedStack.from_path)


def load_stack(path: Path) -> DecodedStack:
    with wrap_read_errors(path):
        return STACK_CACHE(path)


def decode_raster(
    path: Path, window: Window | None = None, formats: Sequence[FileFormat] = IMAGE_FORMATS
) -> Raster:
    """Decode a 2D image, a 2D `window` of a large image, or the stack slice that a 3D `window` selects."""
    if not window or len(window.spans) == 2:
        with open_file(path, formats) as file:
            if not window and file.header.stack:
                file.header.check_axes_named(path)
                raise InputError(f"{path}: a stack of {file.header.stack}, but a 2D image is required")
            if not window or file.supports_windows:
                return file.read_raster(window)
    return load_stack(path)[window]


def open_intensity_array(path: Path, channel_names: ChannelNames = ()) -> LazyArray:
    """Open the image at `path` as an H×W×C array of the channels `channel_names`, or else of all.

    It has the file's dtype, unless the file states a band scale or offset, which is applied.
    """

    def convert_raster(raster: Raster) -> np.ndarray:
        raster = raster.select_channels(channel_names)
        pixels = get_intensities(path, raster)
        if raster.channels.scaling in ((), IDENTITY_SCALING):
            return pixels
        scales, offsets = np.array(raster.channels.scaling, np.float32).T
        return pixels * scales + offsets

    return _open_array(path, convert_raster)


def _open_array(path: Path, convert_raster: Callable[[Raster], np.ndarray]) -> LazyArray:
    """Open `path` as an array, which is decoded lazily if it is large. A stack has a leading slice axis."""
    if (header := read_header(path)).stack:
        values = convert_raster(load_stack(path).raster)
        return values.reshape(-1, *header.size, *values.shape[2:])
    if not header.is_large:
        return convert_raster(decode_raster(path))

    def read_window(index: tuple[slice, ...]) -> np.ndarray:
        """`index` is a `Window` or, since a channel axis may follow the columns, its `spans`."""
        return convert_raster(decode_raster(path, Window(index[-2:])))

    first_pixel = read_window(Window.from_size((1, 1)))
    return ArrayView((*header.size, *first_pixel.shape[2:]), first_pixel.dtype, read_window)


def read_sample_raster(path: Path) -> Raster:
    """Return evenly spaced windows of a large image, concatenated vertically.

    The sample is used to estimate the image's units and intensity scale.
    """
    return Raster.concatenate_rows(
        [decode_raster(path, window) for window in get_sample_windows(read_header(path).size)]
    )
