"""Scribbles in a dataset that also has full masks. The classes of the two are matched by name."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from jcas_torch.constants import MAX_CLASSES, UNLABELLED
from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext
from jcas_torch.data.annotations.registry import (
    find_mask_directories,
    find_mask_table,
    read_mask_directories,
)
from jcas_torch.data.class_matching import convert_labels, match_classes
from jcas_torch.data.class_table import ClassTable, read_class_table
from jcas_torch.data.discovery import index_dataset_images, parse_role
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.data.masks.alignment import apply_label_orientation
from jcas_torch.data.masks.decoder import are_grey_levels
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.errors import InputError
from jcas_torch.io.legend import Legend
from jcas_torch.utils.filesystem import find_child


@dataclass(frozen=True)
class InferredStrokeTable(ClassTable):
    """The classes of the masks, numbered for strokes. `path` is the file that would state them instead."""

    def format_entries(self) -> str:
        return ", ".join(map("{} is {}".format, self.values, self.names))

    def format_advice(self) -> str:
        return f"name every stroke value in {self.path}, with one line such as `1: {self.names[0]}` for each"

    def describe_unnamed_codes(self, codes: Sequence[int]) -> str:
        return f"{self.format_entries()}, as in the masks, but it has other values; {self.format_advice()}"


def separate_scribble_directories(directories: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Split `directories` into those of the dataset's primary labels, and those of additional scribbles.

    Scribbles are the primary labels only if there are no masks.
    """
    scribble_directories = [path for path in directories if parse_role(path.name) == "scribbles"]
    mask_directories = [path for path in directories if path not in scribble_directories]
    return (mask_directories, scribble_directories) if mask_directories else (scribble_directories, [])


def read_mask_stroke_table(root: Path) -> InferredStrokeTable | None:
    """Return the classes of the masks in `root`, numbered for strokes, or None if it has no masks."""
    directory = find_child(root, "scribbles") or root / "scribbles"
    directories = find_mask_directories(root)
    if not (mask_directories := [path for path in directories if parse_role(path.name) != "scribbles"]):
        return None
    errors = ErrorCollector()
    context = LabelContext(root, index_dataset_images(root, directories, errors), None, MaskOptions(), errors)
    masks = read_mask_directories(mask_directories, context)
    return _infer_stroke_table(directory, masks, find_mask_table(root, mask_directories))


def read_additional_scribbles(
    directories: Sequence[Path],
    masks: AnnotatedDirectory,
    mask_table: ClassTable | None,
    context: LabelContext,
) -> AnnotatedDirectory:
    """Read the scribbles in `directories`. Their legend is that of `masks`, followed by any new classes."""
    table = read_class_table(directories[0]) or _infer_stroke_table(directories[0], masks, mask_table)
    # The other options describe the masks, so an error about the strokes must not suggest them.
    options = MaskOptions(scribbles=True, drawn_on=context.options.drawn_on)
    try:
        scribbles = read_mask_directories(directories, replace(context, table=table, options=options))
    except InputError as error:
        if not re.search(r"set dataset\.\w+=", str(error)):
            raise
        raise InputError(
            f"{str(error).partition('; ')[0]}; save the strokes losslessly, with 0 where nothing is drawn, "
            f"and name each other value in {directories[0] / 'classes.txt'}"
        ) from error
    scribbles = apply_label_orientation(scribbles, options.drawn_on)
    legend = _append_classes(masks.legend, scribbles.legend)
    lookup_table = match_classes(scribbles.legend, legend)
    samples = [convert_labels(sample, lookup_table) for sample in scribbles.samples]
    notes = list(scribbles.notes)
    if isinstance(table, InferredStrokeTable):
        _check_agreement({sample.stem: sample for sample in masks.samples}, samples, table)
        notes.append(
            f"Strokes and masks train together. In {directories[0].name}/, {table.format_entries()}."
        )
    return AnnotatedDirectory(samples, legend, notes)


def _infer_stroke_table(
    directory: Path, masks: AnnotatedDirectory, mask_table: ClassTable | None
) -> InferredStrokeTable:
    """Number the classes of `masks` from 1, since 0 is unlabelled in strokes."""
    names, values = masks.legend.names, masks.legend.values
    if mask_table and not (mask_table.values or mask_table.colours) and values[0] == 0:
        counts = [sample.label_counts[1] for sample in masks.samples if sample.label_counts]
        # Masks that a model predicted from strokes also count from 1.
        if counts and not np.sum(counts, 0)[0]:
            raise InputError(
                f"{mask_table.path}: no mask contains 0, so they may count its classes from 0 or from 1; "
                f"start each line with the value in the masks, as in `0: {names[0]}` or `1: {names[0]}`"
            )
    keeps_values = bool(mask_table.values) and 0 not in values if mask_table else not are_grey_levels(values)
    stroke_values = [value + (0 in values) for value in values] if keeps_values else range(1, len(names) + 1)
    return InferredStrokeTable(directory / "classes.txt", names, masks.legend.palette or (), stroke_values)


def _append_classes(legend: Legend, other: Legend) -> Legend:
    """Return `legend` followed by the classes that only `other` has, with the next unused values."""
    if not (new_names := [name for name in other.names if name not in legend.names]):
        return legend
    if (class_count := len(legend.names) + len(new_names)) > MAX_CLASSES:
        raise InputError(f"dataset: masks and strokes have {class_count} classes; the limit is {MAX_CLASSES}")
    unused_values = (value for value in count(1) if value not in legend.values)
    extended = Legend(
        names=(*legend.names, *new_names), values=(*legend.values, *(next(unused_values) for _ in new_names))
    )
    palette = legend.palette and legend.palette + extended.colours[len(legend.names) :]
    return extended.model_copy(update={"palette": palette})


def _check_agreement(
    masks: Mapping[str, LabelledImage], scribbles: Sequence[LabelledImage], table: InferredStrokeTable
) -> None:
    """Raise `InputError` if most stroke pixels that lie on a mask contradict it."""
    overlap_count = mismatch_count = 0
    for sample in scribbles:
        for subimage in sample.iterate_subimages() if sample.stem in masks else ():
            size = sample.header.size if subimage.window else sample.count_labels()[0]
            strokes = subimage.read_labels(size)
            mask = masks[sample.stem].read_labels(size, subimage.window)
            if mask.shape == strokes.shape:  # Otherwise, validation reports the file with the wrong size.
                is_overlap = (strokes != UNLABELLED) & (mask != UNLABELLED)
                overlap_count += int(is_overlap.sum())
                mismatch_count += int((is_overlap & (strokes != mask)).sum())
    if 2 * mismatch_count > overlap_count:
        raise InputError(
            f"{table.path.parent}: if {table.format_entries()}, then {mismatch_count / overlap_count:.0%} of "
            f"the stroke pixels contradict the masks of their images; {table.format_advice()}"
        )
