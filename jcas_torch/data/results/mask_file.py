"""Decoding of a mask in an output directory, which an image editor may have saved in another encoding."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import is_background
from jcas_torch.data.masks.reader import (
    COLOUR_FLAG,
    NODATA_CODE,
    TRANSPARENT_CODE,
    MaskSource,
    compute_codes,
    encode_colours,
    encode_runs,
    format_code,
)
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import ArrayView, LazyArray, get_block_size
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import Raster, StackLayout
from jcas_torch.io.registry import read_header


def open_mask_labels(path: Path, legend: Legend, image_stack: StackLayout | None) -> LazyArray:
    """Open the mask at `path` as uint8 labels of `legend`: H×W or, for a stack, N×H×W.

    A large mask is decoded lazily. `image_stack` is the layout of the mask's image, if that is a stack.
    """
    return _open_array(
        path, image_stack, np.uint8, lambda source, window: read_mask_labels(source, legend, window)
    )


def open_object_ids(path: Path, image_stack: StackLayout | None) -> LazyArray:
    """Open the object ids that infer.py wrote to `path`, with the shape that `open_mask_labels` gives."""

    def read_ids(source: MaskSource, window: Window | None) -> np.ndarray:
        return source.read_raster(window).pixels[..., 0].astype(np.uint32)

    return _open_array(path, image_stack, np.uint32, read_ids)


def _open_array(
    path: Path,
    image_stack: StackLayout | None,
    dtype: type[np.generic],
    read_values: Callable[[MaskSource, Window | None], np.ndarray],
) -> LazyArray:
    # The order of the pages is corrected below, so that it does not prevent reading channels as slices.
    source = MaskSource(path).resolve_slices(image_stack and image_stack._replace(is_depth_first=False))
    header = read_header(path)
    read_window = partial(read_values, source)
    if header.stack or source.pages_are_slices:
        labels = np.stack(list(map(read_window, source.list_windows())))
        has_named_axes = header.stack and header.stack.has_named_axes and not source.pages_are_slices
        if (
            image_stack
            and image_stack.is_depth_first
            and not has_named_axes
            and len(labels) == image_stack.slice_count
        ):
            # Pages without axis names are in the order of the image's file.
            return labels.reshape(image_stack.depth, -1, *header.size).swapaxes(0, 1).reshape(labels.shape)
        return labels
    if header.is_large:
        return ArrayView(header.size, np.dtype(dtype), read_window)
    return read_window(None)[None] if image_stack else read_window(None)


def read_mask_labels(source: MaskSource, legend: Legend, window: Window | None) -> np.ndarray:
    """Read the H×W uint8 labels of `legend` in `window`, which is a slice if the mask is a stack."""
    raster = source.read_raster(window)
    codes = compute_codes(source, raster)
    unique_codes, run_indices, run_lengths = encode_runs(codes)
    labels_by_code = _map_codes(legend, raster, has_colours=unique_codes[-1] >= COLOUR_FLAG)
    if unknown_codes := [code for code in unique_codes.tolist() if code not in labels_by_code]:
        classes = ", ".join(map("{} ({})".format, legend.values, legend.names))
        raise InputError(
            f"{source}: {format_code(unknown_codes[0])} is not the value or colour of a class, which are "
            f"{classes}; repaint those pixels without anti-aliasing, or delete the mask to predict it again"
        )
    labels = np.array([labels_by_code[code] for code in unique_codes.tolist()], np.uint8)
    return labels[run_indices].repeat(run_lengths).reshape(codes.shape)


def _map_codes(legend: Legend, raster: Raster, has_colours: bool) -> dict[int, int]:
    """Return the label of each code that `raster` may contain."""
    colour_codes = encode_colours(legend.palette or legend.colours).tolist()
    # Nodata is black in the written palette.
    labels_by_colour = {0: UNLABELLED} | {code: label for label, code in enumerate(colour_codes)}
    labels_by_value = {value: label for label, value in enumerate(legend.values)}
    # An eraser leaves transparent pixels or, in napari, the value 0.
    erased_label = next((label for label, name in enumerate(legend.names) if is_background(name)), UNLABELLED)
    special_labels = {NODATA_CODE: UNLABELLED, TRANSPARENT_CODE: erased_label}
    if has_colours:
        return special_labels | labels_by_colour
    labels = special_labels | {0: erased_label, legend.nodata: UNLABELLED}
    if raster.palette is None:
        # A greyscale copy of a palette file has the palette's grey levels, which may include `legend.nodata`.
        return labels | {code: labels_by_colour[code] for code in colour_codes} | labels_by_value
    labels |= labels_by_value
    palette_codes = encode_colours(raster.palette).tolist()
    if labels_by_colour.keys() >= set(palette_codes):
        # An editor may remove or reorder the entries of the palette, so a moved entry is matched by colour.
        written_codes = encode_colours(legend.colour_table[: len(palette_codes)]).tolist()
        for index, (code, written_code) in enumerate(zip(palette_codes, written_codes, strict=False)):
            if code != written_code:
                labels[index] = labels_by_colour[code]
    return labels


def count_labels(labels: LazyArray) -> dict[int, int]:
    """Return the pixel count of each label that occurs, in descending order and without `UNLABELLED`."""
    counts = np.zeros(UNLABELLED + 1, np.int64)
    for window in Window.from_size(labels.shape).split_blocks(get_block_size(labels.shape)):
        counts += np.bincount(labels[window].ravel(), minlength=len(counts))
    return dict((+Counter(dict(enumerate(counts[:UNLABELLED].tolist())))).most_common())
