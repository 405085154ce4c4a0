"""Colour spaces for images with any number of channels, scaled to [0, 1]."""

import torch
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.runtime.heap import allocate_tensor
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import load_padded_vector, store_first_lanes
from jcas_torch.runtime.simd_math import VectorOrTensor
from jcas_torch.runtime.threads import MIN_PIXELS_PER_THREAD, launch_kernel

LANE_COUNT = 32


def to_greyscale(images: Tensor) -> Tensor:
    """Convert …×C×H×W `images` to …×1×H×W: the luma of RGB, otherwise the mean of the channels."""
    if images.shape[-3] != 3:
        return images.mean(-3, keepdim=True)
    red, green, blue = images.split(1, -3)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def to_lab(images: Tensor) -> Tensor:
    """Convert …×3×H×W float32 RGB to CIELAB. Other channel counts are only scaled to L's range, 0 to 100."""
    if images.shape[-3] != 3:
        return 100 * images
    if not images.is_cpu:
        return torch.stack(_convert_rgb_to_lab(*images.unbind(-3)), -3)
    # On the CPU, torch's `pow` is ten times slower than this kernel.
    colours = images.reshape(images.shape[:-3].numel(), 3, images.shape[-2:].numel())
    out = allocate_tensor(*colours.shape)
    launch_kernel(
        _convert_lab_chunk,
        -(-colours.shape[2] // LANE_COUNT),
        out,
        colours,
        grain_size=MIN_PIXELS_PER_THREAD // LANE_COUNT,
    )
    return out.view(images.shape)


@compile_kernel
def _convert_lab_chunk(start: int, stop: int, out: NDArray, colours: NDArray) -> None:
    """Convert B×3×N `colours`. One task is `LANE_COUNT` pixels of every image."""
    pixel_count = colours.shape[2]
    for image_index in range(len(colours)):
        for pixel_index in range(start * LANE_COUNT, stop * LANE_COUNT, LANE_COUNT):
            offset = 3 * image_index * pixel_count + pixel_index
            red = load_padded_vector(colours, offset, LANE_COUNT)
            green = load_padded_vector(colours, offset + pixel_count, LANE_COUNT)
            lightness, a, b = _convert_rgb_to_lab(
                red, green, load_padded_vector(colours, offset + 2 * pixel_count, LANE_COUNT)
            )
            store_first_lanes(out, offset, lightness, pixel_count - pixel_index)
            store_first_lanes(out, offset + pixel_count, a, pixel_count - pixel_index)
            store_first_lanes(out, offset + 2 * pixel_count, b, pixel_count - pixel_index)


@inline_function
def _convert_rgb_to_lab(
    red: VectorOrTensor, green: VectorOrTensor, blue: VectorOrTensor
) -> tuple[VectorOrTensor, VectorOrTensor, VectorOrTensor]:
    """Convert sRGB components to L, a and b, with the D65 white point."""
    red, green, blue = _linearize_srgb(red), _linearize_srgb(green), _linearize_srgb(blue)
    x = _apply_lab_nonlinearity((0.412453 * red + 0.357580 * green + 0.180423 * blue) * (1 / 0.95047))
    y = _apply_lab_nonlinearity(0.212671 * red + 0.715160 * green + 0.072169 * blue)
    z = _apply_lab_nonlinearity((0.019334 * red + 0.119193 * green + 0.950227 * blue) * (1 / 1.08883))
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


@inline_function
def _linearize_srgb(values: VectorOrTensor) -> VectorOrTensor:
    return (((values + 0.055) * (1 / 1.055)) ** 2.4).where(values > 0.04045, values * (1 / 12.92))


@inline_function
def _apply_lab_nonlinearity(tristimulus: VectorOrTensor) -> VectorOrTensor:
    return (tristimulus ** (1 / 3)).where(tristimulus > 0.008856, 7.787 * tristimulus + 4 / 29)
