"""Views of the image around a point. Nothing here reads the prediction."""

from functools import lru_cache

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from jcas_torch.data.results.reader import StoredResult
from jcas_torch.geometry import Window, subsample_pixels
from jcas_torch.inference.overlays import to_rgb_image
from jcas_torch.io.image import read_image, read_sample_raster, to_tensor_with_metadata
from jcas_torch.io.registry import read_header

VIEW_SIZE_PIXELS = 481
"""Odd, so that the point is at the centre of a screen pixel."""

RANGE_QUANTILES = 0.001, 0.999
"""The quantiles of an image's values that are displayed as black and as white."""

MAX_RANGE_FACTOR = 1.5
"""The displayed range extends towards the maximum value, up to this multiple of the quantiles' range."""

RANGE_SAMPLE_PIXELS, RANGE_SAMPLE_SLICES = 100_000, 5

MARKER_COLOUR, MARKER_GAP_PIXELS, MARKER_LENGTH_PIXELS = "yellow", 7, 16


class ImageViewer:
    """Renders crops of one image, all with the same contrast. A large image is read only by windows."""

    def __init__(self, result: StoredResult) -> None:
        result.check_image()
        self.path, self.header = result.image_path, read_header(result.image_path)
        self.slice_count = self.header.stack.slice_count if self.header.stack else 1
        self._read_slice = lru_cache(maxsize=1)(self._decode_slice)
        # The header of an image that is always decoded whole may have no size.
        self.size = self.header.size if self.header.is_large else tuple(self._read_slice(0).shape[1:])
        if self.header.is_large:
            samples = [
                subsample_pixels(
                    to_tensor_with_metadata(self.path, read_sample_raster(self.path))[0], RANGE_SAMPLE_PIXELS
                )
            ]
        else:
            indices = np.unique(np.linspace(0, self.slice_count - 1, RANGE_SAMPLE_SLICES).round().astype(int))
            samples = [
                subsample_pixels(self._read_slice(index), RANGE_SAMPLE_PIXELS).clone()
                for index in indices.tolist()
            ]
        values = torch.cat([sample.flatten(1) for sample in samples], 1)
        self._low, self._high = values.nanquantile(torch.tensor(RANGE_QUANTILES), 1).nan_to_num()
        # The headroom keeps small bright objects unsaturated, and its limit ignores a hot pixel.
        maxima = values.nan_to_num(-torch.inf).amax(1).maximum(self._high)
        self._high = maxima.minimum(self._low + MAX_RANGE_FACTOR * (self._high - self._low))

    @property
    def channel_count(self) -> int:
        return len(self._low)

    def render_view(
        self,
        slice_index: int,
        row: int,
        column: int,
        radius: int,
        channel: int | None = None,
        gain: float = 1,
    ) -> Image.Image:
        """Render the pixels within `radius` of a point, with a marker. No `channel` means a composite."""
        full_window = Window.from_corner((row - radius, column - radius), (2 * radius + 1,) * 2)
        window = full_window.add_margin(0, self.size)
        crop = (
            read_image(self.path, window) if self.header.is_large else self._read_slice(slice_index)[window]
        )
        canvas = Image.new("RGB", (2 * radius + 1, 2 * radius + 1))
        top, left = window.make_relative_to(full_window).corner
        canvas.paste(to_rgb_image(gain * self._scale_channels(crop, channel)), (left, top))
        view = canvas.resize((VIEW_SIZE_PIXELS, VIEW_SIZE_PIXELS), Image.Resampling.BICUBIC)
        _draw_marker(view)
        return view

    def _decode_slice(self, slice_index: int) -> Tensor:
        window = Window.from_corner((slice_index, 0, 0), (1, *self.header.size))
        return read_image(self.path, window if self.header.stack else None)

    def _scale_channels(self, crop: Tensor, channel: int | None) -> Tensor:
        """Return the displayed channels in [0, 1]. Those of an RGB image share a range, to keep its hues."""
        low, high = self._low[:, None, None], self._high[:, None, None]
        if channel is None and len(crop) == 3:
            low, high = low.min(), high.max()
        scaled = ((crop - low) / (high - low)).nan_to_num()
        if channel is not None:
            return scaled[channel, None]
        return scaled[[0, 1, 0]] if len(scaled) == 2 else scaled[:3]


def _draw_marker(view: Image.Image) -> None:
    """Draw a crosshair with an open centre, outlined so that it is visible on any colour."""
    draw, centre = ImageDraw.Draw(view), (VIEW_SIZE_PIXELS - 1) / 2
    for colour, width in ("black", 3), (MARKER_COLOUR, 1):
        for dx, dy in (1, 0), (-1, 0), (0, 1), (0, -1):
            distances = MARKER_GAP_PIXELS, MARKER_GAP_PIXELS + MARKER_LENGTH_PIXELS
            draw.line(
                [(centre + dx * distance, centre + dy * distance) for distance in distances], colour, width
            )
