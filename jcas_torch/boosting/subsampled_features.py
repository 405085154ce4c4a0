"""A subsample of the cells of word maps, for when the scores of all cells exceed the memory limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import torch
from torch import Tensor

from jcas_torch.boosting.booster import CandidateFeatures
from jcas_torch.boosting.kernels.backend import WordMaps
from jcas_torch.boosting.rectangle_features import RectangleSamples


@dataclass
class SparseRectangleSamples:
    """A subset of the cells of `dense`. Box counts still use the full word maps."""

    dense: RectangleSamples
    cells: Tensor
    """The ascending indices of the selected cells in `dense`."""
    max_batch_cells: int
    """The approximate maximum number of cells that `add_votes` scores at a time."""

    def __post_init__(self) -> None:
        self.kernels, self.style_rows = self.dense.kernels, self.dense.style_rows[self.cells]

    @classmethod
    def from_cell_indices(
        cls, dense: RectangleSamples, cell_indices: Sequence[Tensor], max_batch_cells: int
    ) -> Self:
        """Build from `cell_indices`, which holds each image's selected cells, relative to its first cell."""
        cell_offsets = dense.maps.layout[:, 0]
        return cls(
            dense,
            torch.cat([offset + indices for offset, indices in zip(cell_offsets, cell_indices, strict=True)]),
            max_batch_cells,
        )

    def propose_candidates(
        self, sample_indices: Tensor, tile_count: int, generator: torch.Generator
    ) -> CandidateFeatures:
        return self.dense.propose_candidates(self.cells[sample_indices], tile_count, generator)

    def add_votes(
        self, scores: Tensor, features: Tensor, thresholds: Tensor, votes: Tensor, gates: Tensor
    ) -> None:
        """Add `votes` in batches of images, because the kernels score whole images."""
        dense = self.dense
        words, cell_offsets = dense.maps.split_by_image(dense.maps.words), dense.maps.layout[:, 0].tolist()
        for _, image_group in groupby(
            range(len(words)), key=lambda image_index: cell_offsets[image_index] // self.max_batch_cells
        ):
            image_indices = list(image_group)
            start, stop = image_indices[0], image_indices[-1] + 1
            batch = RectangleSamples(
                WordMaps.from_maps(words[start:stop]), dense.channels, self.kernels, dense.max_box_size
            )
            batch_scores = scores.new_zeros(len(scores), len(batch.style_rows))
            batch.add_votes(batch_scores, features, thresholds, votes, gates[start:stop])
            sample_slice = slice(
                *torch.searchsorted(self.style_rows, self.style_rows.new_tensor([start, stop])).tolist()
            )
            scores[:, sample_slice] += batch_scores[:, self.cells[sample_slice] - cell_offsets[start]]
