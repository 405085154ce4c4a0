"""Ground-truth masks, decoded with the classes of a trained model for scoring."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from jcas_torch.constants import MAX_CLASSES, MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.data.annotations.base import LabelContext, is_background
from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.class_table import (
    UNLABELLED_NAMES,
    ClassTable,
    format_unlabelled_option,
    read_class_table,
)
from jcas_torch.data.discovery import MASK_DIRECTORY_NAMES, index_files, parse_role, parse_split
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.masks.alignment import apply_label_orientation, exclude_blank_slices
from jcas_torch.data.masks.decoder import are_grey_levels
from jcas_torch.data.masks.directory import read_mask_files
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.masks.reader import COLOUR_FLAG, find_masks, format_code
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.metrics import confusion
from jcas_torch.utils.filesystem import format_list, get_relative_stem, require_directory

MIN_REORDERED_ACCURACY_GAIN = 0.25
"""An inferred class order is rejected if another order raises the pixel accuracy by this fraction."""


@dataclass(frozen=True)
class ModelClassTable(ClassTable):
    """The classes of a model, for masks that may number them differently, as masks and scribbles do.

    `path` is the file that would state the values of the masks.
    """

    is_scribble_directory: bool = False
    """Whether the masks are in scribbles/, where the classes count from 1 as in training."""
    inferred_codes: list[int] = field(default_factory=list)
    """The result of `infer_codes` if it differs from the model's values and colours, and otherwise empty."""

    def infer_codes(self, codes: list[int], ignored_codes: set[int], first_value: int) -> list[int]:
        """Return the numbering that leaves the fewest `codes` unnamed. The model's own takes precedence."""
        class_count = len(self.names)
        model_numberings = [list(self.colour_codes.values()), list(self.values)]
        other_numberings = [list(range(first, first + class_count)) for first in range(first_value, 2)]
        if len(codes) == class_count and (codes[-1] >= COLOUR_FLAG or are_grey_levels(codes)):
            other_numberings.append(list(codes))
        # By convention 0 is the background, wherever that class is in the model's order.
        background_label = next((label for label, name in enumerate(self.names) if is_background(name)), 0)
        for numbering in other_numberings:
            if numbering[0] == 0:
                numbering.insert(background_label, numbering.pop(0))
        numberings = (
            numbering
            for numbering in model_numberings + other_numberings
            if numbering
            and not (self.is_scribble_directory and numbering == list(self.values) and 0 in numbering)
        )
        best_numbering = min(numberings, key=lambda numbering: len(set(codes) - set(numbering)))
        self.inferred_codes[:] = [] if best_numbering in model_numberings else best_numbering
        return best_numbering

    def format_inferred_codes(self) -> str:
        return ", ".join(map("{} is {}".format, map(format_code, self.inferred_codes), self.names))

    def format_advice(self) -> str:
        return (
            f"name the values of the masks in {self.path}, with a line such as `0: {self.names[0]}` for each "
            f"class, or their colours in {self.path.with_suffix('.csv').name} with the columns name,r,g,b"
        )

    def describe_unnamed_codes(self, codes: Sequence[int]) -> str:
        remedy = (
            "snap=true to take the nearest colour" if self.colours else "merge=true if they are object ids"
        )
        return (
            f"the model's classes, {format_list(self.names)}, leave no name for "
            f"{format_list(map(format_code, codes))}; {self.format_advice()}; or set "
            f"{format_unlabelled_option(codes)} to leave those pixels out, or dataset.{remedy}"
        )


def _find_class_table(mask_directory: Path, legend: Legend) -> ClassTable | None:
    """Return the table in `mask_directory`, or its dataset's if that renumbers the classes of `legend`."""
    if table := read_class_table(mask_directory):
        return table
    directory = mask_directory.resolve()
    while parse_split(directory.name) or parse_role(directory.name) in MASK_DIRECTORY_NAMES:
        directory = directory.parent
        if table := read_class_table(directory):
            names = [name for name in table.names if name.casefold() not in UNLABELLED_NAMES]
            # A table that agrees with the model adds nothing, and would forbid another numbering.
            is_redundant = tuple(names) == legend.names and (
                tuple(table.values) in ((), legend.values) and tuple(table.colours) in ((), legend.palette)
            )
            return table if set(names) <= set(legend.names) and not is_redundant else None
    return None


class LabelledRegion(NamedTuple):
    """A 2D image, a tile or a slice of a ground-truth mask."""

    window: Window
    labels: np.ndarray
    """H×W, in the model's classes."""
    confusion: Tensor

    @property
    def is_dense(self) -> bool:
        """Whether the region has a full mask, not scribbles."""
        return bool(np.mean(self.labels != UNLABELLED) >= MIN_DENSE_COVERAGE)


class GroundTruth:
    """The masks in `mask_directory` for the `image_paths` under `root`.

    `legend`, which comes from the model at `checkpoint_path`, is their class table unless they have one.
    """

    def __init__(
        self,
        mask_directory: Path,
        image_paths: Collection[Path],
        root: Path,
        legend: Legend,
        checkpoint_path: Path,
        options: MaskOptions,
    ) -> None:
        self.root, self.class_count, errors = root, len(legend.names), ErrorCollector()
        images_by_stem = {get_relative_stem(path, root): path for path in image_paths}
        masks = index_files(
            find_masks(require_directory(mask_directory)),
            lambda path: get_relative_stem(path, mask_directory),
            errors,
        )
        self.model_table = ModelClassTable(
            mask_directory / "classes.txt",
            legend.names,
            legend.palette or (),
            legend.values,
            is_scribble_directory=parse_role(mask_directory.name) == "scribbles"
            and options.scribbles is not False,
        )
        table = _find_class_table(mask_directory, legend) or self.model_table
        # Scoring works with a single class, so set `background` to disable the check for ambiguous nodata.
        options = options.model_copy(update={"background": bool(options.background)})
        context = LabelContext(root, images_by_stem, table, options, errors)
        annotated = read_mask_files(mask_directory, masks, context, allow_unmatched=True)
        errors.raise_errors()
        annotated = apply_label_orientation(annotated, options.drawn_on)
        unknown_names = [name for name in annotated.legend.names if name not in legend.names]
        if unknown_names and unknown_names[-1] in table.names:
            raise InputError(
                f"{table.path}: names {format_list(unknown_names)}, but the classes of {checkpoint_path} are "
                f"{format_list(legend.names, MAX_CLASSES)}; use those names, or `unlabelled` to omit a class"
            )
        if unknown_names:
            raise InputError(
                f"{mask_directory}: pixels outside all class masks are background, but the model has no "
                "such class; set dataset.scribbles=true to score only the pixels inside the masks"
            )
        self.notes: list[str] = []
        if self.model_table.inferred_codes:
            self.notes.append(f"In {mask_directory}, {self.model_table.format_inferred_codes()}.")
        self.samples = {
            sample.stem: exclude_blank_slices(sample, options.skip_empty, self.notes)
            for sample in annotated.samples
            if not (options.skip_empty and sample.is_all_background())
        }
        # `options` may exclude some of the model's classes, which renumbers the others.
        self.label_lookup = match_classes(annotated.legend, legend)

    def check_class_order(self, total_confusion: Tensor) -> None:
        """Raise `InputError` if the class order was inferred, and the predictions fit another much better."""
        matrix = total_confusion.numpy()
        best_count = matrix[linear_sum_assignment(matrix, maximize=True)].sum()
        if (
            self.model_table.inferred_codes
            and best_count - matrix.trace() > MIN_REORDERED_ACCURACY_GAIN * matrix.sum()
        ):
            raise InputError(
                f"{self.model_table.path.parent}: if {self.model_table.format_inferred_codes()}, then only "
                f"{matrix.trace() / matrix.sum():.0%} of the predicted pixels are correct, against "
                f"{best_count / matrix.sum():.0%} in another order; {self.model_table.format_advice()}"
            )

    def has_mask(self, image_path: Path) -> bool:
        return get_relative_stem(image_path, self.root) in self.samples

    def iter_regions(self, image_path: Path, predicted_labels: LazyArray) -> Iterator[LabelledRegion]:
        """Yield the mask, if any: whole, or as labelled tiles or slices if it is large or a stack."""
        sample = self.samples.get(get_relative_stem(image_path, self.root))
        for subimage in sample.iterate_subimages() if sample else ():
            window = subimage.window or Window.from_size(predicted_labels.shape)
            predictions = predicted_labels[window][0] if subimage.is_slice else predicted_labels[window]
            true_labels = subimage.read_labels(predictions.shape)
            subimage.check_size(true_labels.shape, predictions.shape)
            true_labels = self.label_lookup[true_labels]
            matrix = confusion(torch.from_numpy(true_labels), torch.from_numpy(predictions), self.class_count)
            yield LabelledRegion(window, true_labels, matrix)
