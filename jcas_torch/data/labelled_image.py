"""An image file with its labels, which are read lazily."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.channels import ChannelNames, match_channel_names, select_common_names
from jcas_torch.io.image import (
    ImageMetadata,
    as_tensor,
    decode_raster,
    get_intensities,
    load_stack,
    read_sample_raster,
)
from jcas_torch.io.lazy_array import make_slice_windows
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import NO_HEADER, ImageHeader, Raster, StackLayout
from jcas_torch.io.registry import try_read_header

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor

    from jcas_torch.runtime.memory import QuotaCache

ImageSize = tuple[int, int]
"""Height and width."""

LabelReader = Callable[..., np.ndarray]
"""`read_labels(size, window=None)` returns H×W uint8 labels. Rasterisers need the image `size`."""

SPLIT_NAMES = ("train", "val", "test")


class ImageStats(NamedTuple):
    """Statistics from decoding an image once."""

    size: ImageSize
    channel_count: int
    is_blank: bool
    metadata: ImageMetadata
    has_nodata: bool
    """Whether the image has any nodata pixels."""


@dataclass(frozen=True)
class LabelledImage:
    """An image file and the function that reads its labels."""

    stem: str
    image_path: Path
    label_paths: tuple[Path, ...]
    """The files that the labels are read from."""
    read_labels: LabelReader
    """Returns class indices or `UNLABELLED`."""
    label_counts: tuple[ImageSize, np.ndarray] | None = None
    """The mask size and the pixel counts of the 256 labels, if the loader has already computed them."""
    style: str | None = None
    supports_windows: bool = False
    """Whether `read_labels` accepts a `window`."""
    window: Window | None = None
    """The tile of a large image, or the slice of a stack, that this sample represents."""
    has_label_stack: bool = False
    """Whether the labels are a stack that matches the image stack."""
    channel_names: ChannelNames = ()
    """The order in which the channels are read, if it is not the file's."""
    whole_sample: Tensor | None = field(default=None, compare=False)
    """For a tile, `ImageMetadata.whole_sample`. The tiles of an image share it."""

    @cached_property
    def header(self) -> ImageHeader:
        """The header of the image file, or `NO_HEADER` for a subimage."""
        return NO_HEADER if self.window else try_read_header(self.image_path)

    @property
    def requires_subimages(self) -> bool:
        """Whether the sample can only be read through `iterate_subimages`."""
        return self.header.is_large or bool(self.header.stack)

    @property
    def is_slice(self) -> bool:
        return self.window is not None and len(self.window.spans) == 3

    def iterate_subimages(self) -> Iterator[LabelledImage]:
        """Yield the labelled tiles of a large image, the labelled slices of a stack, or else `self`."""
        if not self.requires_subimages:
            yield self
            return
        stack, whole_sample = self.header.stack, None
        if not stack:
            raster = read_sample_raster(self.image_path).select_channels(self.channel_names)
            whole_sample = as_tensor(get_intensities(self.image_path, raster), raster)
        for name, window, labels in self._read_slices(stack) if stack else self._read_tiles():
            if labels.min() < UNLABELLED:
                yield replace(
                    self,
                    stem=f"{self.stem} {name}",
                    read_labels=partial(_read_subimage_labels, self.read_labels, self.header.size, window),
                    label_counts=_count_labels(labels),
                    window=window,
                    whole_sample=whole_sample,
                )

    def _read_tiles(self) -> Iterator[tuple[str, Window, np.ndarray]]:
        """Yield the name, window and labels of each tile."""
        if not self.supports_windows:
            raise InputError(
                f"{self.label_paths[0]}: this format cannot be read in tiles, and {self.image_path} is too "
                "large to read whole; save the labels as a tiled TIFF or a Zarr, or as GeoJSON"
            )
        size = self.header.size
        self.check_size(self.label_counts[0] if self.label_counts else size, size)
        for block in Window.from_size(size).split_blocks(get_limits().label_block_size):
            labels = self.read_labels(size, block)
            for tile in block.split_blocks(get_limits().subimage_size):
                yield f"at {tile.corner[1]},{tile.corner[0]}", tile, labels[tile.make_relative_to(block)]

    def _read_slices(self, stack: StackLayout) -> Iterator[tuple[str, Window, np.ndarray]]:
        """Yield the name, window and labels of each slice."""
        self.header.check_axes_named(self.image_path)
        if not self.has_label_stack:
            raise InputError(
                f"{self.label_paths[0]}: {self.image_path} is a stack, and its labels must be one stack of "
                "its shape"
            )
        for slice_index, window in enumerate(make_slice_windows(stack.slice_count, self.header.size)):
            yield stack.format_slice_name(slice_index), window, self.read_labels(self.header.size, window)

    def is_all_background(self) -> bool:
        return all(has_only_background(subimage.count_labels()[1]) for subimage in self.iterate_subimages())

    @cached_property
    def cache(self) -> QuotaCache:
        """The decoded image and labels. It is enabled only while training reads them repeatedly."""
        from jcas_torch.runtime.memory import QuotaCache

        return QuotaCache()

    def decode_raster(self) -> Raster:
        if self.window and self.is_slice:
            raster = self.cache.get_value("stack", partial(load_stack, self.image_path))[self.window]
        else:
            raster = self.cache.get_value("raster", partial(decode_raster, self.image_path, self.window))
        return raster.select_channels(self.channel_names)

    def decode_labels(self, size: ImageSize) -> np.ndarray:
        return self.cache.get_value("labels", partial(self.read_labels, size))

    def read_image(self) -> Tensor:
        """Return the C×H×W image, as `io.image.read_image` does."""
        raster = self.decode_raster()
        return as_tensor(get_intensities(self.image_path, raster), raster)

    @cached_property
    def image_stats(self) -> ImageStats:
        raster = self.decode_raster()
        pixels = get_intensities(self.image_path, raster)
        height, width, channel_count = pixels.shape
        # Test the first row first: for nearly all images, this avoids a full comparison.
        is_blank = all((region == pixels[0, 0]).all() for region in (pixels[0], pixels))
        if self.window and self.is_slice:
            slice_metadata = load_stack(self.image_path).get_metadata(self.channel_names)
            is_blank, metadata = False, slice_metadata[self.window.corner[0]]
        else:
            metadata = ImageMetadata.from_raster(raster, pixels)._replace(whole_sample=self.whole_sample)
        return ImageStats((height, width), channel_count, is_blank, metadata, raster.missing_mask is not None)

    def count_labels(self) -> tuple[ImageSize, np.ndarray]:
        """Return the mask size and the pixel counts of the 256 labels."""
        return self.label_counts or _count_labels(self.decode_labels(self.image_stats.size))

    def read_image_and_labels(self) -> tuple[Tensor, np.ndarray]:
        """Return the C×H×W image and its H×W labels. Nodata pixels are `UNLABELLED`."""
        image = self.read_image()
        size = image.shape[1], image.shape[2]
        labels = self.decode_labels(size)
        self.check_size(labels.shape, size)
        return image, np.where(image[0].isnan().numpy(), np.uint8(UNLABELLED), labels)

    def check_size(self, annotation_size: ImageSize, image_size: ImageSize) -> None:
        if self.label_paths:
            check_annotation_size(self.label_paths[0], annotation_size, image_size, self.image_path)


def align_channel_order(samples: Mapping[str, LabelledImage]) -> dict[str, LabelledImage]:
    """Return `samples` with their named channels in the most frequent order. Training refuses a mismatch."""
    common_names = select_common_names(sample.header.channel_names for sample in samples.values())
    return {
        stem: replace(sample, channel_names=common_names)
        if (names := sample.header.channel_names) != common_names
        and len(names) == len(common_names)
        and match_channel_names(names, common_names)
        else sample
        for stem, sample in samples.items()
    }


def _read_subimage_labels(
    read_labels: LabelReader, size: ImageSize, window: Window, _: ImageSize
) -> np.ndarray:
    return read_labels(size, window)


def _count_labels(labels: np.ndarray) -> tuple[ImageSize, np.ndarray]:
    return labels.shape, np.bincount(labels.ravel(), minlength=256)


def has_only_background(label_counts: np.ndarray) -> bool:
    """Return whether `label_counts` has only background pixels, as in the export of an unannotated frame."""
    return bool(label_counts[0] == label_counts.sum())


def check_annotation_size(
    label_path: Path, annotation_size: ImageSize, size: ImageSize, image_name: object = "the image"
) -> None:
    """Raise `InputError` if `annotation_size` differs from the image `size`."""
    if annotation_size != size:
        hint = "; was one of them rotated since?" if annotation_size == size[::-1] else ""
        raise InputError(
            f"{label_path}: the labels are {annotation_size[1]}×{annotation_size[0]}, "
            f"but {image_name} is {size[1]}×{size[0]}{hint}"
        )
