"""The overlays of infer.py: a greyscale image with tinted, outlined objects, above a colour key."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import is_class
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, get_block_size, get_sample_windows
from jcas_torch.io.legend import Legend
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import fits_in_memory

TINT_OPACITY = 0.3

LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)

DISPLAY_PERCENTILES = 0.1, 99.9
"""The intensities that become black and white, unless the image has 8 bits."""

MAX_SAMPLE_PIXELS = 1 << 18
"""The approximate pixel count from which the percentiles of an in-memory image are estimated."""

MAX_MONTAGE_SLICES, MONTAGE_TILE_SIZE_PIXELS = 16, 1024

RENDER_TILE_SIZE_PIXELS, MIN_FONT_SIZE_PIXELS = 1024, 11


def render_result_overlay(
    image: LazyArray, labels: LazyArray, legend: Legend, object_ids: LazyArray | None = None
) -> Image.Image:
    """Render the H×W `labels` over the H×W×C `image`. With a leading slice axis, render a montage.

    The outlines are those of `object_ids`, or else of the classes. A large image is subsampled.
    """
    size = labels.shape[-2:]
    if len(labels.shape) == 3:
        slice_count = labels.shape[0]
        indices = np.linspace(0, slice_count - 1, min(MAX_MONTAGE_SLICES, slice_count)).round().astype(int)
        stride = math.ceil(max(size) / MONTAGE_TILE_SIZE_PIXELS)
        selection = indices, slice(None, None, stride), slice(None, None, stride)
        image, labels = _build_montage(image[selection]), _build_montage(labels[selection], UNLABELLED)
        object_ids = None if object_ids is None else _build_montage(object_ids[selection])
    stride = 1 if isinstance(image, np.ndarray) else math.ceil(max(size) / get_limits().max_overlay_size)
    overlay, present_labels = _render_blocks(image, labels, object_ids, legend, stride)
    return _append_colour_key(overlay, legend, present_labels)


def _build_montage(slices: np.ndarray, fill_value: int = 0) -> np.ndarray:
    """Arrange N×H×W or N×H×W×C `slices` in a grid, in row-major order."""
    column_count = math.ceil(math.sqrt(len(slices)))
    padding = [(0, -len(slices) % column_count)] + [(0, 0)] * (slices.ndim - 1)
    grid = np.pad(slices, padding, constant_values=fill_value).reshape(-1, column_count, *slices.shape[1:])
    return grid.swapaxes(1, 2).reshape(-1, column_count * slices.shape[2], *slices.shape[3:])


def _render_blocks(
    image: LazyArray, labels: LazyArray, object_ids: LazyArray | None, legend: Legend, stride: int
) -> tuple[Image.Image, list[int]]:
    """Return the overlay of every `stride`-th pixel, and the tinted labels that occur in it."""
    colours = np.zeros((UNLABELLED + 1, 3), np.float32)
    colours[: len(legend.names)] = legend.colours
    # Nodata is opaque black.
    opacities = np.ones(UNLABELLED + 1, np.float32)
    opacities[: len(legend.names)] = [TINT_OPACITY * is_class(name) for name in legend.names]
    low, high = _estimate_display_range(image, labels)
    height, width = Window.from_size(labels.shape).scale_down(stride).size
    overlay, is_present = Image.new("RGB", (width, height)), np.zeros(UNLABELLED + 1, bool)
    for tile in Window.from_size((height, width)).split_tiles(RENDER_TILE_SIZE_PIXELS, margin=1):
        block_labels = _read_subsampled(labels, tile.window, stride)
        is_present[block_labels] = True
        values = np.nan_to_num((_read_subsampled(image, tile.window, stride) - low) / (high - low)).clip(0, 1)
        grey = 255 * (values @ LUMA_WEIGHTS if values.shape[2] == 3 else values.mean(2))
        opacity = opacities[block_labels]
        if object_ids is None:
            opacity[_find_boundaries(block_labels) & (opacity > 0)] = 1
        else:
            block_ids = _read_subsampled(object_ids, tile.window, stride)
            opacity[_find_boundaries(block_ids) & (block_ids > 0)] = 1
        pixels = grey[..., None] + opacity[..., None] * (colours[block_labels] - grey[..., None])
        core_pixels = pixels[tile.core_in_window.spans].round().astype(np.uint8)
        overlay.paste(Image.fromarray(core_pixels), (tile.core.corner[1], tile.core.corner[0]))
    return overlay, [label for label, name in enumerate(legend.names) if is_present[label] and is_class(name)]


def _read_subsampled(array: LazyArray, window: Window, stride: int) -> np.ndarray:
    """Return `window` of `array[::stride, ::stride]`, reading one block at a time."""
    values = np.empty((*window.size, *array.shape[2:]), array.dtype)
    for block in window.split_blocks(math.ceil(get_block_size(window.size) / stride)):
        source = Window(slice(span.start * stride, (span.stop - 1) * stride + 1) for span in block.spans)
        pixels = array[source.spans if len(array.shape) == 3 else source]
        values[block.make_relative_to(window).spans] = pixels[::stride, ::stride]
    return values


def _estimate_display_range(image: LazyArray, labels: LazyArray) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's intensities for black and for white. Nodata pixels are excluded."""
    low, high = np.zeros(image.shape[2]), np.full(image.shape[2], 255.0)
    if image.dtype != np.uint8:
        step = math.ceil(math.sqrt(math.prod(labels.shape) / MAX_SAMPLE_PIXELS))
        windows = (
            [Window(slice(0, length, step) for length in labels.shape)]
            if fits_in_memory(*image.shape)
            else get_sample_windows(labels.shape)
        )
        sample = np.concatenate([image[window.spans][labels[window] != UNLABELLED] for window in windows])
        if len(sample := sample[np.isfinite(sample).all(1)]):
            low, high = np.percentile(sample.astype(float), DISPLAY_PERCENTILES, axis=0)
    return low, np.where(high > low, high, low + 1)


def _find_boundaries(regions: np.ndarray) -> np.ndarray:
    """Return the mask of the pixels that share an edge with a pixel of another value in `regions`."""
    is_boundary = np.zeros(regions.shape, bool)
    for first, second in (np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1]):
        differs = regions[first] != regions[second]
        is_boundary[first] |= differs
        is_boundary[second] |= differs
    return is_boundary


def _append_colour_key(overlay: Image.Image, legend: Legend, labels: Sequence[int]) -> Image.Image:
    """Return `overlay` above a white strip with the colour and name of each of `labels`."""
    font_size = max(MIN_FONT_SIZE_PIXELS, max(overlay.size) // 60)
    font, padding = _load_font(font_size), font_size // 2
    names = [" ".join(legend.names[label].split()) for label in labels]
    entry_widths = [font_size + 3 * padding + math.ceil(font.getlength(name)) for name in names]
    width = max([overlay.width, *entry_widths])
    positions, left, top = [], 0, overlay.height + padding
    for entry_width in entry_widths:
        if left + entry_width > width:
            left, top = 0, top + font_size + padding
        positions.append((left + padding, top))
        left += entry_width
    canvas = Image.new("RGB", (width, top + font_size + padding), "white")
    canvas.paste(overlay)
    draw_context = ImageDraw.Draw(canvas)
    for label, name, (left, top) in zip(labels, names, positions, strict=True):
        draw_context.rectangle((left, top, left + font_size, top + font_size), legend.colours[label], "black")
        draw_context.text((left + font_size + padding, top + font_size / 2), name, "black", font, "lm")
    return canvas


@cache
def _load_font(font_size: int) -> ImageFont.FreeTypeFont:
    # Pillow's built-in font lacks most non-ASCII characters. Matplotlib is slow to import.
    from matplotlib import get_data_path

    return ImageFont.truetype(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), font_size)
