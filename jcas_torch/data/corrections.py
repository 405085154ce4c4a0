"""The masks that the user corrected in an output directory of infer.py, as additional training samples."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.class_matching import convert_labels, match_classes
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, LabelReader
from jcas_torch.data.masks.alignment import align_mask_to_image
from jcas_torch.data.masks.reader import MaskSource
from jcas_torch.data.results.mask_file import read_mask_labels
from jcas_torch.data.results.reader import StoredResult, read_results
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import read_header
from jcas_torch.utils.filesystem import (
    StrPath,
    compute_digest,
    format_list,
    get_container_path,
    remove_suffix,
    wrap_read_errors,
)


def read_corrections(
    output_directory: StrPath, images: Mapping[str, Path], legend: Legend, notes: list[str]
) -> dict[str, LabelledImage]:
    """Return a sample with the labels of `legend` for each corrected mask in `output_directory`, by stem.

    A sample whose image is one of the dataset's `images`, or a copy of one, has the stem of that image.
    """
    results = [result for result in read_results(output_directory).results if result.is_corrected]
    errors, samples = ErrorCollector(), dict[str, LabelledImage]()
    stems_by_file_size, get_digest = defaultdict(list), cache(compute_digest)
    for stem, path in images.items() if results else ():
        stems_by_file_size[_get_file_size(path)].append(stem)
    for result, sample in errors.map_items(partial(_make_sample, legend), results, "Reading corrections"):
        candidate_stems = stems_by_file_size[_get_file_size(result.image_path)]
        if stems := [
            stem for stem in candidate_stems if get_digest(images[stem]) == get_digest(result.image_path)
        ]:
            # Among identical files, the one that was segmented takes precedence.
            stem = min(stems, key=lambda stem: images[stem].resolve() != result.image_path.resolve())
            sample = replace(sample, stem=stem, image_path=images[stem])
        elif sample.stem in images or sample.stem in samples:
            sample = replace(sample, stem=f"{result.image_name} (corrected)")
        if (other_sample := samples.setdefault(sample.stem, sample)) is not sample:
            errors.append(
                f"{result.mask_path}: its image is identical to that of {other_sample.label_paths[0]}, which "
                "is corrected too; delete one of these masks"
            )
    errors.raise_errors()
    for mask_legend in dict.fromkeys(map(_get_mask_legend, results)):
        notes += _describe_unmatched_classes(mask_legend, legend)
    return samples


def _get_mask_legend(result: StoredResult) -> Legend:
    return result.record.mask_legend or result.legend


def _make_sample(legend: Legend, result: StoredResult) -> LabelledImage:
    result.check_image()
    table = match_classes(mask_legend := _get_mask_legend(result), legend)
    if (table == UNLABELLED).all():
        raise InputError(
            f"{result.mask_path}: has the classes {format_list(mask_legend.names)}, but the dataset has "
            f"{format_list(legend.names)}; set dataset.corrections to the output of a model of this dataset"
        )
    source = MaskSource(result.mask_path).resolve_slices(read_header(result.image_path).stack)
    read_labels: LabelReader = partial(_read_labels, source, mask_legend)
    sample = LabelledImage(
        remove_suffix(PurePosixPath(result.image_name)).as_posix(),
        result.image_path,
        (result.mask_path,),
        read_labels,
        style=result.record.recipe.style,
        supports_windows=True,
    )
    mask_size = read_header(result.mask_path).size
    if sample.header.is_large:  # Any other mask is checked when it is decoded.
        sample.check_size(mask_size, sample.header.size)
    return convert_labels(align_mask_to_image(sample, source, mask_size), table)


def _read_labels(
    source: MaskSource, legend: Legend, _: ImageSize, window: Window | None = None
) -> np.ndarray:
    return read_mask_labels(source, legend, window)


def _get_file_size(path: Path) -> int | None:
    """Return the size of the file that contains the image, or None for a directory such as a Zarr store."""
    with wrap_read_errors(path):
        container_path = get_container_path(path)
        return None if container_path.is_dir() else container_path.stat().st_size


def _describe_unmatched_classes(mask_legend: Legend, legend: Legend) -> list[str]:
    labels = match_classes(mask_legend, legend)
    return [
        f"The dataset has no class {name!r}, so in the corrected masks it is "
        + ("unlabelled." if label == UNLABELLED else f"read as {legend.names[label]!r}, which has its value.")
        for name, label in zip(mask_legend.names, labels.tolist(), strict=False)
        if name not in legend.names
    ]
