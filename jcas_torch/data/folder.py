"""Loading of a labelled directory, in any supported layout and annotation format."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext
from jcas_torch.data.annotations.registry import find_mask_directories, find_mask_table, read_labels
from jcas_torch.data.class_matching import overlay_samples
from jcas_torch.data.corrections import read_corrections
from jcas_torch.data.dataset import DatasetSplits, SegmentationDataset
from jcas_torch.data.discovery import (
    MASK_DIRECTORY_NAMES,
    find_image_directory,
    find_role_directories,
    index_dataset_images,
    infer_splits_from_directories,
    read_split_lists,
)
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import SPLIT_NAMES, LabelledImage, align_channel_order
from jcas_torch.data.masks.alignment import apply_label_orientation, exclude_blank_slices
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.data.masks.reader import find_masks
from jcas_torch.data.scribbles import read_additional_scribbles, separate_scribble_directories
from jcas_torch.data.style_table import STYLES_FILENAME, read_training_styles
from jcas_torch.data.validation import validate_samples
from jcas_torch.errors import InputError
from jcas_torch.io.image import STACK_CACHE
from jcas_torch.io.registry import find_skipped_images, format_skipped_warnings
from jcas_torch.utils.filesystem import StrPath, find_child, format_list, require_directory

SPLIT_LIST_FILENAMES = {
    "train": ("train.txt",),
    "val": ("val.txt", "valid.txt", "validation.txt"),
    "test": ("test.txt",),
}


class FolderDataset(SegmentationDataset):
    """The images and labels of a directory, as a torch `Dataset`. Files are decoded on item access.

    An item is a float32 C×H×W image and its int64 H×W mask. Integer files are scaled to [0, 1], and nodata
    pixels are NaN. Mask values are indices into `classes`, or `UNLABELLED`. A stack yields one item per
    labelled slice, and an image that is too large for memory yields one per labelled tile.

    Args:
        root: A directory with `images/` and `masks/`, `scribbles/` or both, or an annotation tool's export.
        split: "train", "val" or "test". By default, every labelled image.
        corrections: An output directory of `infer.py`, whose corrected masks are added to the training split.
        **options: Fields of `MaskOptions`, such as `merge=True`, which control how masks are decoded.

    Attributes:
        classes: The class names of the whole dataset, regardless of `split`.
        stems: Each item's path relative to the image directory, without its extension.
        styles: Each item's style in `styles.csv`, or None.
        notes: Messages about excluded files and assumptions, as printed by `train.py`.

    Example:
        >>> from jcas_torch import FolderDataset
        >>> data = FolderDataset("my_data", split="train")
        >>> image, mask = data[0]
        >>> image.shape[1:] == mask.shape
        True
    """

    def __init__(
        self, root: StrPath, split: str | None = None, *, corrections: StrPath | None = None, **options: Any
    ) -> None:
        if split not in (None, *SPLIT_NAMES):
            raise InputError(f"split: must be one of {', '.join(SPLIT_NAMES)} or None, not {split!r}")
        all_samples, splits = _read_dataset(root, MaskOptions.from_mapping(options), corrections)
        selected = getattr(splits, split) if split else all_samples
        if not selected:
            raise InputError(f"{root}: has no {split} images; list their stems in {split}.txt")
        super().__init__(selected.samples, splits.legend)
        self.notes = splits.notes


def load(root: StrPath | None = None, corrections: StrPath | None = None, **options: Any) -> DatasetSplits:
    """Load the splits of the labelled directory `root`. See `FolderDataset` for the arguments."""
    if root is None:
        raise InputError("dataset=folder: set dataset.root to a directory with images/ and masks/")
    return _read_dataset(root, MaskOptions.from_mapping(options), corrections)[1]


def _read_dataset(
    path: StrPath, options: MaskOptions, corrections: StrPath | None
) -> tuple[SegmentationDataset, DatasetSplits]:
    root, errors = require_directory(path), ErrorCollector()
    STACK_CACHE.clear_entries()
    mask_directories = find_mask_directories(root)
    images = index_dataset_images(root, mask_directories, errors)
    skipped_file_notes = _describe_skipped_files(root, mask_directories)
    try:
        annotated, scribbles = _read_label_layers(
            mask_directories, LabelContext(root, images, None, options, errors)
        )
    except InputError as error:
        raise ErrorCollector([*errors, str(error), *skipped_file_notes]).build_error() from error
    primary_samples = {sample.stem: sample for sample in annotated.samples}
    scribble_samples = {sample.stem: sample for sample in scribbles.samples}
    samples, legend = primary_samples | scribble_samples, scribbles.legend
    notes = [*annotated.notes, *scribbles.notes, *skipped_file_notes]
    split_lists = _find_split_lists(root)
    # If a mask failed to load, a list entry for its image must not be reported as a second error.
    stems = read_split_lists(
        split_lists, images if errors or annotated.lists_every_image else samples, errors
    )
    if errors:
        validate_samples([sample for sample in annotated.samples if not sample.requires_subimages], errors)
        raise ErrorCollector([*errors, *skipped_file_notes]).build_error()
    if not split_lists:
        # The format's splits are used only if there are several: one file may cover all split directories.
        format_splits = annotated.splits if len(annotated.splits or ()) > 1 else None
        stems = format_splits or infer_splits_from_directories(samples) or stems
    corrected_samples = read_corrections(corrections, images, legend, notes) if corrections else {}
    corrected_samples = _exclude_evaluation_images(corrected_samples, stems, notes)
    stems["train"] = sorted({*stems["train"], *corrected_samples})
    notes += _describe_excluded_images(images, corrected_samples | samples, stems)
    notes += [_describe_corrections(corrections, corrected_samples, samples)] if corrections else []
    samples = _exclude_blank_samples(primary_samples, options.skip_empty, notes)
    samples = overlay_samples(corrected_samples, overlay_samples(samples, scribble_samples))
    stems = {split: [stem for stem in split_stems if stem in samples] for split, split_stems in stems.items()}
    samples = _assign_styles(root, samples, images, stems["train"], corrected_samples)
    subimages = _expand_subimages(list(align_channel_order(samples).values()), notes)
    split_samples = {
        split: [subimage for stem in split_stems for subimage in subimages[stem]]
        for split, split_stems in stems.items()
    }
    splits = replace(
        DatasetSplits.from_samples(split_samples, legend, notes),
        warn_on_empty_masks=options.skip_empty is None,
    )
    return SegmentationDataset(chain(*subimages.values()), legend), splits


def _read_label_layers(
    directories: Sequence[Path], context: LabelContext
) -> tuple[AnnotatedDirectory, AnnotatedDirectory]:
    """Return the primary labels, and the scribbles that accompany them, whose legend has all classes."""
    primary_directories, scribble_directories = separate_scribble_directories(directories)
    annotated = apply_label_orientation(read_labels(primary_directories, context), context.options.drawn_on)
    if not scribble_directories:
        return annotated, AnnotatedDirectory([], annotated.legend)
    mask_table = find_mask_table(context.root, primary_directories)
    return annotated, read_additional_scribbles(scribble_directories, annotated, mask_table, context)


def _exclude_evaluation_images(
    corrected_samples: Mapping[str, LabelledImage], stems: Mapping[str, list[str]], notes: list[str]
) -> dict[str, LabelledImage]:
    """Return `corrected_samples` without validation and test images, whose labels must not be predictions."""
    if excluded_stems := corrected_samples.keys() & {*stems.get("val", ()), *stems.get("test", ())}:
        notes.append(
            "These are validation or test images, so their corrected masks are left out: "
            f"{format_list(sorted(excluded_stems))}."
        )
    return {stem: sample for stem, sample in corrected_samples.items() if stem not in excluded_stems}


def _assign_styles(
    root: Path,
    samples: Mapping[str, LabelledImage],
    image_stems: Collection[str],
    training_stems: Collection[str],
    corrected_samples: Mapping[str, LabelledImage],
) -> dict[str, LabelledImage]:
    """Return `samples` with the styles of `root`. A corrected image defaults to its style in infer.py."""
    styles = {}
    if path := find_child(root, STYLES_FILENAME):
        default_styles = {stem: sample.style for stem, sample in corrected_samples.items() if sample.style}
        styles = read_training_styles(path, {*image_stems, *samples}, training_stems, default_styles)
    return {stem: replace(sample, style=styles.get(stem)) for stem, sample in samples.items()}


def _describe_corrections(
    output_directory: StrPath, corrected_stems: Collection[str], labelled_stems: Collection[str]
) -> str:
    if not corrected_stems:
        return f"{output_directory} has no corrected mask to train on."
    note = f"Training on the corrected masks of {format_list(corrected_stems)}."
    if shared_stems := [stem for stem in corrected_stems if stem in labelled_stems]:
        note += f" The dataset's labels of {format_list(shared_stems)} take precedence where they exist."
    return note


def _describe_excluded_images(
    images: Mapping[str, Path], samples: Mapping[str, LabelledImage], stems: Mapping[str, list[str]]
) -> list[str]:
    """Return notes on the `images` that are in no split. `stems` lists the images of each split."""
    label_paths = {label_path for sample in samples.values() for label_path in sample.label_paths}
    notes = []
    if unlabelled_stems := [
        stem for stem, path in images.items() if stem not in samples and path not in label_paths
    ]:
        notes.append(f"These images have no labels, and are left out: {format_list(unlabelled_stems)}.")
    if unlisted_stems := samples.keys() - set().union(*stems.values()):
        notes.append(
            f"These images are in no split list, and are left out: {format_list(sorted(unlisted_stems))}."
        )
    return notes


def _exclude_blank_samples(
    samples: Mapping[str, LabelledImage], skip_empty: bool | None, notes: list[str]
) -> dict[str, LabelledImage]:
    """Return `samples` without the slices and images that were never annotated."""
    retained = {stem: exclude_blank_slices(sample, skip_empty, notes) for stem, sample in samples.items()}
    empty_stems = [stem for stem, sample in retained.items() if skip_empty and sample.is_all_background()]
    if empty_stems:
        notes.append(
            f"These masks are all background, and their images are left out: {format_list(empty_stems)}."
        )
    for stem in empty_stems:
        del retained[stem]
    return retained


def _expand_subimages(samples: Sequence[LabelledImage], notes: list[str]) -> dict[str, list[LabelledImage]]:
    """Return the samples of each image by stem: one, or several for a stack or a large image."""
    errors = ErrorCollector()
    expanded = errors.map_items(lambda sample: list(sample.iterate_subimages()), samples, "Finding labels")
    errors.raise_errors()
    if large_image_descriptions := [
        f"{len(subimages)} of {sample.stem}" for sample, subimages in expanded if sample.header.is_large
    ]:
        notes.append(
            "For images too large for memory, only the labelled tiles are read: "
            f"{format_list(large_image_descriptions)}."
        )
    return {sample.stem: subimages for sample, subimages in expanded}


def _describe_skipped_files(root: Path, mask_directories: Sequence[Path]) -> list[str]:
    """Return notes on the image files in the image and mask directories that are not read."""
    directories = find_image_directory(root), *find_role_directories(root, MASK_DIRECTORY_NAMES)
    skipped_paths = {path for directory in directories for path in find_skipped_images(directory)}
    return format_skipped_warnings(sorted(skipped_paths.difference(*map(find_masks, mask_directories))))


def _find_split_lists(root: Path) -> dict[str, Path]:
    voc_directory = root / "ImageSets" / "Segmentation"
    list_directory = voc_directory if voc_directory.is_dir() else root
    return {
        split: path
        for split, names in SPLIT_LIST_FILENAMES.items()
        if (path := find_child(root, *names) or find_child(list_directory, *names))
    }
