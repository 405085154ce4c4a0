"""Histograms of label maps, alone and jointly with another index map."""

from torch import Tensor


def count_labels(labels: Tensor, num_classes: int) -> Tensor:
    """Return the number of `labels` of each class. `UNLABELLED` is not counted."""
    return labels.flatten().bincount(minlength=num_classes)[:num_classes]


def compute_joint_histogram(
    rows: Tensor, columns: Tensor, shape: tuple[int, int], weights: Tensor | None = None
) -> Tensor:
    """Count each (row, column) pair of the broadcast `rows` and `columns`, or sum its flat `weights`."""
    bin_indices = rows.int() * shape[1] + columns
    return bin_indices.flatten().bincount(weights, minlength=shape[0] * shape[1]).view(shape)


def count_region_labels(region_ids: Tensor, mask: Tensor, region_count: int, num_classes: int) -> Tensor:
    """Return the `region_count`×L counts of the labelled pixels of `mask`, by their `region_ids`."""
    shape = region_count, num_classes + 1
    return compute_joint_histogram(region_ids, mask.clamp(max=num_classes), shape)[:, :-1]
