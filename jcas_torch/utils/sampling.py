"""Class-stratified random sampling without replacement."""

import numpy as np
import torch
from torch import Tensor


def sample_by_class(
    labels: Tensor, max_counts: Tensor, generator: torch.Generator, weights: Tensor | None = None
) -> Tensor:
    """Return the sorted flat indices, on the CPU, of up to `max_counts[c]` of the `labels` that equal c.

    `max_counts` is rounded up. A label beyond its length, such as `UNLABELLED`, is never sampled. Within a
    class, items are sampled uniformly, or in proportion to positive flat `weights`.
    """
    # NumPy sorts int16 in linear time, and samples a few of many items without permuting them all.
    rng = np.random.default_rng(int(torch.randint(1 << 31, (), generator=generator)))
    labels = labels.flatten().cpu()
    class_stops = labels.bincount(minlength=len(max_counts)).cumsum(0)[: len(max_counts)].tolist()
    indices_by_class = np.split(labels.short().numpy().argsort(kind="stable"), class_stops)
    sampled = []
    for indices, count in zip(indices_by_class[:-1], max_counts.ceil().tolist(), strict=True):
        if count < len(indices):
            class_weights = None if weights is None else weights.double().numpy()[indices]
            probabilities = None if class_weights is None else class_weights / class_weights.sum()
            indices = rng.choice(indices, int(count), replace=False, p=probabilities, shuffle=False)
        sampled.append(indices)
    return torch.from_numpy(np.sort(np.concatenate(sampled)))
