"""Graz-02 with INRIA's annotations (Opelt and Pinz; Marszałek and Schmid): bikes, cars and people."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from jcas_torch.data.benchmarks.download import ensure_local_copy, find_nested_path
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.data.discovery import index_images, read_split_lists
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, check_annotation_size
from jcas_torch.errors import InputError
from jcas_torch.io.image import decode_raster
from jcas_torch.io.legend import Legend
from jcas_torch.utils.filesystem import StrPath

URL_TEMPLATE = "https://lear.inrialpes.fr/people/marszalek/data/ig02/ig02-v1.0-{}.zip"
ARCHIVE_CHECKSUMS = {
    URL_TEMPLATE.format("bikes"): "md5:13266fdf968176fa3aebdd439184254f",
    URL_TEMPLATE.format("cars"): "md5:34de933832755ee009c6f0e9d9c6426e",
    URL_TEMPLATE.format("people"): "md5:f80d8d21f018197979c72b977986fd2f",
}
CLASS_NAMES = {"bikes": "bike", "cars": "car", "people": "person"}
VISIBLE_COLOUR = (255, 0, 0)
"""The colour of an object's visible pixels. Occluded pixels, which are green, count as background."""


def load(
    root: StrPath | None = None, archives: Mapping[str, str | None] = ARCHIVE_CHECKSUMS
) -> DatasetSplits:
    """Load Graz-02 with a background class and one class for each category that is present.

    Without a `root`, `archives` (URL: checksum) are downloaded to the cache.
    """
    directory = ensure_local_copy("graz02", root, archives)
    category_roots = {
        name: path.parent
        for name in CLASS_NAMES
        if (path := find_nested_path(directory, f"{name}_train.txt"))
    }
    if not category_roots:
        raise InputError(
            f"dataset.root: {directory} contains no bikes_train.txt, cars_train.txt or people_train.txt"
        )
    samples, errors = defaultdict(list), ErrorCollector()
    for label, (category, category_root) in enumerate(category_roots.items(), 1):
        images, object_masks = {}, defaultdict(list)
        for name, path in index_images(category_root / category, errors).items():
            stem, _, role = name.partition(".")
            if role == "image":
                images[stem] = path
            elif role.startswith("mask."):
                object_masks[stem].append(path)
        split_lists = {split: category_root / f"{category}_{split}.txt" for split in ("train", "test")}
        for split, stems in read_split_lists(split_lists, images, errors).items():
            for stem in stems:
                masks = tuple(object_masks[stem])
                samples[split].append(
                    LabelledImage(stem, images[stem], masks, partial(_merge_object_masks, masks, label))
                )
    errors.raise_errors()
    note = (
        f"Only {' and '.join(category_roots)} were found in {directory}, "
        "so scores do not cover all of Graz-02."
    )
    legend = Legend.from_classes(["background", *(CLASS_NAMES[category] for category in category_roots)])
    return DatasetSplits.from_samples(
        samples, legend, [note] if len(category_roots) < len(CLASS_NAMES) else []
    )


def _merge_object_masks(mask_paths: tuple[Path, ...], label: int, size: ImageSize) -> np.ndarray:
    """Merge the per-object files `mask_paths` into one mask of `size`, with `label` on visible pixels."""
    labels = np.zeros(size, np.uint8)
    for path in mask_paths:
        raster = decode_raster(path)
        check_annotation_size(path, raster.pixels.shape[:2], size)
        if raster.palette is None:
            labels[(raster.pixels == VISIBLE_COLOUR).all(-1)] = label
        else:
            for index in np.flatnonzero((raster.palette == VISIBLE_COLOUR).all(-1)).tolist():
                labels[raster.pixels[..., 0] == index] = label
    return labels
