"""Alignment of labels to their images: stacks, unannotated slices, georeferencing and EXIF orientation."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jcas_torch.constants import MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.data.annotations.base import AnnotatedDirectory
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, LabelReader
from jcas_torch.data.masks.options import AnnotationOrientation
from jcas_torch.data.masks.reader import MaskSource, count_pages
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import make_slice_windows
from jcas_torch.io.raster import StoredGeometry, apply_orientation, orient_size
from jcas_torch.io.registry import IMAGE_SUFFIXES, read_header, read_stored_geometry, try_read_header
from jcas_torch.utils.filesystem import format_list, wrap_read_errors
from jcas_torch.utils.optional_imports import require_extra

if TYPE_CHECKING:
    from jcas_torch.io.georeference import MapGrid

AFFINE_TOLERANCE_VOXELS = 0.1
"""Maximum displacement of a voxel between the mask's affine and the image's, in voxel lengths."""

MAX_CLASS_INDEX_LEVEL = 31
"""A colour mask whose levels are all at most this value is nearly black, so they are class indices."""


def check_planes_are_colours(source: MaskSource, image_path: Path) -> None:
    """Raise `InputError` if a 2D image and its mask are stacks that tifffile saved as colour planes."""
    if source.page_index is not None or (header := try_read_header(source.path)).stack or header.is_large:
        return
    plane_count, image_header = header.channel_count, try_read_header(image_path)
    if plane_count not in (3, 4) or image_header.stack or image_header.channel_count != plane_count:
        return
    if count_pages(source.path) == plane_count:
        planes = np.stack(
            [MaskSource(source.path, index).read_raster().pixels for index in range(plane_count)]
        )
        # One-hot planes do not overlap, and those of a grey mask are equal.
        has_overlap = (np.count_nonzero(planes, axis=0) > 1).any()
        if planes.max() <= MAX_CLASS_INDEX_LEVEL and has_overlap and (planes != planes[0]).any():
            raise InputError(
                f"{source}: has {plane_count} planes of class indices, so {image_path} appears to be a stack "
                f"of {plane_count} slices that was saved as colour; save that image with its axes named, as "
                "by tifffile.imwrite(path, stack, imagej=True, metadata={'axes': 'ZYX'})"
            )


def align_mask_to_image(sample: LabelledImage, source: MaskSource, size: ImageSize) -> LabelledImage:
    """Return `sample` with the labels of `source`, whose size is `size`, checked and aligned to its image."""
    # A page is not georeferenced, and parsing its file's header for each page would take quadratic time.
    if source.page_index is not None:
        return sample
    if source.pages_are_slices:
        sample.check_size(size, sample.header.size)
    elif not _validate_label_stack(sample, source.path, size):
        return reproject_mask(sample)
    return replace(sample, has_label_stack=True)


def _validate_label_stack(sample: LabelledImage, mask_path: Path, size: ImageSize) -> bool:
    """Check that the image of `sample` and `mask_path` are both 2-D, or are stacks of the same geometry.

    Return whether they are stacks.
    """
    image_stack, label_stack = sample.header.stack, read_header(mask_path).stack
    if not image_stack and not label_stack:
        return False
    # `sample.header` hides read errors, and a corrupt image must not be reported as 2-D.
    read_header(sample.image_path).check_axes_named(sample.image_path)
    label_text, image_text = (
        f"a stack of {stack}" if stack else "a 2D image" for stack in (label_stack, image_stack)
    )
    mismatch_message = f"{mask_path}: is {label_text}, but {sample.image_path} is {image_text}"
    if not image_stack or not label_stack or image_stack.slice_count != label_stack.slice_count:
        advice = (
            "; channels go on NIfTI's fifth axis"
            if image_stack and image_stack.affine and image_stack.time_count > 1
            else ""
        )
        raise InputError(f"{mismatch_message}; labels need the same shape{advice}")
    if image_stack.is_depth_first and not label_stack.has_named_axes:
        raise InputError(
            f"{mask_path}: {sample.image_path} has depth before time, so its labels must name their axes too"
        )
    if label_stack.time_count > 1 < label_stack.depth and label_stack.time_count != image_stack.time_count:
        raise InputError(mismatch_message)
    if bool(image_stack.affine) != bool(label_stack.affine):
        raise InputError(
            f"{mask_path}: only one of it and {sample.image_path} is NIfTI, so their axes cannot be matched"
        )
    sample.check_size(size, sample.header.size)
    if image_stack.affine and label_stack.affine:
        label_affine, image_affine = np.array(label_stack.affine), np.array(image_stack.affine)
        displacement = np.abs(label_affine - image_affine) @ [image_stack.depth, *sample.header.size, 1]
        if (
            np.linalg.norm(displacement)
            > AFFINE_TOLERANCE_VOXELS * np.linalg.norm(image_affine[:, :3], axis=0).max()
        ):
            raise InputError(
                f"{mask_path}: its affine differs from that of {sample.image_path}; save it with that "
                "image's affine, or resample it to that image"
            )
    return True


def exclude_blank_slices(sample: LabelledImage, skip_empty: bool | None, notes: list[str]) -> LabelledImage:
    """Return `sample` with its unannotated slices marked as unlabelled.

    An all-background slice is either empty or unannotated. Objects span consecutive slices, so if no two
    annotated slices are adjacent, the annotation is assumed to be sparse. In a volume, every axis is tested.
    """
    stack, size = sample.header.stack, sample.header.size
    if not (stack and sample.has_label_stack) or skip_empty is False:
        return sample
    annotated = [np.zeros(length, bool) for length in (stack.slice_count, *size)]
    with suppress(InputError):  # The error is reported when the labels are read.
        for slice_index, window in enumerate(make_slice_windows(stack.slice_count, size)):
            labels = sample.read_labels(size, window)
            if np.mean(labels != UNLABELLED) < MIN_DENSE_COVERAGE:
                return sample  # Scribbles and unlabelled slices already mark unannotated pixels explicitly.
            foreground = (labels != 0) & (labels != UNLABELLED)
            annotated[0][slice_index] = foreground.any()
            annotated[1] |= foreground.any(1)
            annotated[2] |= foreground.any(0)
    for axis, axis_annotated in enumerate(annotated if stack.depth > 1 else annotated[:1]):
        if (
            axis_annotated.any()
            and not axis_annotated.all()
            and (_find_isolated_slices(axis_annotated) == axis_annotated).all()
        ):
            notes.append(
                f"In {sample.label_paths[0]}, only {axis_annotated.sum()} of {len(axis_annotated)} slices "
                "are annotated, so the others are treated as unlabelled. If they are empty, set "
                "dataset.skip_empty=false."
            )
            return replace(
                sample, read_labels=partial(_read_annotated_slices, sample.read_labels, axis, axis_annotated)
            )
    if skip_empty:
        return replace(
            sample, read_labels=partial(_read_annotated_slices, sample.read_labels, 0, annotated[0])
        )
    if (
        not annotated[0].all()
        and (isolated_slices := np.flatnonzero(_find_isolated_slices(annotated[0])) + 1).size
    ):
        raise InputError(
            f"{sample.label_paths[0]}: the slices beside {format_list(isolated_slices)} contain only "
            "background; set dataset.skip_empty=true if such slices were never annotated, or false if they "
            "are empty"
        )
    return sample


def _find_isolated_slices(annotated: np.ndarray) -> np.ndarray:
    padded = np.pad(annotated, 1)
    return annotated & ~padded[:-2] & ~padded[2:]


def _read_annotated_slices(
    read_labels: LabelReader,
    axis: int,
    annotated: np.ndarray,
    size: ImageSize,
    window: Window,
) -> np.ndarray:
    window_annotated = annotated[window.spans[axis]]
    return np.where(
        window_annotated[:, None] if axis == 1 else window_annotated,
        read_labels(size, window),
        np.uint8(UNLABELLED),
    )


def reproject_mask(sample: LabelledImage) -> LabelledImage:
    """Return `sample`, which has one mask file, with its labels resampled to the pixel grid of its image."""
    (path,) = sample.label_paths
    mask_header, image_header = try_read_header(path), sample.header
    has_same_grid = mask_header.size == image_header.size and mask_header.geotags == image_header.geotags
    if has_same_grid or not (mask_header.geotags and image_header.geotags):
        return sample
    with require_extra("geo", path):
        from jcas_torch.io.georeference import MapGrid
    source_grid, target_grid = MapGrid.from_path(path), MapGrid.from_path(sample.image_path)
    if not (source_grid and target_grid) or source_grid.matches_grid(target_grid):
        return sample
    with wrap_read_errors(path):
        if not source_grid.find_overlap_window(target_grid):
            raise InputError(f"{path}: its georeferenced extent does not overlap that of {sample.image_path}")
    is_large = mask_header.is_large or image_header.is_large
    read_labels = partial(
        _read_resampled_labels, path, sample.read_labels, is_large, source_grid, target_grid
    )
    return replace(sample, read_labels=read_labels, label_counts=None)


def _read_resampled_labels(
    path: Path,
    read_labels: LabelReader,
    is_large: bool,
    source_grid: "MapGrid",
    target_grid: "MapGrid",
    size: ImageSize,
    window: Window | None = None,
) -> np.ndarray:
    with wrap_read_errors(path):
        window_grid = target_grid.crop_window(window or Window.from_size(size))
        if not (source_window := source_grid.find_overlap_window(window_grid)):
            return np.full(window_grid.size, UNLABELLED, np.uint8)
        # A windowed read requires the `large` extra, so a small mask is read whole.
        labels = (
            read_labels(source_grid.size, source_window)
            if is_large
            else read_labels(source_grid.size)[source_window]
        )
        return window_grid.reproject_labels(labels, source_grid.crop_window(source_window))


def apply_label_orientation(
    annotated: AnnotatedDirectory, drawn_on: AnnotationOrientation | None
) -> AnnotatedDirectory:
    """Return `annotated` with all labels in the upright orientation of their images.

    The orientation in which a sample was annotated is inferred from its label size, or else from `drawn_on`,
    the annotation format, or the other samples, in that order.
    """
    geometries = {
        sample.stem: geometry
        for sample in annotated.samples
        if (geometry := _find_ambiguous_geometry(sample))
    }
    inferred_orientations = {
        stem: _infer_orientation_from_size(annotated.annotation_sizes.get(stem), geometry)
        for stem, geometry in geometries.items()
    }
    observed_orientations = set(filter(None, inferred_orientations.values()))
    default_orientation = (
        drawn_on
        or annotated.annotation_orientation
        or (observed_orientations.pop() if len(observed_orientations) == 1 else None)
    )
    if not default_orientation and (
        ambiguous_stems := [stem for stem, orientation in inferred_orientations.items() if not orientation]
    ):
        raise InputError(
            f"dataset: an EXIF tag rotates or flips {format_list(ambiguous_stems)}, and the labels fit "
            "either orientation; set dataset.drawn_on=upright if your tool showed them as an image viewer "
            "does, or dataset.drawn_on=stored if it ignored the tag"
        )
    stems_to_reorient = {
        stem
        for stem, orientation in inferred_orientations.items()
        if (orientation or default_orientation) == "stored"
    }
    samples = [
        _reorient_sample(sample, geometries[sample.stem]) if sample.stem in stems_to_reorient else sample
        for sample in annotated.samples
    ]
    return replace(annotated, samples=samples)


def _find_ambiguous_geometry(sample: LabelledImage) -> StoredGeometry | None:
    """Return the geometry of the image of `sample`, if it has an EXIF transform and its mask has none.

    A corrupt file gives None, and is reported elsewhere.
    """
    with suppress(InputError):
        if (geometry := read_stored_geometry(sample.image_path)).is_reoriented:
            mask_paths = (
                label_path for label_path in sample.label_paths if label_path.suffix.lower() in IMAGE_SUFFIXES
            )
            return (
                None
                if any(read_stored_geometry(mask_path).is_reoriented for mask_path in mask_paths)
                else geometry
            )
    return None


def _infer_orientation_from_size(
    annotation_size: ImageSize | None, geometry: StoredGeometry
) -> AnnotationOrientation | None:
    if annotation_size is None or annotation_size == geometry.size == orient_size(
        geometry.size, geometry.orientation
    ):
        return None
    return "stored" if annotation_size == geometry.size else "upright"


def _reorient_sample(sample: LabelledImage, geometry: StoredGeometry) -> LabelledImage:
    counts = sample.label_counts and (
        orient_size(sample.label_counts[0], geometry.orientation),
        sample.label_counts[1],
    )
    return replace(
        sample,
        read_labels=partial(_read_reoriented_labels, sample.read_labels, geometry),
        label_counts=counts,
    )


def _read_reoriented_labels(
    read_labels: LabelReader, geometry: StoredGeometry, size: ImageSize, window: Window | None = None
) -> np.ndarray:
    if window:  # Only large images and stacks are read by windows, and neither is reoriented.
        return read_labels(size, window)
    return apply_orientation(read_labels(orient_size(size, geometry.orientation)), geometry.orientation)
