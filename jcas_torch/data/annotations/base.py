"""The input and output types of the label readers, and the assignment of labels to named shapes."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, count
from pathlib import Path

from jcas_torch.constants import MAX_CLASSES
from jcas_torch.data.class_table import (
    BACKGROUND_NAME,
    FOREGROUND_NAME,
    NO_CLASS_CODE,
    UNLABELLED_NAMES,
    ClassTable,
    assign_labels,
    build_legend,
)
from jcas_torch.data.discovery import (
    ImageMatcher,
    StemIndex,
    find_image_directory,
    get_dataset_stem,
    index_files,
)
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import ImageSize, LabelledImage
from jcas_torch.data.masks.options import AnnotationOrientation, MaskOptions
from jcas_torch.errors import InputError
from jcas_torch.io.legend import MAX_CLASS_VALUE, Legend
from jcas_torch.utils.filesystem import format_list, wrap_read_errors

UNCOVERED_NAME = ""
"""Sentinel shape name for the pixels that no shape covers."""

UPLOAD_PREFIX_PATTERN = re.compile(r"(?<![^/\\])[0-9a-f]{8}(-|__)")
"""The prefix that Label Studio adds to the name of each uploaded file."""


@dataclass(frozen=True)
class LabelContext:
    """The inputs that all label readers share, for the dataset in `root`."""

    root: Path
    images: Mapping[str, Path]
    """The image files by stem."""
    table: ClassTable | None
    options: MaskOptions
    errors: ErrorCollector

    @cached_property
    def stem_index(self) -> StemIndex:
        return StemIndex(self.images)

    def resolve_image_name(self, document: Path, *names: str) -> str:
        """Return the stem of the image that `document` refers to by one of `names`.

        A match relative to the directory of `document` takes precedence.
        """
        matches: list[str] = []
        for name in filter(None, names):
            matches = (
                self.stem_index.find_stems(f"{document.parent.as_posix()}/{name}")
                or self.stem_index.find_stems(name)
                or self.stem_index.find_stems(UPLOAD_PREFIX_PATTERN.sub("", name))
            )
            if len(matches) == 1:
                return matches[0]
        cause = (
            f"could be {format_list(matches)}" if matches else f"is not in {find_image_directory(self.root)}"
        )
        raise InputError(f"{document}: its image, {names[-1] or names[0]}, {cause}")

    def match_files(self, files: Iterable[Path]) -> dict[str, Path]:
        """Key `files` by the stem of the image that each is named after. They may be in any one directory."""
        matcher = ImageMatcher(self.images)

        def get_matching_stem(path: Path) -> str:
            file_stem = get_dataset_stem(self.root, path)
            return file_stem if matcher.find_images(file_stem) else file_stem.partition("/")[2] or file_stem

        return matcher.match_files(index_files(files, get_matching_stem, self.errors), self.errors)

    def parse_files[T](self, paths: Mapping[str, Path], parse: Callable[[str, Path], T]) -> dict[str, T]:
        """Return `parse(stem, path)` for `paths`, by stem. A file that fails is added to `errors` instead."""
        results = {}
        for stem, path in paths.items():
            with self.errors.collect_error(), wrap_read_errors(path):
                results[stem] = parse(stem, path)
        return results

    def assign_labels_by_name(
        self, paths_by_name: Mapping[str, Path], **option_overrides: bool | None
    ) -> tuple[Legend, dict[str, int]]:
        """Call `assign_shape_labels` with the classes in the order of `table`, or else alphabetically.

        `paths_by_name` maps each shape name to a file that contains it, for error messages.
        """
        table, options = self.table, self.options.model_copy(update=option_overrides)
        listed_names, background_name = list(table.names) if table else [], BACKGROUND_NAME
        if table and 0 in table.values and not options.scribbles and not any(map(is_background, table.names)):
            # As in a mask, the class with value 0 is the background, unless shapes have its name.
            name = table.names[table.values.index(0)]
            if is_class(name) and name not in paths_by_name:
                background_name = listed_names.pop(table.values.index(0))
        listed_classes = list(filter(is_class, listed_names))
        # Unnamed shapes belong to the table's only class.
        has_unnamed_shapes_only = list(filter(is_class, paths_by_name)) == [FOREGROUND_NAME]
        aliases = (
            {FOREGROUND_NAME: listed_classes[0]}
            if has_unnamed_shapes_only and len(listed_classes) == 1
            else {}
        )
        unlisted_names = sorted(paths_by_name.keys() - {*listed_names, *aliases})
        if table:
            self.errors.extend(
                f"{paths_by_name[name]}: the label {name!r} is not in {table.path.name}; add it there"
                for name in filter(is_class, unlisted_names)
            )
        values = dict.fromkeys(listed_names + unlisted_names, 0)
        legend, labels = assign_shape_labels(values, options, table, background_name)
        return legend, labels | {alias: labels[name] for alias, name in aliases.items()}


@dataclass(frozen=True)
class AnnotatedDirectory:
    """The result of an annotation reader for one directory."""

    samples: list[LabelledImage]
    legend: Legend
    notes: list[str] = field(default_factory=list)
    splits: dict[str, list[str]] | None = None
    """The stems of each split, if the annotation format defines splits."""
    annotation_sizes: Mapping[str, ImageSize] = field(default_factory=dict)
    """The image size that the annotations declare, by stem."""
    annotation_orientation: AnnotationOrientation | None = None
    """Whether the format's coordinates apply the EXIF orientation, or None if it does not specify this."""
    lists_every_image: bool = False
    """Whether the format's split lists also include unlabelled images."""


def normalize_class_name(label: object) -> str:
    """Return `label` stripped and NFC-normalised, like the lines of a class list."""
    if label is None or not str(label).strip():
        raise ValueError("a shape or category has no name")
    return unicodedata.normalize("NFC", str(label).strip())


def is_background(name: str) -> bool:
    return name.strip("_").casefold() == BACKGROUND_NAME


def is_class(name: str) -> bool:
    """Return False if `name` is an annotation tool's name for the background or for unlabelled pixels."""
    return name.casefold() not in UNLABELLED_NAMES and not is_background(name)


def assign_shape_labels(
    values: Mapping[str, int],
    options: MaskOptions,
    table: ClassTable | None = None,
    background_name: str = BACKGROUND_NAME,
) -> tuple[Legend, dict[str, int]]:
    """Return the legend, and the label of each name in `values` and of `UNCOVERED_NAME`.

    Uncovered pixels are the first class, `background_name`. Classes take their values and colours from
    `table`. If that has no values, they keep the annotation tool's `values` if those are distinct and
    non-zero, and are otherwise numbered from 1.
    """
    labelled_names = [name for name in values if name.casefold() not in UNLABELLED_NAMES]
    # With scribbles, a shape named "background" is an ordinary class.
    class_values = {name: values[name] for name in labelled_names if options.scribbles or is_class(name)}
    listed_values, listed_colours = _get_table_columns(None if options.merge else table)
    if listed_values and listed_values.keys() >= class_values.keys():
        class_values = {name: listed_values[name] for name in class_values}
    elif len(set(class_values.values())) < len(class_values) or not all(
        0 < class_value <= MAX_CLASS_VALUE for class_value in class_values.values()
    ):
        class_values = {name: value for value, name in enumerate(class_values, 1)}
    background_value = next(
        value
        for value in chain([listed_values.get(background_name, 0)], count())
        if value not in class_values.values()
    )
    background_codes = (
        {} if options.scribbles else dict.fromkeys((UNCOVERED_NAME, *labelled_names), background_value)
    )
    codes = dict.fromkeys((UNCOVERED_NAME, *values), NO_CLASS_CODE) | background_codes | class_values
    class_names = {background_value: background_name} | (
        {1: FOREGROUND_NAME} if options.merge else {code: name for name, code in class_values.items()}
    )
    names, labels = assign_labels(
        codes,
        options.ignored_codes,
        options.merge,
        lambda used_codes: {code: name for code, name in class_names.items() if code in used_codes},
    )
    if len(names) > MAX_CLASSES:
        raise InputError(
            f"dataset: the shapes have {len(names)} names, over the limit of {MAX_CLASSES} classes; "
            "set dataset.merge=true to make them one class"
        )
    if listed_colours:
        # An unlisted background is black, or the darkest grey that no class has.
        listed_colours.setdefault(
            background_name, next(code for code in count() if code not in listed_colours.values())
        )
    colours = {code: listed_colours[name] for code, name in names.items() if name in listed_colours}
    return build_legend(names, colours), labels


def _get_table_columns(table: ClassTable | None) -> tuple[dict[str, int], dict[str, int]]:
    """Return the value and the colour code of each name, and of the background under `BACKGROUND_NAME`."""
    if not table:
        return {}, {}
    names = [BACKGROUND_NAME if is_background(name) else name for name in table.names]
    values, colours = (
        dict(zip(names, column, strict=False)) | dict(zip(table.names, column, strict=False))
        for column in (table.values, table.colour_codes.values())
    )
    return values, colours
