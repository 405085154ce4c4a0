"""The intensity scale that a model applies to every image."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from jcas_torch.errors import InputError
from jcas_torch.geometry import subsample_pixels
from jcas_torch.io.units import IntensityUnits
from jcas_torch.preprocessing.tone import ToneCorrection
from jcas_torch.runtime.scheduler import WorkEstimate, parallel_map
from jcas_torch.runtime.transfers import copy_to_device, read_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks

OUTLIER_FRACTION = 0.001
"""The fraction of values ignored at each extreme, so that a few bright pixels cannot set the scale."""

MAX_MEAN_OFFSET_RANGES = 8.0
"""An image whose mean is this many training ranges from the range's centre has a different scale."""

WINSORIZED_FRACTION = 0.02
"""That mean is winsorised by this fraction at each end: hot pixels and rare bright objects are unbounded."""

MIN_SIGNAL_FRACTION = 1 / 100
"""A non-blank image whose magnitude stays below this fraction of the range also has a different scale."""

MAX_OVERSHOOT = 0.25
"""The fraction of their range by which filters, noise or a gain may move values beyond it."""

MAX_SCALED_MAGNITUDE = 1e4
"""Scaled values are clipped to this magnitude, so that float16 can represent them."""

MAX_SAMPLED_PIXELS = 20_000
"""The approximate maximum number of pixels that are read from an image to fit or check its range."""


class IntensityScale(ResizableModule):
    """Maps the intensity range of the training images to [0, 1]. Before `fit`, that range is [0, 1].

    Three channels are assumed to be RGB and share one range, which preserves hue. With any other channel
    count, each channel has a separate range.
    """

    low: Tensor
    high: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("low", torch.empty(0))
        self.register_buffer("high", torch.empty(0))

    def fit(self, images: Iterable[Tensor]) -> None:
        """Fit the range of C×H×W `images`. Greyscale and RGB images may be mixed."""
        ranges = parallel_map(
            lambda batch: list(map(estimate_range, batch)),
            images,
            lambda image: WorkEstimate(image.shape[1:]),
        )
        self.fit_ranges(list(ranges))

    def fit_ranges(self, ranges: Sequence[Tensor]) -> None:
        """Fit the range of images for which `estimate_range` returned `ranges`."""
        channel_count = check_channel_counts(ranges)
        bounds = torch.stack([bounds.expand(channel_count, 2) for bounds in ranges]).to(self.low.device)
        low, high = bounds[..., 0].amin(0), bounds[..., 1].amax(0)
        if len(low) == 3:
            low, high = low.min().repeat(3), high.max().repeat(3)
        self.low, self.high = low, torch.where(high > low, high, low + low.abs().clamp(min=1))

    @property
    def is_unit_interval(self) -> bool:
        """Whether the training images lie between 0 and 1, as those of unsigned integer files do."""
        bounds = [*read_buffer(self.low), *read_buffer(self.high)]
        return all(-MAX_OVERSHOOT / 2 < bound < 1 + MAX_OVERSHOOT for bound in bounds)

    def forward(self, images: Tensor, tone: ToneCorrection | None = None) -> Tensor:
        """Correct and scale B×C×H×W or C×H×W `images`, and move them to this module's device."""
        return self._scale_images(copy_to_device(images.detach(), self.low.device), tone)

    def check_image(
        self, image: Tensor, units: IntensityUnits | None = None, tone: ToneCorrection | None = None
    ) -> None:
        """Raise `InputError` if a C×H×W `image` has the wrong channel count or scale, or non-finite values.

        The message reports values in `units`, which are those of the files that the scale was fitted on.
        """
        _check_finite_values(image)
        sample = self.match_channels(as_float(subsample_pixels(image, MAX_SAMPLED_PIXELS)).detach())
        if self._is_out_of_range(sample, tone) or self._is_near_zero(sample, tone):
            bounds = self._get_bounds(sample.device)
            extremes = torch.stack([sample.min(), sample.max(), bounds[0].min(), bounds[1].max()])
            minimum, maximum, low, high = (units.to_raw_values(extremes) if units else extremes).tolist()
            raise InputError(
                f"images: values of {minimum:.5g} to {maximum:.5g} are far from the model's scale, "
                f"{low:.5g} to {high:.5g}; use the units and bit depth of the training images"
            )

    def _is_out_of_range(self, sample: Tensor, tone: ToneCorrection | None) -> bool:
        values = self._scale_images(sample, tone).flatten()
        if (values - 0.5).abs().max() <= MAX_MEAN_OFFSET_RANGES:  # Then so is any mean, without a selection.
            return False
        tail_count = int(WINSORIZED_FRACTION * len(values))
        minimum, maximum = (values.kthvalue(k).values for k in (1 + tail_count, len(values) - tail_count))
        return bool((values.clamp(minimum, maximum).mean() - 0.5).abs() > MAX_MEAN_OFFSET_RANGES)

    def _is_near_zero(self, sample: Tensor, tone: ToneCorrection | None) -> bool:
        """Return whether `sample` is too close to zero to be in the training images' units.

        A dark frame in the correct units is accepted: it has few distinct values, or the training dark level.
        """
        low, high = self._get_bounds(sample.device, tone)
        if sample.abs().max() >= MIN_SIGNAL_FRACTION * (high - low).max():
            return False
        has_training_dark_level = 1 / 2 < sample.quantile(OUTLIER_FRACTION) / low.min() < 2
        return not has_training_dark_level and len(sample.unique()) > 64

    def check_state(self, num_classes: int) -> StateChecks:
        yield "low", self.low.ndim == 1 and self.low.shape == self.high.shape

    def _scale_images(self, images: Tensor, tone: ToneCorrection | None) -> Tensor:
        low, high = self._get_bounds(images.device, tone)
        return (
            (self.match_channels(images) - low)
            .div_(high - low)
            .clamp_(-MAX_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)
        )

    def _get_bounds(self, device: torch.device, tone: ToneCorrection | None = None) -> Tensor:
        """Return the 2×C×1×1 values that `tone` maps to the bounds.

        They are on `device`, so that checking a CPU image does not wait for a GPU.
        """
        bounds = np.array([read_buffer(self.low) or [0.0], read_buffer(self.high) or [1.0]])
        return copy_to_device((bounds - tone.offset) / tone.gain if tone else bounds, device)[..., None, None]

    def match_channels(self, images: Tensor) -> Tensor:
        images, actual_channels, expected_channels = images.float(), images.shape[-3], len(self.low)
        if (actual_channels, expected_channels) == (3, 1):
            return images.mean(-3, keepdim=True)
        if (
            expected_channels
            and actual_channels != expected_channels
            and (actual_channels, expected_channels) != (1, 3)
        ):
            raise InputError(
                f"images: the model was trained on {expected_channels} channels, not {actual_channels}"
            )
        return images


def check_channel_counts(ranges: Iterable[Tensor]) -> int:
    """Return the channel count of the images with these C×2 `ranges`. Greyscale and RGB may be mixed."""
    if not (channel_counts := set(map(len, ranges))):
        raise InputError("images: no pixel has data")
    if len(channel_counts) > 1 and channel_counts != {1, 3}:
        raise InputError(f"images: some have {min(channel_counts)} channels and some {max(channel_counts)}")
    return max(channel_counts)


def as_float(image: Tensor) -> Tensor:
    """Convert `image` to float32. uint8 and uint16 are divided by their maximum, as they are in files."""
    if image.dtype in (torch.uint8, torch.uint16):
        return image.float().div_(torch.iinfo(image.dtype).max)
    return image.float()


def _check_finite_values(images: Tensor) -> None:
    # `isfinite` would copy the images.
    if images.is_floating_point() and not torch.stack([images.amin(), images.amax()]).isfinite().all():
        raise InputError("images: some values are NaN or infinite")


def estimate_range(image: Tensor) -> Tensor:
    """Return each channel's minimum and maximum as C×2, excluding outliers and hot pixels."""
    _check_finite_values(image)
    values, despeckled = _sample_pixels(image)
    quantile_levels = values.new_tensor([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION])
    low, high = despeckled.quantile(quantile_levels, dim=1, keepdim=True)
    # Isolated pixels more than one range outside the range are sensor defects, however many there are.
    is_defective = (values < 2 * low - high) | (values > 2 * high - low)
    return torch.where(is_defective, despeckled, values).quantile(quantile_levels, dim=1).T


def _sample_pixels(image: Tensor) -> tuple[Tensor, Tensor]:
    """Return C×N sampled values, and the same clamped to the range that two of their neighbours reach.

    The clamp removes isolated pixels but preserves thin lines.
    """
    image, (height, width) = as_float(image.detach()), image.shape[1:]
    flat_indices = torch.arange(
        0, height * width, height * width // MAX_SAMPLED_PIXELS + 1, device=image.device
    )
    offsets = torch.tensor([-1, 0, 1], device=image.device)
    rows = (flat_indices[:, None] // width + offsets) % height
    columns = (flat_indices[:, None] + offsets) % width
    neighbourhoods = image[:, rows[:, :, None], columns[:, None, :]].flatten(2)
    # NumPy sorts short rows several times faster than torch.
    sorted_neighbourhoods = torch.from_numpy(np.sort(neighbourhoods.cpu().numpy())).to(image.device)
    values = neighbourhoods[..., 4]
    return values, values.clamp(sorted_neighbourhoods[..., 2], sorted_neighbourhoods[..., -3])
