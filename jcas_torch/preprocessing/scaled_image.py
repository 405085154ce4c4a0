"""A lazily scaled and downsampled image, computed per window so that a large image is never copied."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.geometry import Window
from jcas_torch.preprocessing.intensity import IntensityScale, as_float
from jcas_torch.preprocessing.tone import ToneCorrection


class ScaledImage:
    """A C×H×W image on a model's intensity scale and device, average-pooled by `downsampling_factor`."""

    def __init__(
        self,
        original: Tensor,
        scale: IntensityScale,
        downsampling_factor: int = 1,
        input_size: Sequence[int] | None = None,
        nodata_mask: Tensor | None = None,
        tone: ToneCorrection | None = None,
    ) -> None:
        self.original, self.scale, self.downsampling_factor = original, scale, downsampling_factor
        self.tone = tone
        self.input_size = input_size
        """The size of the caller's image, from which `original` may have been resampled."""
        self.nodata_mask = nodata_mask
        """The nodata pixels of the caller's image, which have been filled in `original`."""
        size = Window.from_size(original.shape[1:]).scale_down(downsampling_factor).size
        self.shape = torch.Size([len(scale.low) or len(original), *size])

    def __getitem__(self, window: Window) -> Tensor:
        pixels = as_float(self.original[window.scale_up(self.downsampling_factor)])
        if self.downsampling_factor > 1:
            pixels = F.avg_pool2d(pixels, self.downsampling_factor, ceil_mode=True)
        return self.scale(pixels, self.tone)

    def get_nodata_mask(self, window: Window) -> Tensor:
        """Return the nodata mask of `window`, sampled from `nodata_mask` at the pixel centres."""
        assert self.nodata_mask is not None
        rows, columns = (
            (2 * torch.arange(span.start, span.stop, device=self.nodata_mask.device) + 1)
            * input_length
            // (2 * scaled_length)
            for span, input_length, scaled_length in zip(
                window.spans, self.nodata_mask.shape, self.shape[1:], strict=True
            )
        )
        return self.nodata_mask[rows[:, None], columns].to(self.scale.low.device)
