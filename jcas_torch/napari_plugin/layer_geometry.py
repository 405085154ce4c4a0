"""Conversion between a napari layer's axes, scale and units, and those of an image file."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from jcas_torch.errors import InputError
from jcas_torch.io.raster import check_size
from jcas_torch.io.registry import try_read_header

LEADING_AXES = {
    0: {"none": ""},
    1: {"depth": "Z", "time": "T", "channels": "C"},
    2: {
        "time, depth": "TZ",
        "depth, time": "ZT",
        "depth, channels": "ZC",
        "channels, depth": "CZ",
        "time, channels": "TC",
        "channels, time": "CT",
    },
    3: {"time, depth, channels": "TZC", "time, channels, depth": "TCZ"},
}
"""The possible meanings of the axes before a layer's rows, by axis count. napari does not record them."""


class LayerTransform(NamedTuple):
    """The napari layer arguments of the same names, for the slice, row and column axes."""

    scale: Sequence[float]
    translate: Sequence[float] = (0, 0, 0)
    units: Sequence[Any] = ("pixel",) * 3

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the transform that shows the image at `path` undistorted, with a pixel width of 1."""
        header = try_read_header(path)
        height, width = header.pixel_size or (1, 1)
        return cls((header.stack.aspect_ratio if header.stack else 1, height / width, 1))

    @classmethod
    def from_layer(cls, layer: Any, axes: str) -> Self:
        """Return the transform of `layer`, whose axis codes are `axes`."""
        slice_axis = axes.find("Z" if "Z" in axes else "T")

        def select_axes(values: Sequence[Any], default: Any) -> tuple[Any, ...]:
            return values[slice_axis] if slice_axis >= 0 else default, *values[-2:]

        return cls(
            select_axes(layer.scale, 1), select_axes(layer.translate, 0), select_axes(layer.units, "pixel")
        )

    def get_layer_arguments(self, is_stack: bool, has_channel_axis: bool = False) -> dict[str, Any]:
        """Return the arguments for a layer. A channel axis precedes the others."""
        return {
            name: [default] * has_channel_axis + list(values[0 if is_stack else 1 :])
            for (name, values), default in zip(self._asdict().items(), (1, 0, "pixel"), strict=True)
        }


def get_layer_data(layer: Any) -> Any:
    """Return the full-resolution array of the image `layer`. Raise `InputError` if it is too large."""
    data = layer.data[0] if layer.multiscale else layer.data
    *leading_shape, height, width = data.shape[: layer.ndim]
    check_size(Path(layer.name), height, width, math.prod(leading_shape))
    return data


def list_axis_choices(layer: Any) -> dict[str, str]:
    """Return the possible tifffile axis codes of `layer`, by a description of its leading axes."""
    choices = {
        description: codes + ("YXS" if layer.rgb else "YX")
        for description, codes in LEADING_AXES.get(layer.ndim - 2, {}).items()
        if not (layer.rgb and "C" in codes)
    }
    if not choices:
        raise InputError(f"{layer.name}: has more axes than time, depth and channels")
    return choices


def get_calibration(layer: Any, axes: str) -> dict[str, object]:
    """Return the OME attributes for the scale and units of `layer`, or none if it has the defaults."""
    calibration: dict[str, object] = {}
    for code, scale, unit in zip(axes, layer.scale, layer.units, strict=False):
        if code in "ZYX":
            is_length = unit.is_compatible_with("micrometer")
            size = (float(scale) * unit).m_as("micrometer") if is_length else float(scale)
            calibration[f"PhysicalSize{code}"] = abs(size)
            calibration[f"PhysicalSize{code}Unit"] = "\N{MICRO SIGN}m" if is_length else "pixel"
    return {} if set(calibration.values()) == {1, "pixel"} else calibration
