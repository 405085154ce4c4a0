"""Class weights, and importance resampling of the samples that a group of boosting rounds searches."""

import torch
from torch import Tensor

from jcas_torch.boosting.losses import BoostingLoss
from jcas_torch.constants import UNLABELLED
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.threads import parallel_for

BASELINE_MASS_FRACTION = 0.1
"""The sampling mass that ignores the errors, as a fraction of the mass that is proportional to them.

It bounds the importance weight of a low-error sample whose error later grows.
"""


def compute_class_weights(
    labels: Tensor, num_classes: int, balance: float, distributed: DistributedContext = SINGLE_PROCESS
) -> Tensor:
    """Return a weight for each label up to `UNLABELLED`, which like the absent classes has weight 0."""
    counts = distributed.sum_over_ranks(torch.bincount(labels, minlength=UNLABELLED + 1)).float()
    counts[num_classes:] = 0
    return torch.where(counts > 0, (counts / counts.max()) ** -balance, 0)


def compute_sample_errors(loss: BoostingLoss, scores: Tensor, labels: Tensor) -> Tensor:
    """Return the L1 norm of the gradient of `loss` for each of N samples, given L×N `scores`."""
    errors, chunk_size = scores.new_empty(len(labels)), 1 << (13 if scores.is_cpu else 22)

    def compute_chunk_errors(start: int, stop: int) -> None:
        for chunk in (slice(chunk_size * i, chunk_size * (i + 1)) for i in range(start, stop)):
            errors[chunk] = loss.negative_gradient(scores[:, chunk], labels[chunk]).abs_().sum(0)

    chunk_count = -(-len(labels) // chunk_size)
    if scores.is_cpu:
        parallel_for(compute_chunk_errors, chunk_count)
    else:
        compute_chunk_errors(0, chunk_count)
    return errors


def draw_samples(
    errors: Tensor,
    weights: Tensor,
    sample_count: int,
    generator: torch.Generator,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> tuple[Tensor, Tensor]:
    """Draw `sample_count` samples by systematic resampling, in proportion to `weights` times `errors`.

    Returns the sample indices, and their `weights` divided by their expected draw counts. All ranks share one
    sampling grid over their concatenated samples, so together they draw the same samples as one process.
    """
    mass = weights * errors
    total_mass, total_weight = distributed.sum_over_ranks(torch.stack([mass.sum(), weights.sum()]))
    mass += weights * (BASELINE_MASS_FRACTION * total_mass / total_weight + 1e-20)
    cumulative_mass = mass.cumsum(0, dtype=torch.float64)
    mass_by_rank = distributed.gather_values(cumulative_mass[-1].item())
    spacing, rank_offset = sum(mass_by_rank) / sample_count, sum(mass_by_rank[: distributed.rank])
    positions = (
        torch.arange(sample_count, dtype=torch.float64) + torch.rand((), generator=generator)
    ) * spacing - rank_offset
    positions = positions[(positions >= 0) & (positions < mass_by_rank[distributed.rank])]
    sample_indices = torch.searchsorted(
        cumulative_mass, positions.to(cumulative_mass.device), right=True
    ).clamp_(max=len(mass) - 1)
    return sample_indices, weights[sample_indices] * spacing / mass[sample_indices]
