"""The size limits of image files, and the sizes of the blocks in which large images are processed."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from pydantic import PositiveInt

from jcas_torch.settings import Settings

LIMITS_VARIABLE = "JCAS_SIZE_LIMITS"
"""The environment variable with the overridden limits, as JSON. Threads and child processes share it."""


class SizeLimits(Settings):
    """A field that ends in `_size` or `_margin` is a length in pixels, along each axis."""

    max_pixels: PositiveInt = 150_000_000
    """The maximum pixel count of an image that is decoded whole. A larger one is read by windows."""
    max_samples: PositiveInt = 600_000_000
    """The maximum of pixel count × channel count of an image or a stack that is decoded whole."""
    max_windowed_pixels: PositiveInt = 50 * 10**9
    """The maximum pixel count of an image that is read by windows."""
    max_chunk_bytes: PositiveInt = 1 << 28
    """The maximum decoded size of one strip, tile or chunk of such an image."""
    max_channels: PositiveInt = 1024
    max_slices: PositiveInt = 50_000
    max_slice_samples: PositiveInt = 64_000_000
    """Limited because several slices of a stack, with their context, are in memory at once."""
    max_scene_pixels: PositiveInt = 3 << 19
    """An image with up to this pixel count is never treated as a mosaic."""
    max_vector_file_bytes: PositiveInt = 1 << 30
    """The maximum size of a vector annotation file."""
    max_roi_bytes: PositiveInt = 1 << 28
    """The maximum uncompressed size of the ImageJ ROIs of one image."""
    max_outline_vertices: PositiveInt = 1_000_000
    """An exported object with more vertices is cut into parts at the edges of blocks."""

    sample_window_size: PositiveInt = 96
    """The windows from which the intensity units and the alpha band of a large image are estimated."""
    array_block_size: PositiveInt = 2048
    """The blocks in which a 2D mask is measured."""
    label_block_size: PositiveInt = 4096
    """The blocks in which a large mask is scanned for labels."""
    subimage_size: PositiveInt = 1024
    """The maximum size of a training crop of a large image, so that it is a single tile for a model."""
    inference_block_size: PositiveInt = 3072
    """The blocks in which a large image of up to three channels is segmented, each as a tiled mosaic."""
    inference_block_margin: PositiveInt = 192
    """The context that is read around a block of `inference_block_size`."""
    max_overlay_size: PositiveInt = 8192
    """The overlay of a large image is subsampled until its longer axis is at most this size."""
    min_overview_size: PositiveInt = 1024
    """The minimum size of the longer axis of a level in a mask's pyramid."""
    tiff_tile_size: PositiveInt = 512
    zarr_chunk_size: PositiveInt = 1024


DEFAULT_LIMITS = SizeLimits()


def get_limits() -> SizeLimits:
    """Return the limits of the innermost `use_limits` block, or else `DEFAULT_LIMITS`."""
    text = os.environ.get(LIMITS_VARIABLE)
    return _parse_limits(text) if text else DEFAULT_LIMITS


@contextmanager
def use_limits(limits: SizeLimits) -> Iterator[None]:
    """Apply `limits` during the block to all threads, and to the processes that the block starts."""
    previous_text = os.environ.get(LIMITS_VARIABLE, "")
    os.environ[LIMITS_VARIABLE] = limits.model_dump_json()
    try:
        yield
    finally:
        os.environ[LIMITS_VARIABLE] = previous_text


def is_mosaic(size: Sequence[int], training_pixel_count: float) -> bool:
    """Return whether an image of `size` contains many scenes of `training_pixel_count` pixels each.

    This determines a pixel's context, so it does not depend on the tiling.
    """
    return size[0] * size[1] > max(get_limits().max_scene_pixels, 2 * training_pixel_count)


_parse_limits = lru_cache(maxsize=1)(SizeLimits.model_validate_json)
