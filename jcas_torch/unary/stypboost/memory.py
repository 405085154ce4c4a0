"""Subsampling of cells to bound the booster's memory, which holds a score per class and sample."""

from collections.abc import Sequence

import torch
from torch import Tensor

from jcas_torch.features.grid import MAX_TOTAL_CELLS
from jcas_torch.unary.histograms import count_labels
from jcas_torch.unary.stypboost.word_image import WordImage
from jcas_torch.utils.sampling import sample_by_class

BYTES_PER_CELL, BYTES_PER_SCORE = 64, 6
"""The booster's memory per cell, and per class of each cell (the score and the initial logit)."""

UNIFORM_SAMPLE_FRACTION = 0.1
"""The fraction of the sample that is divided equally among the classes, to preserve rare ones."""


def compute_max_cells(memory_limit_bytes: float, num_classes: int) -> float:
    """Return how many cells fit in `memory_limit_bytes`, up to a cap beyond which more only cost time."""
    return min(2 * MAX_TOTAL_CELLS, memory_limit_bytes / (BYTES_PER_CELL + BYTES_PER_SCORE * num_classes))


def compute_sampling_rates(images: Sequence[WordImage], num_classes: int, cell_count: float) -> Tensor:
    """Return each class's sampling rate, on the CPU, for a total of about `cell_count` cells."""
    counts = torch.stack([count_labels(image.labels, num_classes) for image in images]).sum(0).cpu().double()
    proportional_rate = (1 - UNIFORM_SAMPLE_FRACTION) * cell_count / counts.sum()
    return (proportional_rate + UNIFORM_SAMPLE_FRACTION * cell_count / num_classes / counts).clamp(max=1)


def sample_cells(image: WordImage, rates: Tensor, generator: torch.Generator) -> Tensor:
    """Sample labelled cells at the per-class `rates`, at least one per class; return sorted flat indices."""
    labels = image.labels.cpu()
    return sample_by_class(labels, rates * count_labels(labels, len(rates)), generator).to(
        image.labels.device
    )
