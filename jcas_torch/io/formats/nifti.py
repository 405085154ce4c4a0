"""NIfTI reader and mask writer. Requires the `nifti` extra."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import cast

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.arrayproxy import ArrayProxy
from numpy.lib.recfunctions import structured_to_unstructured

from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.formats.base import ImageFile
from jcas_torch.io.lazy_array import LazyArray, read_whole_array
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import ImageHeader, Raster, StackLayout
from jcas_torch.utils.filesystem import wrap_read_errors

MILLIMETRES_PER_UNIT = {"meter": 1e3, "mm": 1, "micron": 1e-3, "unknown": 1}
"""A length without a unit is read as millimetres, as in all viewers."""

MIN_THICK_SLICE_RATIO = 1.5
"""An axis whose voxel size is at least this multiple of both other sizes is the slice axis."""


class NiftiFile(ImageFile):
    """A NIfTI file. The first three axes are spatial, the fourth is time and the fifth is channels.

    The spatial axes are reoriented to the patient's axes, so the result is independent of storage order.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Image) or len(image.shape) < 2 or min(image.shape) < 1:
            raise InputError(f"{path}: does not contain a 2D image or a volume")
        if image.get_data_dtype().kind == "c":
            raise InputError(f"{path}: complex voxels are not supported; save their magnitude")
        if not np.isfinite(image.affine).all() or np.linalg.matrix_rank(image.affine[:3, :3]) < 3:
            raise InputError(f"{path}: its affine is singular or not finite; correct the header")
        self.image = image
        shape = (*image.shape, 1, 1)
        self.spatial_shape, self.time_count = shape[:3], shape[3]
        # The fields of an RGB dtype are channels too.
        self.channel_count = math.prod(shape[4:]) * max(1, len(image.get_data_dtype()))
        self.orientation = _compute_orientation(image.affine, self.spatial_shape)

    @cached_property
    def header(self) -> ImageHeader:
        depth, height, width = (self.spatial_shape[axis] for axis in self.orientation[:, 0].argsort())
        affine = (self.image.affine @ orientations.inv_ornt_aff(self.orientation, self.spatial_shape))[:3]
        affine = affine * MILLIMETRES_PER_UNIT[self.image.header.get_xyzt_units()[0]]
        slice_spacing, pixel_height, pixel_width = (1000 * np.linalg.norm(affine[:, :3], axis=0)).tolist()
        stack = StackLayout(
            self.time_count, depth, slice_spacing / pixel_width, affine=tuple(map(tuple, affine.tolist()))
        )
        header = ImageHeader((height, width), self.channel_count, (pixel_height, pixel_width), stack=stack)
        return header.validate_size(self.path)

    def read_raster(self, window: Window | None = None) -> Raster:
        """Read all slices as float32, concatenated vertically.

        Slope and intercept are applied: they and the dtype vary by file, so stored values are not comparable.
        """
        header = self.header  # Validates the size before any voxel is read.
        values: np.ndarray
        if self.image.get_data_dtype().names:
            values = structured_to_unstructured(np.asarray(self.image.dataobj), np.float32)
        else:
            values = self.image.get_fdata("unchanged", np.float32)
        reoriented = orientations.apply_orientation(
            values.reshape(*self.spatial_shape, self.time_count, self.channel_count), self.orientation
        )
        pixels = np.moveaxis(reoriented, 3, 0).reshape(-1, header.size[1], self.channel_count)
        is_quantized = self.image.get_data_dtype().kind in "ui"
        step = abs(cast(ArrayProxy, self.image.dataobj).slope) if is_quantized else 0
        return Raster(pixels, pixel_size=header.pixel_size, quantization_step=step)

    def restore_axis_order(self, slices: np.ndarray) -> np.ndarray:
        """Rearrange N×H×W `slices` to the file's voxel order, without a channel axis."""
        volumes = np.moveaxis(slices.reshape(self.time_count, -1, *slices.shape[1:]), 0, 3)
        inverse_orientation = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self.orientation)
        shape = self.image.shape[: 4 if self.time_count > 1 else 3]
        return orientations.apply_orientation(volumes, inverse_orientation).reshape(shape)

    @classmethod
    def write_mask(
        cls, path: Path, values: LazyArray, legend: Legend | None, image_path: Path, header: ImageHeader
    ) -> None:
        with wrap_read_errors(image_path):
            source = cls(image_path)
        source._write_voxels(path, source.restore_axis_order(read_whole_array(values)), "label")

    @classmethod
    def write_probabilities(
        cls, path: Path, maps: np.ndarray, names: Sequence[str], image_path: Path
    ) -> None:
        """The classes are on the fourth axis, or on the fifth for a time series."""
        with wrap_read_errors(image_path):
            source = cls(image_path)
        voxels = np.stack([np.atleast_3d(source.restore_axis_order(values)) for values in maps], -1)
        source._write_voxels(path, voxels, "none")

    def _write_voxels(self, path: Path, voxels: np.ndarray, intent: str) -> None:
        """Write `voxels` with this image's NIfTI header, minus its intensity fields and extensions."""
        nifti_header = self.image.header.copy()
        nifti_header.set_data_dtype(voxels.dtype)
        nifti_header.set_intent(intent)
        nifti_header.extensions.clear()
        nifti_header["cal_min"] = nifti_header["cal_max"] = 0
        type(self.image)(voxels, self.image.affine, nifti_header).to_filename(path)


def _compute_orientation(affine: np.ndarray, spatial_shape: tuple[int, ...]) -> np.ndarray:
    """Return the nibabel orientation that maps the stored axes to depth, rows and columns.

    Slices are axial, unless another axis has thick slices or length 1.
    """
    world_axes, signs = orientations.io_orientation(affine).T
    stored_axes = world_axes.argsort()  # The stored axes that point right, anterior and superior.
    voxel_sizes = np.where(np.equal(spatial_shape, 1), np.inf, np.linalg.norm(affine[:3, :3], axis=0))
    slice_axis = (
        voxel_sizes.argmax()
        if voxel_sizes.max() >= MIN_THICK_SLICE_RATIO * np.median(voxel_sizes)
        else stored_axes[2]
    )
    axis_order = [slice_axis, *(axis for axis in stored_axes[::-1] if axis != slice_axis)]
    # Flip the rows so that the patient's anterior or superior side is at the top.
    signs[axis_order[1]] *= -1
    return np.column_stack([np.argsort(axis_order), signs])
