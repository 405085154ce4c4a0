"""The columns of a matrix as features for boosting."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from jcas_torch.boosting.booster import CandidateFeatures
from jcas_torch.boosting.kernels.backend import BIN_COUNT, LANE_COUNT, KernelBackend

MAX_CHUNK_ELEMENTS = 1 << 22
"""The maximum number of elements in a temporary tensor."""


@dataclass
class MatrixSamples:
    """The rows of an N×F matrix as samples. A feature is a column, and its thresholds are quantiles."""

    values: Tensor
    style_rows: Tensor
    kernels: KernelBackend

    def propose_candidates(
        self, sample_indices: Tensor, tile_count: int, generator: torch.Generator
    ) -> CandidateFeatures:
        column_count = self.values.shape[1]
        # Concatenate permutations, so that each round evaluates every column of a narrow matrix.
        permutations = torch.rand(
            -(-tile_count * LANE_COUNT // column_count), column_count, generator=generator
        ).argsort(1)
        columns = (
            permutations.flatten()[: tile_count * LANE_COUNT]
            .view(tile_count, LANE_COUNT)
            .to(sample_indices.device)
        )
        thresholds, bins = self._thresholds_and_bins
        return CandidateFeatures(
            bins[:, sample_indices][columns].mT.contiguous(), columns[..., None], thresholds[columns]
        )

    def add_votes(
        self, scores: Tensor, features: Tensor, thresholds: Tensor, votes: Tensor, gates: Tensor
    ) -> None:
        chunk_rows = max(1, MAX_CHUNK_ELEMENTS // len(features))
        chunks = scores.split(chunk_rows, 1), self.values.split(chunk_rows), self.style_rows.split(chunk_rows)
        for chunk_scores, values, style_rows in zip(*chunks, strict=True):
            chunk_scores += votes.T @ ((values[:, features[:, 0]] > thresholds) * gates[style_rows]).T

    @cached_property
    def _thresholds_and_bins(self) -> tuple[Tensor, Tensor]:
        """F×(BIN_COUNT − 1) thresholds, midway from each quantile to the next greater value, and F×N bins."""
        columns = self.values.T.contiguous()
        sorted_values, sample_count = columns.sort(1).values, columns.shape[1]
        quantiles = sorted_values[:, (torch.arange(1, BIN_COUNT) * sample_count - 1) // BIN_COUNT]
        next_values = sorted_values.gather(
            1, torch.searchsorted(sorted_values, quantiles, right=True).clamp(max=sample_count - 1)
        )
        thresholds = quantiles / 2 + next_values / 2
        return thresholds, torch.searchsorted(thresholds, columns, out_int32=True).byte()
