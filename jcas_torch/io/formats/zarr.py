"""Reader and mask writer for Zarr arrays and OME-Zarr pyramids. Requires the `large` extra."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr
from zarr.storage import LocalStore

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.axes import AxisLayout
from jcas_torch.io.channels import ChannelMetadata
from jcas_torch.io.formats.base import ImageFile, select_member
from jcas_torch.io.formats.ome_zarr import (
    LABELS_GROUP,
    Multiscale,
    list_image_groups,
    list_label_groups,
    read_channel_names,
)
from jcas_torch.io.lazy_array import (
    ArrayView,
    LazyArray,
    compute_pyramid_steps,
    make_strided_view,
    read_whole_array,
)
from jcas_torch.io.legend import Legend
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import ImageHeader, Raster, check_size, find_nodata_pixels
from jcas_torch.utils.filesystem import split_member_path, wrap_read_errors

AXIS_CODES = {"x": "X", "y": "Y", "z": "Z", "t": "T", "time": "T", "c": "C", "channel": "C", "band": "C"}
"""Maps a case-folded axis name or type to its tifffile axis code."""

NO_IMAGE_MESSAGE = "a Zarr group that contains no OME image; save the image as a standalone array"


class ZarrFile(ImageFile):
    """`array` is the full-resolution level of `node`, which is an OME image, or is that array itself."""

    supports_windows = True

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        container_path, member = split_member_path(path)
        root = _open_root(container_path)
        self.node = root
        if member and member in root:
            self.node = root[member]
        elif member or not (isinstance(root, zarr.Array) or Multiscale.from_node(root)):
            self.node = root[select_member(path, _list_images(path, root))]
        self.multiscale = Multiscale.from_node(self.node)
        array = self.node[self.multiscale.level["path"]] if self.multiscale else self.node
        if not isinstance(array, zarr.Array):
            raise InputError(f"{path}: {NO_IMAGE_MESSAGE}")
        if array.ndim < 2 or not array.size or array.dtype.kind not in "buif":
            raise InputError(f"{path}: an array of {array.dtype} with shape {array.shape} is not an image")
        self.array = array
        self.axes = AxisLayout.from_axis_codes(path, _get_axis_codes(array, self.multiscale), array.shape)
        self.channels = ChannelMetadata.from_file(self.axes.channel_count, read_channel_names(self.node))
        image_member, separator, _ = f"/{member}".rpartition(f"/{LABELS_GROUP}/")
        self.level_indices = self._map_to_image(root, image_member.lstrip("/")) if separator else None
        """For a label image at a lower resolution, the index along each axis for each of its image's."""
        if self.level_indices:
            self.axes = self.axes._replace(shape=tuple(map(len, self.level_indices)))

    @classmethod
    def list_members(cls, path: Path) -> list[str]:
        members = _list_images(path, _open_root(path))
        return members if len(members) > 1 else [""]

    def list_label_members(self) -> list[str]:
        return [f"{self.node.path}/{name}".lstrip("/") for name in list_label_groups(self.node)]

    @cached_property
    def header(self) -> ImageHeader:
        axes = self.axes
        header = ImageHeader(
            axes.size, axes.channel_count, stack=axes.get_stack_layout(), channel_names=self.channels.names
        )
        if self.multiscale:
            with suppress(TypeError, ValueError):  # A malformed transform leaves the image uncalibrated.
                header = self._add_calibration(header, self.multiscale)
        return header.validate_size(self.path, math.prod(self.array.chunks) * self.array.dtype.itemsize)

    def _add_calibration(self, header: ImageHeader, multiscale: Multiscale) -> ImageHeader:
        axes, (scale, translation) = self.axes, multiscale.compose_transforms()
        depth_axes = axes.stack_axes[-1:] if axes.stack_axis_codes.endswith("Z") else ()
        spatial_axes = [*depth_axes, axes.row_axis, axes.column_axis]
        units = [multiscale.get_unit_length(axis) for axis in spatial_axes]
        *depth_spacing, height, width = (scale[spatial_axes] * [unit or 1 for unit in units]).tolist()
        if all(units[-2:]) and 0 < height < math.inf and 0 < width < math.inf:
            z, y, x = [0, *(translation[spatial_axes] * [unit or 0 for unit in units]).tolist()][-3:]
            header = header._replace(pixel_size=(height, width), origin=(z, y, x))
        if depth_axes and width:
            # Spacings without units still give a valid ratio.
            ratio = (
                depth_spacing[0] / width
                if all(units)
                else float(scale[depth_axes[0]] / scale[axes.column_axis])
            )
            header = header._replace(stack=axes.get_stack_layout(ratio, bool(units[0]) == bool(units[-1])))
        return header

    def _map_to_image(self, root: zarr.Group, image_member: str) -> list[np.ndarray] | None:
        """Return `level_indices`, or None unless this label image covers its image at another resolution."""
        image_node: Any = root[image_member] if image_member else root
        if not (self.multiscale and (image := Multiscale.from_node(image_node))):
            return None
        image_array = image_node[image.level["path"]]
        image_codes, image_scale = _get_axis_codes(image_array, image), image.compose_transforms()[0]
        scale, indices = self.multiscale.compose_transforms()[0], []
        for axis, code in enumerate(_get_axis_codes(self.array, self.multiscale)):
            image_axis = image_codes.find(code) if code in "ZYX" else -1
            length = self.array.shape[axis]
            image_length = image_array.shape[image_axis] if image_axis >= 0 else length
            step = 1 if length == image_length else image_scale[image_axis] / scale[axis]
            if abs(image_length * step - length) > 1 or (step == 1 and length != image_length):
                return None
            indices.append(((np.arange(image_length) + 0.5) * step).astype(int).clip(max=length - 1))
        return None if tuple(map(len, indices)) == self.array.shape else indices

    def _read_values(self, index: tuple[slice, ...]) -> Any:
        if not self.level_indices:
            return self.array[index]
        return self.array.oindex[
            tuple(indices[span] for indices, span in zip(self.level_indices, index, strict=True))
        ]

    def read_raster(self, window: Window | None = None) -> Raster:
        window = window or Window.from_size(self.header.size)
        height, width = window.size
        check_size(self.path, height, width, self.header.channel_count)
        pixels = self.axes.read_pixels(
            ArrayView(self.axes.shape, self.array.dtype, self._read_values), window
        )
        pixels = pixels.view(np.uint8) if pixels.dtype == bool else pixels
        nodata_attribute = self.array.attrs.get("nodata")
        nodata = nodata_attribute if isinstance(nodata_attribute, int | float) else None
        nodata_mask = None if nodata is None else find_nodata_pixels(pixels, nodata)
        return Raster(
            pixels,
            pixel_size=self.header.pixel_size,
            nodata=nodata,
            nodata_mask=nodata_mask,
            channels=self.channels,
        )

    def restore_axis_order(self, slices: np.ndarray) -> np.ndarray:
        return self.axes.restore_axis_order(slices)

    @classmethod
    def write_mask(
        cls, path: Path, values: LazyArray, legend: Legend | None, image_path: Path, header: ImageHeader
    ) -> None:
        """Write `values` with the image's Zarr version, axes and spacing."""
        with wrap_read_errors(image_path):
            source = cls(image_path)
        attributes: dict[str, Any] = {}
        if legend:
            class_names = dict(zip(map(str, legend.values), legend.names, strict=True))
            attributes = {"nodata": legend.nodata, "classes": class_names}
        if source.multiscale:
            source._write_pyramid(path, values, attributes, source.multiscale)
        else:
            source._write_plain_array(path, values, attributes)

    @classmethod
    def write_probabilities(
        cls, path: Path, maps: np.ndarray, names: Sequence[str], image_path: Path
    ) -> None:
        """The classes replace the channel axis of the stack. Without one, they precede its spatial axes."""
        with wrap_read_errors(image_path):
            source = cls(image_path)
        codes, multiscale = _get_axis_codes(source.array, source.multiscale), source.multiscale
        axis_names = (
            [axis["name"] for axis in multiscale.axes]
            if multiscale
            else list(_get_dimension_names(source.array))
        )
        channel_axis = codes.index("C") if "C" in codes else int(codes.startswith("T"))
        values = np.stack(list(map(source.restore_axis_order, maps)), channel_axis)
        if "C" in codes:
            values = values.squeeze(channel_axis + 1)
        else:
            axis_names.insert(channel_axis, "c")
        version, chunk_size = source.array.metadata.zarr_format, get_limits().zarr_chunk_size
        plane_axes = [axis + (axis >= channel_axis and "C" not in codes) for axis in map(codes.index, "YX")]
        chunks = [
            min(length, chunk_size) if axis in plane_axes else 1 for axis, length in enumerate(values.shape)
        ]
        attributes: dict[str, Any] = {"classes": list(names)}
        attributes |= {"_ARRAY_DIMENSIONS": axis_names} if version == 2 and not multiscale else {}
        array_path = path / "0" if multiscale else path
        _create_array(array_path, values.shape, values.dtype, chunks, version, attributes, axis_names)[
            ...
        ] = values
        if multiscale:
            multiscale = multiscale if "C" in codes else multiscale.insert_channel_axis(channel_axis, version)
            group = zarr.open_group(LocalStore(path), mode="a", zarr_format=version)
            group.attrs.update(multiscale.build_attributes([[1] * values.ndim], version))

    def _write_plain_array(self, path: Path, values: LazyArray, attributes: dict[str, Any]) -> None:
        version = self.array.metadata.zarr_format
        axes, axis_names = self._get_mask_axes(values), list(_get_dimension_names(self.array))
        if not axes.stack_axes:
            # The mask of a 2D image has only the row and column axes, in the image's order.
            spatial_axes = sorted((axes.row_axis, axes.column_axis))
            axis_names = axis_names and [axis_names[axis] for axis in spatial_axes]
            shape = tuple(axes.shape[axis] for axis in spatial_axes)
            axes = AxisLayout(shape, spatial_axes.index(axes.row_axis), spatial_axes.index(axes.column_axis))
        attributes |= {"_ARRAY_DIMENSIONS": axis_names} if axis_names and version == 2 else {}
        _write_array(path, values, axes, version, attributes, axis_names or None)

    def _write_pyramid(
        self, path: Path, values: LazyArray, attributes: dict[str, Any], multiscale: Multiscale
    ) -> None:
        version, axis_names = self.array.metadata.zarr_format, [axis["name"] for axis in multiscale.axes]
        steps = [1] if self.axes.stack_axes else compute_pyramid_steps(values.shape)
        for level, step in enumerate(steps):
            level_values = make_strided_view(values, step)
            axes = self._get_mask_axes(level_values)
            _write_array(path / str(level), level_values, axes, version, attributes, axis_names)
        spatial_axes = self.axes.row_axis, self.axes.column_axis
        level_steps = [
            [step if axis in spatial_axes else 1 for axis in range(self.array.ndim)] for step in steps
        ]
        group = zarr.open_group(LocalStore(path), mode="a", zarr_format=version)
        group.attrs.update(multiscale.build_attributes(level_steps, version))

    def _get_mask_axes(self, values: LazyArray) -> AxisLayout:
        """Return this image's axis layout, with one channel and the height and width of `values`."""
        sizes = {axis: self.axes.shape[axis] for axis in self.axes.stack_axes}
        sizes |= {self.axes.row_axis: values.shape[-2], self.axes.column_axis: values.shape[-1]}
        return self.axes._replace(shape=tuple(sizes.get(axis, 1) for axis in range(self.array.ndim)))


def _open_root(path: Path) -> Any:
    return zarr.open(LocalStore(path, read_only=True), mode="r")


def _list_images(path: Path, root: Any) -> list[str]:
    if not (members := list_image_groups(root)):
        raise InputError(f"{path}: {NO_IMAGE_MESSAGE}")
    return members


def _get_dimension_names(array: zarr.Array) -> Any:
    return getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS") or ()


def _get_axis_codes(array: zarr.Array, multiscale: Multiscale | None) -> str:
    axes = multiscale.axes if multiscale else [{"name": name} for name in _get_dimension_names(array)]
    axis_codes = "".join(
        AXIS_CODES.get(str(axis["name"]).casefold()) or AXIS_CODES.get(axis.get("type", ""), "Q")
        for axis in axes
    )
    return axis_codes if {"Y", "X"} <= set(axis_codes) else "YX".rjust(array.ndim, "Q")


def _create_array(
    path: Path,
    shape: tuple[int, ...],
    dtype: np.dtype,
    chunks: Sequence[int],
    version: Literal[2, 3],
    attributes: dict[str, Any],
    axis_names: list[str] | None,
) -> zarr.Array:
    return zarr.create_array(
        LocalStore(path),
        shape=shape,
        dtype=dtype,
        chunks=tuple(chunks),
        zarr_format=version,
        attributes=attributes,
        dimension_names=axis_names if version == 3 else None,
        chunk_key_encoding={"name": "default" if version == 3 else "v2", "separator": "/"},
    )


def _write_array(
    path: Path,
    values: LazyArray,
    axes: AxisLayout,
    version: Literal[2, 3],
    attributes: dict[str, Any],
    axis_names: list[str] | None,
) -> None:
    chunk_size = get_limits().zarr_chunk_size
    chunks = [
        1 if axis in axes.stack_axes else min(length, chunk_size) for axis, length in enumerate(axes.shape)
    ]
    array = _create_array(path, axes.shape, values.dtype, chunks, version, attributes, axis_names)
    if axes.stack_axes:
        array[...] = axes.restore_axis_order(read_whole_array(values))
        return
    for window in Window.from_size(values.shape).split_blocks(4 * chunk_size):
        array[axes.build_index(window, other_axes_index=0)] = (
            values[window] if axes.row_axis < axes.column_axis else values[window].T
        )
