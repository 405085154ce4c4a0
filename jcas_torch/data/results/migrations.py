"""Recovery of the legend of an output directory whose manifest, from an earlier release, has none."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jcas_torch.data.class_table import parse_csv_records
from jcas_torch.data.masks.reader import decode_mask, list_read_windows
from jcas_torch.data.results.manifest import SUMMARY_FILE, Manifest, ManifestRecord, normalize_filename
from jcas_torch.errors import InputError
from jcas_torch.io.legend import Legend
from jcas_torch.utils.filesystem import read_lines


def recover_legend(manifest: Manifest, records: Sequence[ManifestRecord]) -> Legend:
    """Return the legend of the classes that were predicted in at least one of `records`.

    A label's pixel count in its record identifies its name in summary.csv and its value in the mask.
    """
    labels = sorted({label for record in records for label in record.summary.pixels})
    names, values = _recover_names(manifest.root / SUMMARY_FILE, records), _recover_values(manifest, records)
    if not labels or not names.keys() & values.keys() >= set(labels):
        raise InputError(
            f"{manifest.root}: an earlier release wrote it without the list of classes; run infer.py again "
            "with the same checkpoint, input and output, which adds the list and keeps the masks"
        )
    mask_path = manifest.root / records[0].mask_name
    palette = decode_mask(mask_path, list_read_windows(mask_path)[0]).palette
    has_palette = palette is not None and len(palette) > max(values.values())
    return Legend(
        names=tuple(names[label] for label in labels),
        values=tuple(values[label] for label in labels),
        palette=palette[[values[label] for label in labels]].tolist() if has_palette else None,  # type: ignore[index]
    )


def _recover_names(summary_path: Path, records: Sequence[ManifestRecord]) -> dict[int, str]:
    columns = {name: [name] for name in ("image", "class", "pixels")}
    lines = read_lines(summary_path) if summary_path.exists() else []
    names_by_key = defaultdict(list)
    for row in parse_csv_records(summary_path, lines, columns, [set(columns)], lambda _: False) or ():
        key = normalize_filename(_unescape_formula(row["image"])), row["pixels"]
        names_by_key[key].append(_unescape_formula(row["class"]))
    return {
        label: names.pop(0)
        for record in records
        for label, pixel_count in record.summary.pixels.items()
        if (names := names_by_key[normalize_filename(record.summary.image), str(pixel_count)])
    }


def _unescape_formula(cell: str) -> str:
    return re.sub(r"^'(?=\s*[=+@-])", "", cell)


def _recover_values(manifest: Manifest, records: Sequence[ManifestRecord]) -> dict[int, int]:
    values: dict[int, int] = {}
    corrected_records = []
    for record in records:
        if values.keys() >= record.summary.pixels.keys():
            continue
        if manifest.is_user_file(record.mask_name):
            corrected_records.append(record)
            continue
        value_counts = _count_values(manifest.root / record.mask_name)
        for label, pixel_count in sorted(record.summary.pixels.items()):
            candidates = {value for value, count in value_counts.items() if count == pixel_count}
            if label not in values and (candidates := candidates - set(values.values())):
                values[label] = min(candidates)
    # A corrected mask has other pixel counts, so its remaining values are assigned in ascending order.
    for record in corrected_records:
        other_labels = sorted(record.summary.pixels.keys() - values.keys())
        other_values = sorted(_count_values(manifest.root / record.mask_name).keys() - values.values())
        if len(other_labels) == len(other_values):
            values |= zip(other_labels, other_values, strict=True)
    return values


def _count_values(mask_path: Path) -> Counter[int]:
    counts = Counter[int]()
    for window in list_read_windows(mask_path):
        raster = decode_mask(mask_path, window)
        if raster.pixels.shape[2] == 1:
            pixels = raster.pixels if raster.missing_mask is None else raster.pixels[~raster.missing_mask]
            values, value_counts = np.unique(pixels, return_counts=True)
            counts.update(dict(zip(map(int, values), value_counts.tolist(), strict=True)))
    return counts
