"""Pairing of mask files with images: one mask per image, one per image and class, or one stack for all."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path, PurePosixPath

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext
from jcas_torch.data.annotations.rasterization import (
    Canvas,
    ImageAnnotation,
    Patch,
    build_annotated_directory,
    paint_patches,
)
from jcas_torch.data.discovery import ImageMatcher, parse_role, parse_split
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, check_annotation_size
from jcas_torch.data.masks.alignment import align_mask_to_image, check_planes_are_colours, reproject_mask
from jcas_torch.data.masks.decoder import MaskDecoder
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.masks.reader import LabelMapping, MaskSource, count_pages, format_code
from jcas_torch.data.masks.statistics import MaskFileStatistics
from jcas_torch.errors import InputError
from jcas_torch.io.registry import list_embedded_masks, list_images, read_header, try_read_header
from jcas_torch.utils.filesystem import format_list, get_relative_stem, split_member_path

SCRIBBLE_STEM_PATTERN = re.compile(r"(.*_)?Labels")
"""The default name of a scribble layer in ilastik and napari."""

ClassMask = tuple[LabelledImage, int]
"""A sample with the binary mask of one class (1 inside the class), and the label of that class."""


def read_mask_files(
    directory: Path, files: Mapping[str, Path], context: LabelContext, *, allow_unmatched: bool = False
) -> AnnotatedDirectory:
    """Pair the mask `files`, keyed by stem, with the images of `context`.

    With `allow_unmatched`, a mask that has no image is ignored and not reported as an error.
    """
    matcher, notes = ImageMatcher(context.images), list[str]()
    files = _expand_containers(files, matcher)

    def match_files(files: Mapping[str, Path]) -> dict[str, MaskSource]:
        paths = matcher.match_files(files, context.errors, allow_unmatched=allow_unmatched)
        return {stem: MaskSource(path) for stem, path in paths.items()}

    if any(map(matcher.find_images, files)):
        masks = match_files(files)
    elif len(files_by_class := _group_by_class(files, matcher)) > 1:
        if _detect_scribbles(directory, {}, context.options):
            context = replace(context, options=context.options.model_copy(update={"scribbles": True}))
        return _read_class_masks(
            {name: match_files(paths) for name, paths in files_by_class.items()}, context
        )
    elif files_by_class:
        # A single subdirectory does not identify a class, so its mask values are decoded as usual.
        masks = match_files(*files_by_class.values())
    else:
        masks = assign_mask_stacks(files, context.images, notes)
        assigned_paths = {source.path for source in masks.values()}
        masks |= match_files({stem: path for stem, path in files.items() if path not in assigned_paths})
    if not masks:
        raise InputError(
            f"{directory}: no mask has the name of an image, such as "
            f"{format_list(context.images, 3) or 'any'}"
        )
    return _read_masks(directory, masks, context, notes)


def _expand_containers(files: Mapping[str, Path], matcher: ImageMatcher) -> dict[str, Path]:
    """Replace each file that holds the masks of an image's series or wells with its members, by stem."""
    expanded_files: dict[str, Path] = {}
    for stem, path in files.items():
        directory, separator, _ = stem.rpartition("/")
        members = {
            directory + separator + get_relative_stem(member_path, path.parent): member_path
            for member_path in (() if matcher.find_images(stem) else list_images(path))
        }
        expanded_files |= members if any(map(matcher.find_images, members)) else {stem: path}
    return expanded_files


def find_embedded_masks(images: Mapping[str, Path]) -> dict[str, Path]:
    """Return the label image in the `labels` group of each OME-Zarr in `images` that has one, by stem."""
    masks = {}
    for stem, path in images.items():
        if len(mask_paths := list_embedded_masks(path)) > 1:
            groups = format_list(split_member_path(mask_path)[1] for mask_path in mask_paths)
            raise InputError(
                f"{path}: contains several label images: {groups}; put the image in images/, and copy the "
                f"directory of one label image to masks/{stem}.zarr"
            )
        if mask_paths:
            masks[stem] = mask_paths[0]
    return masks


def _read_masks(
    directory: Path, masks: Mapping[str, MaskSource], context: LabelContext, notes: list[str]
) -> AnnotatedDirectory:
    """Infer the label mapping of `masks`, and pair each with the image that has the same stem."""
    masks = {
        stem: masks[stem].resolve_slices(try_read_header(context.images[stem]).stack)
        for stem in sorted(masks)
    }
    for stem, source in masks.items():
        check_planes_are_colours(source, context.images[stem])
    mask_stats = _read_stats(directory, masks, context)
    scribbles = _detect_scribbles(directory, mask_stats, context.options)
    decoder = MaskDecoder(mask_stats, context.table, context.options, scribbles)
    samples = []
    for stem, source in masks.items():
        if stats := decoder.mask_stats.get(source):
            labels = np.array([decoder.label_mapping.labels[code] for code in stats.pixel_counts], int)
            counts = np.bincount(labels, list(stats.pixel_counts.values()), 256).astype(np.int64)
            counts[UNLABELLED] += stats.nodata_count
            sample = _make_sample(stem, source, decoder.label_mapping, context, (stats.size, counts))
            with context.errors.collect_error():
                samples.append(align_mask_to_image(sample, source, stats.size))
    sizes = {sample.stem: sample.label_counts[0] for sample in samples if sample.label_counts}
    return AnnotatedDirectory(samples, decoder.legend, decoder.notes + notes, annotation_sizes=sizes)


def _make_sample(
    stem: str,
    source: MaskSource,
    label_mapping: LabelMapping,
    context: LabelContext,
    label_counts: tuple[ImageSize, np.ndarray] | None = None,
) -> LabelledImage:
    read_labels = partial(label_mapping.read_labels, source)
    return LabelledImage(
        stem, context.images[stem], (source.path,), read_labels, label_counts, supports_windows=True
    )


def _read_stats(
    directory: Path, masks: Mapping[str, MaskSource], context: LabelContext
) -> dict[MaskSource, MaskFileStatistics]:
    mask_stats = context.errors.map_items(
        MaskFileStatistics.from_source, list(masks.values()), "Reading masks"
    )
    if not mask_stats:
        raise InputError(f"{directory}: no mask can be used")
    return dict(mask_stats)


def _detect_scribbles(
    directory: Path, mask_stats: Mapping[MaskSource, MaskFileStatistics], options: MaskOptions
) -> bool:
    if options.scribbles is not None:
        return options.scribbles
    if parse_role(directory.name) == "scribbles":
        return not options.background
    for source, stats in mask_stats.items():
        if (
            0 in stats.pixel_counts
            and 0 not in options.ignored_codes
            and SCRIBBLE_STEM_PATTERN.fullmatch(source.path.stem)
        ):
            raise InputError(
                f"{source.path}: is named like ilastik and napari scribbles, in which 0 is unlabelled; "
                "set dataset.scribbles=true for scribbles, or dataset.scribbles=false if 0 is a class"
            )
    return False


def assign_mask_stacks(
    files: Mapping[str, Path], images: Mapping[str, Path], notes: list[str]
) -> dict[str, MaskSource]:
    """Return the masks, by image stem, in each stack that is the only mask file in its directory.

    Such a stack has one page for each image, or for each slice, in the corresponding image directory.
    """
    masks, images_by_directory = dict[str, MaskSource](), _group_by_directory(images)
    for directory, mask_stems in _group_by_directory(files).items():
        if len(mask_stems) > 1:
            continue
        path = files[mask_stems[0]]
        stems = sorted(
            images_by_directory[directory], key=lambda stem: _make_natural_sort_key(images[stem].name)
        )
        if len(stems) == 1 and (path.stem == "Labels" or read_header(images[stems[0]]).stack):
            masks[stems[0]] = MaskSource(path)
            notes.append(f"{path} is used as the labels of {images[stems[0]]}.")
        elif (page_count := count_pages(path)) > 1:
            if page_count != len(stems):
                raise InputError(
                    f"{path}: is a stack of {page_count} pages, but its directory has {len(stems)} images; "
                    "keep only the images that it annotates, or save each page under the name of its image"
                )
            masks |= {stem: MaskSource(path, page_index) for page_index, stem in enumerate(stems)}
            notes.append(
                f"The pages of {path} are assigned to these images, in this order: {format_list(stems)}."
            )
    return masks


def _group_by_directory(stems: Mapping[str, Path]) -> defaultdict[str, list[str]]:
    stems_by_directory = defaultdict(list)
    for stem in stems:
        stems_by_directory[stem.rpartition("/")[0]].append(stem)
    return stems_by_directory


def _make_natural_sort_key(name: str) -> list[int | str]:
    """Return a natural sort key for `name` (2 before 10), the order in which napari stacks files."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split("([0-9]+)", name))]


def _group_by_class(files: Mapping[str, Path], matcher: ImageMatcher) -> dict[str, dict[str, Path]]:
    """Group `files` by class and stem, if their stems match images once one directory level is removed."""
    components_by_path = {path: PurePosixPath(stem).parts for stem, path in files.items()}
    for depth in range(min(map(len, components_by_path.values()), default=0) - 1):
        files_by_class = defaultdict[str, dict[str, Path]](dict)
        for path, components in components_by_path.items():
            name, stem = components[depth], "/".join(components[:depth] + components[depth + 1 :])
            files_by_class[name][re.sub(rf"(?i)[-_. ]{re.escape(name)}$", "", stem)] = path
        has_matching_image = any(
            matcher.find_images(stem) for class_files in files_by_class.values() for stem in class_files
        )
        if has_matching_image and not any(map(parse_split, files_by_class)):
            return files_by_class
    return {}


def _read_class_masks(
    masks: Mapping[str, Mapping[str, MaskSource]], context: LabelContext
) -> AnnotatedDirectory:
    """Read per-class `masks`, keyed by class and stem. A missing mask means that the class is absent."""
    class_directories = {
        name: next(iter(sources.values())).path.parent for name, sources in masks.items() if sources
    }
    # `merge` applies to the values within the masks of one class, and does not merge the classes.
    legend, labels = context.assign_labels_by_name(class_directories, merge=None)
    class_masks, sizes = defaultdict[str, list[ClassMask]](list), {}
    for name, class_directory in class_directories.items():
        mask_stats = _read_stats(class_directory, masks[name], context)
        label_mapping = _build_binary_mapping(class_directory, mask_stats, context.options)
        for stem, source in masks[name].items():
            if source in mask_stats:
                sample = _make_sample(stem, source, label_mapping, context)
                aligned_sample = reproject_mask(sample)
                class_masks[stem].append((aligned_sample, labels[name]))
                if aligned_sample is sample:
                    sizes[stem] = mask_stats[source].size
    annotations = {
        stem: ImageAnnotation(
            tuple(sample.label_paths[0] for sample, _ in entries), partial(_draw_class_masks, entries)
        )
        for stem, entries in class_masks.items()
    }
    note = f"Each mask directory is a class: {format_list(class_directories)}."
    annotated = build_annotated_directory(annotations, context, legend, labels, notes=[note])
    return replace(annotated, annotation_sizes=sizes)


def _build_binary_mapping(
    directory: Path, mask_stats: Mapping[MaskSource, MaskFileStatistics], options: MaskOptions
) -> LabelMapping:
    decoder = MaskDecoder(
        mask_stats, None, options.model_copy(update={"unlabelled": None, "background": True}), scribbles=False
    )
    labels, background_label = decoder.label_mapping.labels, decoder.label_mapping.labels.get(0)
    foreground_codes = {
        label: code for code, label in labels.items() if label not in (background_label, UNLABELLED)
    }
    if len(foreground_codes) > 1:
        raise InputError(
            f"{directory}: masks in a per-class directory need 0 and one other value, but they contain "
            f"{format_list(map(format_code, foreground_codes.values()))}; set dataset.merge=true if all but "
            "0 are that class"
        )
    return LabelMapping(
        {code: int(label in foreground_codes) for code, label in labels.items()}, decoder.by_index
    )


def _draw_class_masks(class_masks: Sequence[ClassMask], canvas: Canvas) -> None:
    size = canvas.image_size

    def read_patch(sample: LabelledImage, label: int) -> Patch:
        """The patch stores one bit per pixel, since the masks of all classes are in memory at once."""
        class_mask = sample.read_labels(size) == 1
        check_annotation_size(sample.label_paths[0], class_mask.shape, size)
        bits = np.packbits(class_mask, axis=1)
        return Patch(
            label,
            int(np.count_nonzero(class_mask)),
            canvas.window,
            lambda: np.unpackbits(bits, 1, size[1]).view(bool),
        )

    paint_patches(canvas.mask, list(starmap(read_patch, class_masks)))
