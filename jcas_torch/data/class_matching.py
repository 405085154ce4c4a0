"""Conversion of labels between two legends, and the combination of two sets of labels for one image."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, LabelReader
from jcas_torch.geometry import Window
from jcas_torch.io.legend import Legend


def match_classes(source: Legend, target: Legend) -> np.ndarray:
    """Return the lookup table from the labels of `source` to those of `target`.

    Classes match by name. Two that are unmatched and have the same value are one class that was renamed. Any
    other class of `source` becomes `UNLABELLED`.
    """
    labels_by_name = {name: label for label, name in enumerate(target.names)}
    unmatched_labels_by_value = {
        target.values[label]: label for name, label in labels_by_name.items() if name not in source.names
    }
    table = np.full(UNLABELLED + 1, UNLABELLED, np.uint8)
    for label, (name, value) in enumerate(zip(source.names, source.values, strict=True)):
        table[label] = labels_by_name.get(name, unmatched_labels_by_value.get(value, UNLABELLED))
    return table


def convert_labels(sample: LabelledImage, table: np.ndarray) -> LabelledImage:
    """Return `sample` with its labels mapped through the lookup `table`."""
    counts = sample.label_counts and (
        sample.label_counts[0],
        np.bincount(table, sample.label_counts[1], UNLABELLED + 1).astype(np.int64),
    )
    read_labels = partial(_read_converted_labels, sample.read_labels, table)
    return replace(sample, read_labels=read_labels, label_counts=counts)


def _read_converted_labels(
    read_labels: LabelReader, table: np.ndarray, size: ImageSize, window: Window | None = None
) -> np.ndarray:
    return table[read_labels(size, window)]


def overlay_samples(
    lower: Mapping[str, LabelledImage], upper: Mapping[str, LabelledImage]
) -> dict[str, LabelledImage]:
    """Return the samples of both mappings by stem. Where both label a pixel, `upper` takes precedence."""
    samples = {**lower, **upper}
    for stem in lower.keys() & upper.keys():
        layers = lower[stem], upper[stem]
        for layer in layers:
            # A large mask is only read by windows, which do not reveal its size.
            if layer.header.is_large and layer.label_counts:
                layer.check_size(layer.label_counts[0], layer.header.size)
        samples[stem] = replace(
            upper[stem],
            label_paths=lower[stem].label_paths + upper[stem].label_paths,
            read_labels=partial(_read_overlaid_labels, *layers),
            label_counts=None,
            supports_windows=all(layer.supports_windows for layer in layers),
            has_label_stack=all(layer.has_label_stack for layer in layers),
        )
    return dict(sorted(samples.items()))


def _read_overlaid_labels(
    lower: LabelledImage, upper: LabelledImage, size: ImageSize, window: Window | None = None
) -> np.ndarray:
    lower_labels, upper_labels = lower.read_labels(size, window), upper.read_labels(size, window)
    if not window:
        lower.check_size(lower_labels.shape, size)
        upper.check_size(upper_labels.shape, size)
    return np.where(upper_labels == UNLABELLED, lower_labels, upper_labels)
