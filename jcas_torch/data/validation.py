"""Validation of every sample before training starts, and per-class label statistics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jcas_torch.constants import MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import LabelledImage, has_only_background
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.errors import InputError
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.runtime.memory import MemoryQuota
from jcas_torch.utils.filesystem import add_path_to_errors, format_list

MIN_IMAGE_SIZE_PIXELS = 8
"""Minimum height and width. A smaller image has no usable texture."""


@dataclass(frozen=True)
class ClassCount:
    name: str
    pixel_fraction: float
    """Fraction of the labelled training pixels, from 0 to 1."""
    image_count: int
    """Number of training images that contain the class."""


@dataclass(frozen=True)
class DatasetSummary:
    classes: tuple[ClassCount, ...]
    notes: tuple[str, ...]
    """Warnings that do not prevent training."""


def enable_sample_caches(samples: Iterable[LabelledImage], memory_limit_bytes: float) -> None:
    """Let `samples` cache their decoded files, up to `memory_limit_bytes` in total.

    A cache that is already enabled keeps its quota, so a second call does not add to the limit.
    """
    quota = MemoryQuota(memory_limit_bytes)
    for sample in samples:
        sample.cache.quota = sample.cache.quota or quota


def check_dataset(
    splits: DatasetSplits,
    resample: bool = True,
    cache_bytes: float = 0,
    match_channels: bool = True,
) -> DatasetSummary:
    """Decode every sample in `splits` once, and raise one `InputError` that lists all errors.

    Up to `cache_bytes` of the training and validation files stay decoded until training has read them.
    """
    if cache_bytes:
        enable_sample_caches(splits.train.samples + (splits.val.samples if splits.val else []), cache_bytes)
    errors, class_names = ErrorCollector(), splits.legend.names
    validated = validate_samples([sample for _, split in splits.items() for sample in split.samples], errors)
    training_ids = set(map(id, splits.train.samples))
    training_samples = [sample for sample, _ in validated if id(sample) in training_ids]
    metadata = [sample.image_stats.metadata for sample in training_samples]
    reference_metadata = ReferenceMetadata.from_metadata(
        metadata,
        resample,
        match_channels=match_channels,
    )
    for sample, _ in validated:
        with errors.collect_error(), add_path_to_errors(sample.image_path):
            _check_conversion(sample, reference_metadata)
    counts = np.array(
        [label_counts for sample, label_counts in validated if id(sample) in training_ids]
    ).reshape(-1, 256)
    pixel_counts, image_counts = counts[:, : len(class_names)].sum(0), np.count_nonzero(counts, axis=0)
    present_classes = [name for name, count in zip(class_names, pixel_counts, strict=True) if count]
    if not splits.train:
        errors.append("dataset: no image is left for training; check train.txt, val.txt and test.txt")
    elif len(present_classes) < 2 and len(counts) == len(splits.train):
        subject = f"only {present_classes[0]!r} is" if present_classes else "nothing is"
        errors.append(f"dataset: {subject} labelled in the training images; label at least two classes")
    labelled_ids = {id(sample) for sample, label_counts in validated if label_counts[:UNLABELLED].any()}
    for name, split in splits.items()[1:]:
        if not errors and labelled_ids.isdisjoint(map(id, split.samples)):
            errors.append(f"dataset: nothing is labelled in the {name} images, so they cannot be scored")
    errors.raise_errors()
    # Cross-validation requires at least two classes that each occur in at least two images.
    cross_validated = len(splits.items()) == 1 and (image_counts[: len(class_names)] > 1).sum() > 1
    items_by_warning = {
        "These classes have no training labels, so they cannot be learnt": [
            name for name in class_names if name not in present_classes
        ],
        "These classes are labelled in only one image, so cross-validation cannot score them": [
            name
            for name, count in zip(class_names, image_counts, strict=False)
            if count == 1 and cross_validated
        ],
        "These images are blank": [sample.stem for sample, _ in validated if sample.image_stats.is_blank],
        "These masks have no labelled pixels": [
            sample.stem for sample, _ in validated if id(sample) not in labelled_ids
        ],
    }
    notes = [f"{warning}: {format_list(items)}." for warning, items in items_by_warning.items() if items]
    if splits.warn_on_empty_masks and (
        empty_stems := [
            sample.stem
            for sample, label_counts in validated
            if has_only_background(label_counts) and (sample.is_slice or not sample.window)
        ]
    ):
        notes.append(
            f"{len(empty_stems)} of {len(validated)} masks contain only {class_names[0]!r}, "
            f"and are used as ground truth: {format_list(empty_stems)}. "
            "If they were never annotated, exclude them with dataset.skip_empty=true."
        )
    if (labelled_fraction := pixel_counts.sum() / counts.sum()) < MIN_DENSE_COVERAGE:
        notes.append(
            f"{labelled_fraction:.1%} of the training pixels are labelled. Scores count only those pixels, "
            "and scribbles exclude class boundaries, so inspect the overlays too."
        )
    return DatasetSummary(
        tuple(
            ClassCount(name, float(pixel_counts[label] / pixel_counts.sum()), int(image_counts[label]))
            for label, name in enumerate(class_names)
        ),
        tuple(notes),
    )


def validate_samples(
    samples: Sequence[LabelledImage], errors: ErrorCollector
) -> list[tuple[LabelledImage, np.ndarray]]:
    """Validate `samples`, including that their channel counts are compatible with one model.

    Return each readable sample with its 256 label counts. Failures are appended to `errors`.
    """
    validated = errors.map_items(_validate_sample, samples, "Checking files")
    files_by_channel_count = defaultdict(list)
    for sample, _ in validated:
        # Greyscale and RGB images are compatible.
        channel_count = sample.image_stats.channel_count
        files_by_channel_count[3 if channel_count == 1 else channel_count].append(
            (sample.image_path, channel_count)
        )
    majority_group, *other_groups = sorted(files_by_channel_count.values(), key=len, reverse=True) or [[]]
    errors.extend(
        f"{path}: has {channel_count} channels, but {majority_group[0][0]} has {majority_group[0][1]}"
        for files in other_groups
        for path, channel_count in files
    )
    return validated


def _validate_sample(sample: LabelledImage) -> np.ndarray:
    height, width = sample.image_stats.size
    if min(height, width) < MIN_IMAGE_SIZE_PIXELS:
        raise InputError(
            f"{sample.image_path}: {width}×{height} is too small; "
            f"the minimum is {MIN_IMAGE_SIZE_PIXELS}×{MIN_IMAGE_SIZE_PIXELS}"
        )
    size, counts = sample.count_labels()
    sample.check_size(size, (height, width))
    return (
        np.bincount(sample.read_image_and_labels()[1].ravel(), minlength=256)
        if sample.image_stats.has_nodata
        else counts
    )


def _check_conversion(sample: LabelledImage, reference_metadata: ReferenceMetadata) -> None:
    """Check that `sample` can be converted to the units and pixel size of `reference_metadata`."""
    metadata = sample.image_stats.metadata
    compute_resampled_size(sample.image_stats.size, metadata.pixel_size, reference_metadata.pixel_size)
    reference_metadata.check_metadata(metadata)
