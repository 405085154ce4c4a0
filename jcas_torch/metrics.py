"""Segmentation metrics, computed from one confusion matrix over all labelled pixels."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED

CHUNK_PIXELS = 1 << 22
"""The number of pixels counted at a time, which bounds memory use."""

STANDARD_ERROR_MARGIN = 0.5
"""The default number of standard errors by which a more complex model must outperform a simpler one."""


def confusion(truth: Tensor, predicted: Tensor, num_classes: int) -> Tensor:
    """Count pixels by true class (rows) and predicted class (columns). Matrices of several images add.

    Pixels that are `UNLABELLED` in `truth` or in `predicted` (as no-data pixels are) are not counted.
    """
    counts = torch.zeros(num_classes**2 + 1, dtype=torch.long)
    for true_chunk, predicted_chunk in zip(
        truth.flatten().split(CHUNK_PIXELS), predicted.flatten().split(CHUNK_PIXELS), strict=True
    ):
        predicted_chunk = predicted_chunk.to(true_chunk.device)
        unlabelled = (true_chunk == UNLABELLED) | (predicted_chunk == UNLABELLED)
        bin_indices = torch.where(
            unlabelled, num_classes**2, true_chunk.long() * num_classes + predicted_chunk
        )
        counts += torch.bincount(bin_indices, minlength=len(counts)).cpu()
    return counts[:-1].view(num_classes, num_classes)


def compute_iou(matrix: Tensor) -> Tensor:
    """Compute the per-class intersection over union in percent; NaN for a class whose union is empty."""
    true_positives = matrix.diagonal(dim1=-2, dim2=-1).double()
    return 100 * true_positives / (matrix.sum(-2) + matrix.sum(-1) - true_positives)


def compute_precision(matrix: Tensor) -> Tensor:
    """Compute the per-class precision in percent; NaN for a class that is never predicted."""
    return 100 * matrix.diag().double() / matrix.sum(0)


def compute_recall(matrix: Tensor) -> Tensor:
    """Compute the per-class recall in percent; NaN for a class that is absent from the ground truth."""
    return compute_precision(matrix.T)


class RelativeError(NamedTuple):
    """The signed error of a class's predicted area or object count, in percent of the true one."""

    total: float
    """The error of the sum over all images."""
    lowest: float
    highest: float
    """The range over the single images whose ground truth has the class."""


def compute_relative_errors(true_values: Tensor, predicted_values: Tensor) -> dict[int, RelativeError]:
    """Compute the error of each label that occurs in the images×L `true_values`."""
    total_errors = 100 * (predicted_values.sum(0).double() / true_values.sum(0) - 1)
    image_errors = 100 * (predicted_values.double() / true_values - 1)
    return {
        label: RelativeError(
            total_errors[label].item(), *map(float, image_errors[true_values[:, label] > 0, label].aminmax())
        )
        for label in true_values.any(0).nonzero()[:, 0].tolist()
    }


def compute_area_errors(matrices: Tensor) -> dict[int, RelativeError]:
    """Compute the area error of each label in the ground truth of the images×L×L confusion `matrices`."""
    return compute_relative_errors(matrices.sum(2), matrices.sum(1))


def mean_iou(matrix: Tensor) -> float:
    """Compute the mean IoU in percent, over the classes that occur in the ground truth or the prediction."""
    return compute_iou(matrix).nanmean().item()


def compute_present_class_miou(matrices: Tensor) -> Tensor:
    """Compute the mean IoU of …×L×L `matrices`, over the classes in the ground truth only.

    On few images, one false positive of an absent class changes `mean_iou` sharply.
    """
    return compute_iou(matrices).nan_to_num().sum(-1) / (matrices.sum(-1) > 0).sum(-1).clamp(min=1)


def compute_accuracy(matrix: Tensor) -> float:
    """Compute the percentage of labelled pixels that are classified correctly."""
    return (100 * matrix.trace().double() / matrix.sum()).item()


def compute_scores(
    matrix: Tensor, classes: Sequence[str], unscored_labels: Collection[int] = ()
) -> dict[str, Any]:
    """Return the accuracy, mean IoU and per-class IoU: the entry of one stage in metrics.json.

    The classes in `unscored_labels` have no IoU, and are listed under "not_scored".
    """
    ious = compute_iou(matrix)
    ious[list(unscored_labels)] = torch.nan
    scores = {
        "accuracy": compute_accuracy(matrix),
        "miou": ious.nanmean().item(),
        "iou": {name: iou.item() for name, iou in zip(classes, ious, strict=True) if not iou.isnan()},
    }
    return scores | ({"not_scored": [classes[label] for label in unscored_labels]} if unscored_labels else {})


def compute_gain_lower_bound(
    new_matrices: np.ndarray, old_matrices: np.ndarray, margin: float = STANDARD_ERROR_MARGIN
) -> float:
    """Compute the mIoU gain from `old_matrices` to `new_matrices`, minus `margin` standard errors.

    Both are N×L×L stacks of per-image confusion matrices. The standard error is the jackknife estimate,
    so a gain that is due to one image is heavily discounted.
    """
    matrices = torch.from_numpy(np.stack([old_matrices, new_matrices]))
    totals = matrices.sum(1, keepdim=True)
    gain = compute_present_class_miou(totals).diff(dim=0).item()
    if len(new_matrices) == 1:
        return gain
    leave_one_out_gains = compute_present_class_miou(totals - matrices).diff(dim=0)
    return gain - margin * ((len(new_matrices) - 1) * leave_one_out_gains.var(correction=0)).sqrt().item()
