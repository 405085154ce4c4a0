"""The encoding of one image's strokes as a file that train.py reads without options."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.masks.directory import SCRIBBLE_STEM_PATTERN
from jcas_torch.data.masks.reader import MaskSource
from jcas_torch.errors import InputError
from jcas_torch.io.raster import ORIENTATION_TAG, StoredGeometry, apply_orientation, orient_size
from jcas_torch.io.registry import read_header, read_stored_geometry, select_writer, try_read_header
from jcas_torch.utils.filesystem import is_zarr

INVERSE_ORIENTATIONS = {6: 8, 8: 6}
"""The EXIF orientations that are not their own inverse."""


def get_stroke_suffix(image_path: Path) -> str:
    """Return ".png" for a 2D image, and for a stack the extension of its own format.

    A Zarr stack gets a TIFF, since a Zarr directory cannot be replaced atomically.
    """
    if not read_header(image_path).stack:
        return ".png"
    return ".tif" if is_zarr(image_path) else select_writer(image_path).suffix


def write_stroke_file(path: Path, strokes: np.ndarray, image_path: Path) -> None:
    """Write the upright D×H×W `strokes` of `image_path`, with the metadata that aligns them to that image."""
    if not (stack := read_header(image_path).stack):
        values, exif = strokes[0], Image.Exif()
        # With the image's own orientation tag, the two files align whether or not a reader applies the tag.
        if geometry := _read_reoriented_geometry(image_path):
            exif[ORIENTATION_TAG] = orientation = geometry.orientation or 1
            values = apply_orientation(values, INVERSE_ORIENTATIONS.get(orientation, orientation))
        Image.fromarray(values).save(path, "png", compress_level=1, exif=exif or None)
    elif is_zarr(image_path):
        values = strokes.reshape(stack.time_count, stack.depth, *strokes.shape[1:])
        tifffile.imwrite(
            path, values, photometric="minisblack", compression="zlib", metadata={"axes": "TZYX"}
        )
    else:
        select_writer(image_path).write_mask(path, strokes)


def read_stroke_file(source: MaskSource, image_path: Path) -> np.ndarray:
    """Read the upright D×H×W uint8 strokes of `image_path` from `source`.

    Raise `InputError` for a file that could not be written back without loss.
    """
    stack = try_read_header(image_path).stack
    source = source.resolve_slices(stack)
    label_stack = read_header(source.path).stack if stack and stack.is_depth_first else None
    # Earlier releases wrote one unnamed axis in slice order. The order of two unnamed axes is unknown.
    if label_stack and not label_stack.has_named_axes and label_stack.time_count > 1:
        raise InputError(f"{source}: {image_path} has depth before time, so its labels must name their axes")
    slices = np.stack([source.read_raster(window).pixels for window in source.list_windows()])
    values = slices[..., 0].astype(np.uint8)
    if (slices != values[..., None]).any() or values.max() == UNLABELLED:
        raise InputError(f"{source}: editable strokes must have integer values from 0 to {UNLABELLED - 1}")
    if (geometry := _find_ambiguous_geometry(source, image_path)) and values.shape[1:] == geometry.size:
        is_transposed = orient_size(geometry.size, geometry.orientation) != geometry.size
        # napari and ilastik ignore the tag, whereas earlier releases wrote upright strokes.
        if (
            is_transposed
            or source.page_index is not None
            or SCRIBBLE_STEM_PATTERN.fullmatch(source.path.stem)
        ):
            return np.ascontiguousarray(apply_orientation(values[0], geometry.orientation))[None]
    return values


def lacks_alignment_metadata(source: MaskSource, image_path: Path) -> bool:
    """Return whether `source` omits an orientation or axis order that train.py needs for `image_path`."""
    if (stack := try_read_header(image_path).stack) and stack.is_depth_first:
        label_stack = try_read_header(source.path).stack
        return not (label_stack and label_stack.has_named_axes)
    return bool(_find_ambiguous_geometry(source, image_path))


def _find_ambiguous_geometry(source: MaskSource, image_path: Path) -> StoredGeometry | None:
    """Return the geometry of `image_path`, if it has an EXIF orientation and `source` has none."""
    return None if _read_reoriented_geometry(source.path) else _read_reoriented_geometry(image_path)


def _read_reoriented_geometry(path: Path) -> StoredGeometry | None:
    with suppress(InputError):  # HEIC exposes no stored geometry, and a corrupt file is reported on decoding.
        geometry = read_stored_geometry(path)
        return geometry if geometry.is_reoriented and not read_header(path).stack else None
    return None
