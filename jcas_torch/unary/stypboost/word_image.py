"""The booster's input representation of a labelled image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class WordImage(NamedTuple):
    """An image's visual words and labels on the grid of cells."""

    words: Tensor
    """kinds×h×w."""
    labels: Tensor
    """h×w."""
    style: int | None = None
    initial_logits: Tensor | None = None
    """L×h×w logits, on which the booster learns a residual."""


def concatenate_labels_and_logits(
    images: Sequence[WordImage], cell_indices: Sequence[Tensor] = ()
) -> tuple[Tensor, Tensor | None]:
    """Concatenate the labels of `images` to N values, and their initial logits, if any, to L×N.

    If `cell_indices` is given, include only those flat indices of each image.
    """
    full_slices: Sequence[Tensor | slice] = [slice(None)] * len(images)
    pairs = list(zip(images, cell_indices or full_slices, strict=True))
    labels = [image.labels.flatten()[indices] for image, indices in pairs]
    initial_logits = [
        image.initial_logits.flatten(1)[:, indices]
        for image, indices in pairs
        if image.initial_logits is not None
    ]
    return torch.cat(labels), torch.cat(initial_logits, 1) if initial_logits else None
