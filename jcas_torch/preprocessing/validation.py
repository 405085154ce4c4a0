"""Validation and conversion of the images, masks, logits and boxes that a caller passes to a model."""

import math
from collections.abc import Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.errors import InputError
from jcas_torch.geometry import subsample_pixels
from jcas_torch.io.image import NO_METADATA, ImageMetadata, to_tensor_with_metadata
from jcas_torch.io.raster import Raster
from jcas_torch.io.units import IntensityUnits, get_dtype_range
from jcas_torch.io.volume import Volume, VolumeSlice, compute_foreground_mean, sample_slices
from jcas_torch.preprocessing.intensity import MAX_OVERSHOOT, MAX_SAMPLED_PIXELS, OUTLIER_FRACTION, as_float
from jcas_torch.utils.sequences import LazySequence

ImageMaskPairs = Sequence[tuple[Tensor, Tensor]]
"""C×H×W images with their H×W masks."""

Detections = Mapping[str, Tensor]
"""One image's detections in torchvision's format: B×4 `boxes` (x0, y0, x1, y1), `labels` and `scores`."""


def check_batch(**arguments: Any) -> None:
    """Raise `InputError` unless every argument other than None has one item per image."""
    provided = {name: value for name, value in arguments.items() if value is not None}
    for name, value in provided.items():
        axes = {"images": "B×C×H×W", "logits": "B×L×H×W"}.get(name, "B×H×W")
        if not isinstance(value, Sized) or (isinstance(value, Tensor) and value.ndim != len(axes.split("×"))):
            raise InputError(f"{name}: expected {axes}, or a sequence of items, not {describe_value(value)}")
        if len(value) != len(provided["images"]):
            raise InputError(f"{name}: {len(value)} items for {len(provided['images'])} images")
    if not len(provided["images"]):
        raise InputError("images: the batch is empty")


def validate_image(image: Any, name: str = "images", channel_count: int | None = None) -> Tensor:
    """Return `image` as a C×H×W tensor of the same dtype. `name` is the argument to cite in errors.

    If `channel_count` is given, a shape with W ≤ 4 < C is rejected as channels-last, unless C equals it.
    """
    image = _convert_to_tensor(image, name)
    if (
        image.ndim != 3
        or not image.numel()
        or (channel_count is not None and image.shape[2] <= 4 < len(image) != channel_count)
    ):
        raise InputError(
            f"{name}: expected a C×H×W image, with its channels first, not {describe_value(image)}"
        )
    return image


def check_unit_interval(
    image: Tensor, units: IntensityUnits | None, model_units: IntensityUnits | None
) -> None:
    """Raise `InputError` if the C×H×W float `image` is mean-subtracted, or exceeds the range of its dtype.

    The caller ensures that the model's images lie between 0 and 1. `units` is None for a tensor, whose values
    are then in that scale too. A float file or array has raw values, so only their sign can be checked.
    """
    is_unsigned_model = model_units is not None and model_units.number_type.startswith("uint")
    if not image.is_floating_point() or (units and not (is_unsigned_model and units.number_type == "float")):
        return
    values = subsample_pixels(image.detach(), MAX_SAMPLED_PIXELS).float().nan_to_num(0, 0, 0)
    is_outside = values < -MAX_OVERSHOOT * values.max().clamp(min=1)
    if is_unsigned_model and not units:
        is_outside |= values > 1 + 2 * MAX_OVERSHOOT
    if is_outside.float().mean() > OUTLIER_FRACTION:
        values = image[image.isfinite()]
        raise InputError(
            f"images: values of {values.min():.5g} to {values.max():.5g} are far from the model's scale, "
            "0 to 1; do not normalise by a mean and standard deviation, and divide a float tensor of 8-bit "
            "or 16-bit values by 255 or 65535"
        )


def validate_mask(name: str, mask: Any, size: Sequence[int], num_classes: int) -> Tensor:
    """Return one image's `mask` as H×W uint8 on the CPU. `name` is the argument to cite in errors."""
    mask = _convert_to_tensor(mask, name)
    # torchvision masks have a channel axis.
    if mask.shape not in (tuple(size), (1, *size)) or mask.is_floating_point():
        raise InputError(
            f"{name}: expected {_format_shape(size)} integers for this image, "
            f"but the mask is {describe_value(mask)}"
        )
    mask = mask.reshape(size).long()
    if len(invalid_labels := mask[(mask < 0) | ((mask >= num_classes) & (mask != UNLABELLED))]):
        raise InputError(
            f"{name}: {int(invalid_labels[0])} is neither a class nor UNLABELLED; a mask must hold integers "
            f"from 0 to {num_classes - 1}, or {UNLABELLED}"
        )
    return mask.to("cpu", torch.uint8).contiguous()


def validate_logits(logits: Tensor, size: Sequence[int], num_classes: int) -> Tensor:
    """Return one image's logits as contiguous float32 on the CPU. A logit of −∞ excludes its label."""
    if not isinstance(logits, Tensor) or logits.shape != (num_classes, *size):
        raise InputError(
            f"logits: expected {_format_shape((num_classes, *size))} for {num_classes} classes "
            f"and this image, not {describe_value(logits)}"
        )
    logits = logits.detach().float().cpu().contiguous()
    if not logits.amax(0).isfinite().all():
        raise InputError("logits: some values are NaN or infinite")
    return logits


def validate_boxes(detections: Detections, num_classes: int) -> tuple[Tensor, Tensor]:
    """Return B×4 integer box corners, and B×L scores that are zero except at each box's label."""
    keys = ("boxes", "labels", "scores")
    if not isinstance(detections, Mapping) or any(key not in detections for key in keys):
        raise InputError("boxes: expected for each image a dict with `boxes`, `labels` and `scores`")
    corners, labels, scores = (torch.as_tensor(detections[key]).detach().cpu().double() for key in keys)
    if labels.ndim != 1 or corners.shape != (len(labels), 4) or scores.shape != labels.shape:
        raise InputError("boxes: expected B×4 `boxes`, with B `labels` and B `scores`")
    if not corners.isfinite().all() or (corners[:, 2:] < corners[:, :2]).any():
        raise InputError("boxes: expected finite corners x0, y0, x1, y1, with x0 ≤ x1 and y0 ≤ y1")
    if not torch.isin(labels, torch.arange(num_classes)).all():
        raise InputError(f"boxes: labels must be classes, 0 to {num_classes - 1}")
    if not (scores.isfinite() & (scores >= 0)).all():
        raise InputError("boxes: scores must be finite and not negative")
    one_hot = labels[:, None] == torch.arange(num_classes)
    return corners.round().clamp(min=0).long(), scores[:, None] * one_hot


def validate_strokes(strokes: Any, shape: Sequence[int]) -> np.ndarray:
    """Return `strokes` as an integer array of `shape`: 0 for unannotated pixels, and classes from 1."""
    values = np.asarray(strokes)
    if values.shape != tuple(shape):
        raise InputError(f"strokes: expected the image's shape {tuple(shape)}, got shape {values.shape}")
    if values.dtype.kind not in "ui" or (values.dtype.kind == "i" and values.min() < 0):
        raise InputError("strokes: expected integers: 0 where nothing is drawn, and classes from 1")
    return values


def convert_strokes_to_mask(strokes: Any, shape: Sequence[int], num_classes: int) -> Tensor:
    """Convert `strokes` to a uint8 mask of zero-based labels, with `UNLABELLED` at unannotated pixels."""
    values = validate_strokes(strokes, shape)
    if values.max() > num_classes:
        raise InputError(
            f"strokes: contain {values.max()}, but must be 0 where nothing is drawn, and 1 to {num_classes} "
            "for the model's classes"
        )
    return torch.from_numpy(np.where(values > 0, values.astype(np.uint8) - 1, UNLABELLED))


def read_array(image: Any, name: str, channel_count: int = 0) -> tuple[Tensor, ImageMetadata]:
    """Convert an H×W or H×W×C `image` as the file reader would, for a model with `channel_count` channels."""
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "buif":
        raise InputError(f"{name}: expected an H×W or H×W×C array of numbers, not {describe_value(pixels)}")
    pixels = np.atleast_3d(pixels.astype(np.uint8) * 255 if pixels.dtype == bool else pixels)
    # Measured data rarely has the opaque value as its maximum.
    if (
        channel_count in (1, 3)
        and pixels.shape[2] in (2, 4)
        and pixels[..., -1].max() == get_dtype_range(pixels.dtype)[1]
    ):
        pixels = pixels[..., :-1]
    actual_count = pixels.shape[2]
    if channel_count and actual_count != channel_count and {actual_count, channel_count} != {1, 3}:
        raise InputError(
            f"{name}: expected H×W×{channel_count}, with the channels last, not {describe_value(pixels)}"
        )
    return to_tensor_with_metadata(Path(name), Raster(pixels))


def count_channels(pixels: np.ndarray) -> int:
    """Count the channels of H×W×C `pixels`, excluding a fully opaque alpha channel."""
    has_opaque_alpha = pixels.shape[2] in (2, 4) and pixels[..., -1].min() == get_dtype_range(pixels.dtype)[1]
    return pixels.shape[2] - bool(has_opaque_alpha)


def collapse_pseudocolour(image: Tensor) -> Tensor:
    """Reduce an RGB `image` in one pure colour, such as green or magenta, to 1×H×W. Others are unchanged."""
    if len(image) != 3:
        return image
    nonzero_channels = [channel for channel in image if channel.any()]
    return (
        nonzero_channels[0][None]
        if 0 < len(nonzero_channels) < 3 and nonzero_channels[0].equal(nonzero_channels[-1])
        else image
    )


def validate_pixel_size(size: float | Sequence[float] | None) -> ImageMetadata:
    if size is None:
        return NO_METADATA
    spacings = tuple(size) if isinstance(size, Sequence) else (size, size)
    if not _are_valid_spacings(spacings, 2):
        raise InputError(f"pixel_size: expected micrometres, as a number or as (height, width), not {size!r}")
    return ImageMetadata(pixel_size=(spacings[0], spacings[1]))


def validate_volume(
    volume: Any, voxel_size: Sequence[float] | None, default_aspect: float
) -> list[ImageMetadata]:
    """Validate a C×D×H×W `volume`, and return the metadata that a file would provide for each slice."""
    if not isinstance(volume, Tensor) or volume.ndim != 4 or not volume.numel():
        raise InputError("volume: expected a C×D×H×W tensor; for one channel, pass volume[None]")
    spacings = () if voxel_size is None else tuple(np.ravel(voxel_size).tolist())
    if spacings and not _are_valid_spacings(spacings, 3):
        raise InputError(f"voxel_size: expected micrometres, as (depth, height, width), not {voxel_size!r}")
    slices = LazySequence(as_float, volume.detach().unbind(1))
    sample = sample_slices(slices)
    wrapped_volume = Volume(
        slices,
        spacings[0] / spacings[2] if spacings else default_aspect,
        sample,
        compute_foreground_mean(sample),
    )
    metadata = validate_pixel_size(spacings[1:] or None)
    return [
        metadata._replace(slice=VolumeSlice(wrapped_volume, slice_index))
        for slice_index in range(len(slices))
    ]


def describe_value(value: Any) -> str:
    """Return the shape and dtype of a tensor or array, or else the type of `value`, for an error message."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{_format_shape(value.shape)} {str(value.dtype).removeprefix('torch.')}"
    return f"a {type(value).__name__}"


def _format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "a scalar"


def _are_valid_spacings(spacings: Sequence[Any], axis_count: int) -> bool:
    return len(spacings) == axis_count and all(
        isinstance(spacing, int | float) and 0 < spacing < math.inf for spacing in spacings
    )


def _convert_to_tensor(array: Any, name: str) -> Tensor:
    if not isinstance(array, Tensor | np.ndarray):
        raise InputError(f"{name}: expected tensors or NumPy arrays, not {type(array).__name__}")
    # Copy, since torch supports neither negative strides nor read-only arrays.
    return array if isinstance(array, Tensor) else torch.from_numpy(array.copy())
