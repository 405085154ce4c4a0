"""TextonBoost's features: the number of cells of a channel in a box at an offset from the sample."""

from dataclasses import dataclass

import torch
from torch import Tensor

from jcas_torch.boosting.booster import CandidateFeatures
from jcas_torch.boosting.kernels.backend import (
    BIN_COUNT,
    LANE_COUNT,
    MAX_BOX_SIZE,
    KernelBackend,
    WordChannels,
    WordMaps,
)

BOXES_PER_BANK = 16
"""The number of boxes evaluated on each bank of channels, which amortises its integral images."""

MIN_BANK_COUNT = 8
"""The minimum number of banks per resample, if there are enough tiles, so that most word kinds occur."""


@dataclass
class RectangleSamples:
    """The cells of word maps as samples. A feature is a channel and a box."""

    maps: WordMaps
    channels: WordChannels
    kernels: KernelBackend
    max_box_size: float
    """The approximate maximum side length of a proposed box, in cells."""

    def __post_init__(self) -> None:
        self.style_rows = self.maps.image_indices

    def propose_candidates(
        self, sample_indices: Tensor, tile_count: int, generator: torch.Generator
    ) -> CandidateFeatures:
        bank_count = min(tile_count, max(-(-tile_count // BOXES_PER_BANK), MIN_BANK_COUNT))
        banks = self._sample_banks(bank_count, generator).to(sample_indices.device)
        # Successive tiles come from different banks, so each round evaluates several word kinds.
        boxes = sample_boxes(
            (bank_count, -(-tile_count // bank_count)), self.max_box_size, generator
        ).transpose(0, 1)
        boxes = boxes.contiguous().to(sample_indices.device)
        thresholds = compute_log_thresholds((boxes[..., 2:] - boxes[..., :2]).prod(-1))
        bins = self.kernels.compute_bins(self.maps, self.channels, sample_indices, banks, boxes, thresholds)
        shape = *boxes.shape[:2], LANE_COUNT, -1
        features = torch.cat([banks[..., None].expand(shape), boxes[:, :, None].expand(shape)], -1)
        tensors = bins, features, thresholds[:, :, None].float().expand(shape)
        return CandidateFeatures(*(tensor.flatten(0, 1)[:tile_count] for tensor in tensors))

    def add_votes(
        self, scores: Tensor, features: Tensor, thresholds: Tensor, votes: Tensor, gates: Tensor
    ) -> None:
        order = features[:, 0].argsort(stable=True)
        learners = features[order], thresholds[order], votes[order], gates[:, order]
        self.kernels.add_votes(scores, self.maps, self.channels, *learners)

    def _sample_banks(self, bank_count: int, generator: torch.Generator) -> Tensor:
        """Return `bank_count`×LANE_COUNT channel indices, each row of one word kind.

        Kinds are sampled in proportion to their number of channels.
        """
        channel_kinds = self.channels.kind.cpu()
        positions = (torch.arange(bank_count) + torch.rand((), generator=generator)) * (
            len(channel_kinds) / bank_count
        )
        bank_kinds = channel_kinds[positions.long().clamp(max=len(channel_kinds) - 1)][
            torch.randperm(bank_count, generator=generator)
        ]
        return (
            (
                torch.rand(bank_count, len(channel_kinds), generator=generator)
                + (channel_kinds == bank_kinds[:, None])
            )
            .topk(LANE_COUNT)
            .indices
        )


def sample_boxes(shape: tuple[int, ...], max_box_size: float, generator: torch.Generator) -> Tensor:
    """Return `shape`×4 boxes of log-uniform size up to about `max_box_size` cells.

    A box's offset from the sample is of the same order as its size.
    """
    scale = max_box_size ** torch.rand(*shape, 1, generator=generator)
    sizes = (scale * 2 ** (1 - 3 * torch.rand(*shape, 2, generator=generator))).round().clamp(1, MAX_BOX_SIZE)
    centre = scale * torch.randn(*shape, 2, generator=generator) * torch.rand(*shape, 1, generator=generator)
    corner = (centre + 0.5 - sizes / 2).round()
    return torch.cat([corner, corner + sizes], -1).long()


def compute_log_thresholds(areas: Tensor) -> Tensor:
    """Return …×(BIN_COUNT − 1) distinct counts, log-spaced from 0 to just below each of `areas`."""
    steps = torch.arange(BIN_COUNT - 1, device=areas.device)
    return torch.maximum((areas[..., None] ** (steps / (BIN_COUNT - 1.3))).long() - 1, steps)
