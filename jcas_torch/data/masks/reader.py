"""Reading of mask files and their pages as codes: one integer for each distinct value or colour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jcas_torch.data.labelled_image import ImageSize
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.formats.base import convert_mask_array
from jcas_torch.io.image import decode_raster
from jcas_torch.io.lazy_array import make_slice_windows
from jcas_torch.io.legend import Colour
from jcas_torch.io.limits import get_limits
from jcas_torch.io.raster import Raster, StackLayout
from jcas_torch.io.registry import MASK_FORMATS, MASK_SUFFIXES, open_file, read_header, try_read_header
from jcas_torch.io.units import get_dtype_range
from jcas_torch.utils.filesystem import find_files

COLOUR_FLAG = 1 << 30
"""Flag bit of a colour code, above the 24 RGB bits. A grey level or a scalar value is its own code."""

TRANSPARENT_CODE = COLOUR_FLAG - 1

NODATA_CODE = COLOUR_FLAG - 2
"""The code of the pixels that a file marks as nodata."""

ROUNDING_TOLERANCE = 1e-3
"""Maximum deviation from an integer, as caused by floating-point arithmetic. It is below 1/255."""


class MaskSource(NamedTuple):
    """The location of one image's mask: a whole file, or one page of it."""

    path: Path
    page_index: int | None = None
    pages_are_slices: bool = False
    """Whether the mask is a stack with one slice per page, although the file declares them as channels."""

    def __str__(self) -> str:
        return str(self.path) if self.page_index is None else f"{self.path} (page {self.page_index + 1})"

    def resolve_slices(self, image_stack: StackLayout | None) -> "MaskSource":
        """Return this source, with `pages_are_slices` set if its channels are the slices of `image_stack`.

        tifffile, and therefore napari, saves three or four slices as colour channels. Only the shape of the
        image resolves the ambiguity.
        """
        if self.page_index is not None or not image_stack or image_stack.affine or image_stack.is_depth_first:
            return self
        header = try_read_header(self.path)
        plane_count = header.channel_count * (header.stack.slice_count if header.stack else 1)
        if header.channel_count > 1 and plane_count == image_stack.slice_count == count_pages(self.path):
            return self._replace(pages_are_slices=True)
        return self

    def list_windows(self) -> Sequence[Window | None]:
        """Return the windows in which `read_raster` covers the mask."""
        if self.pages_are_slices:
            return make_slice_windows(count_pages(self.path), read_header(self.path).size)
        return list_read_windows(self.path) if self.page_index is None else [None]

    def read_raster(self, window: Window | None = None) -> Raster:
        if window and self.pages_are_slices:
            return MaskSource(self.path, window.corner[0]).read_raster()
        if self.page_index is None:
            return decode_mask(self.path, window)
        with open_file(self.path, MASK_FORMATS) as file:
            return convert_mask_array(self.path, file.read_page(self.page_index), window)


def find_masks(directory: Path) -> list[Path]:
    return find_files(directory, MASK_SUFFIXES)


def count_pages(path: Path) -> int:
    with open_file(path, MASK_FORMATS) as file:
        return file.count_pages()


def list_read_windows(path: Path) -> Sequence[Window | None]:
    """Return the windows in which a large mask or a stack is read, or `[None]` to read the whole file."""
    if (header := read_header(path)).stack:
        return make_slice_windows(header.stack.slice_count, header.size)
    return (
        Window.from_size(header.size).split_blocks(get_limits().label_block_size)
        if header.is_large
        else [None]
    )


def decode_mask(path: Path, window: Window | None = None) -> Raster:
    """Decode the stored values of `path` in `window`, ignoring any display lookup table."""
    raster = decode_raster(path, window, MASK_FORMATS)
    return raster if raster.raw_pixels is None else replace(raster, pixels=raster.raw_pixels)


def encode_colours(colours: ArrayLike) -> np.ndarray:
    """Return the codes of the ...×3 array `colours`."""
    red, green, blue = np.moveaxis(np.asarray(colours), -1, 0).astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR_FLAG | red << 16 | green << 8 | blue)


def decode_colour(code: int) -> Colour:
    return (code >> 16 & 255, code >> 8 & 255, code & 255) if code >= COLOUR_FLAG else (code, code, code)


def format_code(code: int) -> str:
    """Format `code` in the syntax of a command-line option."""
    if code == TRANSPARENT_CODE:
        return "transparent"
    return "[{},{},{}]".format(*decode_colour(code)) if code >= COLOUR_FLAG else str(code)


def read_codes(source: MaskSource, by_index: bool, window: Window | None) -> np.ndarray:
    """Read the H×W codes of `source`. A palette file yields indices if `by_index`, and otherwise colours."""
    raster = source.read_raster(window)
    codes = compute_codes(source, raster)
    if by_index or raster.palette is None:
        return codes
    return _apply_nodata(encode_colours(raster.palette).take(codes, mode="clip"), raster)


def compute_codes(source: MaskSource, raster: Raster) -> np.ndarray:
    pixels = raster.zero_missing_pixels(raster.pixels)
    if pixels.shape[2] not in (1, 3):
        raise InputError(
            f"{source}: a mask must have one channel or be RGB, but has {pixels.shape[2]} channels"
        )
    if pixels.dtype.kind == "f":
        unrounded, pixels = pixels, pixels.round()
        # A NIfTI writer that rescales float labels to an integer type moves each by up to half a step.
        tolerance = ROUNDING_TOLERANCE + (raster.quantization_step / 2 if raster.quantization_step < 1 else 0)
        if not (np.isfinite(unrounded).all() and np.abs(unrounded - pixels).max() < tolerance):
            advice = ", or set its scl_slope to 1 if that is the image's" if raster.quantization_step else ""
            raise InputError(
                f"{source}: a mask must contain integers, but has fractions; threshold it{advice}"
            )
    if pixels.dtype.itemsize > 2 or pixels.dtype.kind == "f":
        if max(float(pixels.max()), -float(pixels.min())) >= NODATA_CODE:
            raise InputError(f"{source}: its values are too large for class indices")
        pixels = pixels.astype(np.int32)
    if pixels.shape[2] == 1:
        codes = pixels[..., 0]
    else:
        codes = encode_colours(pixels)
        if pixels.max() > 255 and codes.max() >= COLOUR_FLAG:
            codes = encode_colours(pixels >> 8)
    if raster.alpha is not None:
        codes = np.where(_find_transparent_pixels(raster.alpha, codes), np.int32(TRANSPARENT_CODE), codes)
    return _apply_nodata(codes, raster)


def _find_transparent_pixels(alpha: np.ndarray, codes: np.ndarray) -> np.ndarray:
    if not alpha.any():
        # With alpha 0 everywhere, a uniform colour means an empty layer. Otherwise alpha is unused.
        return codes.min() == codes.max()
    # Some tools paint at a fixed low opacity, so the threshold is half of the file's maximum alpha.
    return alpha < min(alpha.max(), get_dtype_range(alpha.dtype)[1]) / 2


def _apply_nodata(codes: np.ndarray, raster: Raster) -> np.ndarray:
    return (
        codes if raster.missing_mask is None else np.where(raster.missing_mask, np.int32(NODATA_CODE), codes)
    )


def encode_runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct `codes` and, for each run in row-major order, its index among them and its length.

    Masks have far fewer runs than pixels.
    """
    flat_codes = codes.ravel()
    run_starts = np.flatnonzero(np.r_[True, flat_codes[1:] != flat_codes[:-1]])
    unique_codes, run_indices = np.unique(flat_codes[run_starts], return_inverse=True)
    return unique_codes, run_indices, np.diff(run_starts, append=flat_codes.size)


@dataclass(frozen=True)
class LabelMapping:
    """Maps each valid code of a dataset to its label."""

    labels: Mapping[int, int]
    by_index: bool = True

    def read_labels(
        self, source: Path | MaskSource, size: ImageSize | None = None, window: Window | None = None
    ) -> np.ndarray:
        """Read the H×W uint8 labels of `source`. With that bound, this is `LabelledImage.read_labels`."""
        codes = read_codes(MaskSource(source) if isinstance(source, Path) else source, self.by_index, window)
        unique_codes, run_indices, run_lengths = encode_runs(codes)
        try:
            labels = np.array([self.labels[code] for code in unique_codes.tolist()], np.uint8)
        except KeyError as error:
            raise InputError(
                f"{source}: {format_code(error.args[0])} is not a class of this dataset"
            ) from None
        return labels[run_indices].repeat(run_lengths).reshape(codes.shape)
