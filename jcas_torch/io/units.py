"""Intensity units (dtype, bit depth and white level) of an image, and conversion between them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import Field

from jcas_torch.errors import InputError
from jcas_torch.settings import Settings

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor

MAX_SENSOR_BIT_DEPTH = 14
"""Cameras store up to this many bits in a 16-bit file, usually without declaring the bit depth."""

MAX_PEAK_RATIO = 8
"""Files of different dtypes have different units if the ratio of their peaks exceeds this value."""

NumberType = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float"]


class IntensityUnits(Settings):
    """The intensity units of one image. `white` and `peak` are raw file values."""

    number_type: NumberType
    bits: int | None = Field(default=None, ge=1, le=64)
    """The bit depth, if the file declares fewer bits than its dtype has."""
    white: float | None = Field(default=None, gt=0)
    """The value of full brightness, if it can be determined from the file."""
    peak: float
    """The maximum value, excluding hot pixels."""

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, bits: int | None = None) -> Self:
        """Build the units from H×W×C `pixels` in the file's dtype and the declared bit depth, `bits`."""
        number_type = "float" if pixels.dtype.kind == "f" else pixels.dtype.name
        peak = _compute_peak(pixels)
        if not (bits and pixels.dtype.kind in "ui" and bits < 8 * pixels.itemsize and peak < 2**bits):
            bits = None
        white = 2**bits - 1 if bits else _infer_white_level(pixels, peak)
        return cls.from_mapping({"number_type": number_type, "bits": bits, "white": white, "peak": peak})

    @classmethod
    def infer_from_tensor(cls, image: Tensor) -> Self | None:
        """Infer the units of the file that the C×H×W `image` was read from, or return None if unknown."""
        if not (number_type := infer_number_type(image)):
            return None
        if image.is_floating_point():
            image = (image.detach().float() * np.iinfo(number_type).max).round_()
        return cls.from_pixels(image.cpu().numpy().astype(number_type).transpose(1, 2, 0))

    @property
    def kind(self) -> str:
        """The dtype and bit depth. Files of the same kind are assumed to have the same units."""
        return f"{self.bits}-bit {self.number_type}" if self.bits else self.number_type

    def to_raw_values(self, image: Tensor) -> Tensor:
        """Convert `image`, scaled as by `read_image`, to raw file values."""
        if self.number_type == "float" or not image.is_floating_point():
            return image.float()
        low, high = get_dtype_range(np.dtype(self.number_type))
        return (image.float() * float(high - low)).add_(low).round_()

    def from_raw_values(self, values: Tensor) -> Tensor:
        """Scale raw file `values` as `read_image` does."""
        low, high = get_dtype_range(np.dtype(self.number_type))
        return (values - low).div_(float(high - low))

    def compute_conversion_factor(self, other: IntensityUnits, may_be_dark: bool) -> float:
        """Return the factor that converts values to the `other` units. Raise `InputError` if ambiguous."""
        if self.kind == other.kind:
            return 1
        if self.white and other.white:
            return other.white / self.white
        # With an unknown bit depth, the only safe factor is 1, and the two value ranges must be compatible.
        if white := self.white or other.white:
            is_compatible = (other.peak if self.white else self.peak) <= white
        else:
            is_too_dark = MAX_PEAK_RATIO * abs(self.peak) < other.peak and not may_be_dark
            is_compatible = self.peak <= MAX_PEAK_RATIO * abs(other.peak) and not is_too_dark
        if not is_compatible:
            raise InputError(
                f"images: has {self.kind} values up to {self.peak:.6g}, but the training images have "
                f"{other.kind} values up to {other.peak:.6g}, and the files do not give a conversion factor; "
                "save it at the bit depth and in the units of the training images"
            )
        return 1


def get_dtype_range(dtype: np.dtype) -> tuple[int, int]:
    """Return the values of `dtype` that are scaled to 0 and 1.

    Integers wider than 16 bits map 0 to 0, because float32 lacks the precision for an offset.
    """
    if dtype.kind not in "ui":
        return 0, 1
    return np.iinfo(dtype).min if dtype.itemsize <= 2 else 0, np.iinfo(dtype).max


def infer_number_type(image: Tensor) -> str | None:
    """Infer the dtype of the 8- or 16-bit file that the C×H×W `image` was read from, or return None."""
    import torch

    if image.dtype in (torch.uint8, torch.uint16):
        return str(image.dtype).removeprefix("torch.")
    step = max(1, max(image.shape[1:]) // 64)
    unique_values = np.unique(image.detach()[:, ::step, ::step].float().cpu().numpy())
    # A few distinct values, as in a blank frame, could match any dtype by chance.
    if len(unique_values) > 16 and 0 <= unique_values[0] <= unique_values[-1] <= 1:
        for number_type in "uint8", "uint16":
            values = unique_values * np.iinfo(number_type).max
            if np.abs(values - values.round()).max() < 0.01:
                return number_type
    return None


def _compute_peak(pixels: np.ndarray) -> float:
    """Return the largest minimum of any 2×2 block of `pixels`, which excludes isolated hot pixels."""
    height, width = (length // 2 * 2 for length in pixels.shape[:2])
    if not (height and width):
        return float(pixels.max())
    row_minima = np.minimum(pixels[0:height:2], pixels[1:height:2])
    return float(np.minimum(row_minima[:, 0:width:2], row_minima[:, 1:width:2]).max())


def _infer_white_level(pixels: np.ndarray, peak: float) -> int | None:
    """Return the value of full brightness if it can be inferred from `pixels`, and otherwise None."""
    if pixels.dtype.name == "uint8":
        return 255
    if pixels.dtype.name == "uint16":
        # Programs widen 8 bits by a factor of 256 or 257.
        is_widened = peak > 0 and any(not (pixels[::4, ::4] % step).any() for step in (256, 257))
        return 65535 if is_widened or peak >= 2**MAX_SENSOR_BIT_DEPTH else None
    # Filters overshoot, so normalised float values may lie slightly outside [0, 1].
    if pixels.dtype.kind == "f" and pixels.min() > -0.5 and peak < 1.5 and (pixels[::4, ::4] % 1).any():
        return 1
    return None
