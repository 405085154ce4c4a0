"""The reference kernels in plain torch. They run on any device, and other backends are tested against them.

A box is (top, left, bottom, right) in cells, relative to the cell that it describes, with bottom and right
exclusive. The part of a box outside the image adds nothing to its count.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.boosting.kernels.backend import BIN_COUNT, LANE_COUNT, WordChannels, WordMaps
from jcas_torch.boosting.split import select_learner

__all__ = ["add_votes", "compute_bins", "compute_histograms", "select_learner"]

SUPPORTS_CUDA_GRAPH = False

MAX_CHUNK_ELEMENTS = 1 << 22
"""The maximum number of elements in a temporary tensor."""


def compute_bins(
    maps: WordMaps, channels: WordChannels, cells: Tensor, banks: Tensor, boxes: Tensor, thresholds: Tensor
) -> Tensor:
    """Count channels in `boxes` around `cells`, and return how many `thresholds` each count exceeds.

    Args:
        cells: n cell indices, grouped by image.
        banks: K×LANE_COUNT channel indices, each row of one kind.
        boxes: R×K×4, the boxes of each bank.
        thresholds: R×K×(BIN_COUNT − 1) ascending counts.

    Returns:
        R×K×n×LANE_COUNT bins, uint8.
    """
    bins = maps.words.new_empty(*boxes.shape[:2], len(cells), LANE_COUNT)
    image_indices, cell_counts = maps.image_indices[cells].unique_consecutive(return_counts=True)
    words, layout = maps.split_by_image(maps.words), maps.layout.tolist()
    bank_indices = torch.arange(len(banks), device=banks.device)[:, None]
    image_groups = zip(
        image_indices.tolist(),
        cells.split(cell_counts.tolist()),
        bins.split(cell_counts.tolist(), 2),
        strict=True,
    )
    for image_index, image_cells, image_bins in image_groups:
        integrals = _compute_integrals(words[image_index], channels, banks.flatten()).unflatten(
            0, banks.shape
        )
        counts = _compute_box_counts(
            integrals.movedim(1, -1), bank_indices, boxes, image_cells - layout[image_index][0]
        )
        image_bins.copy_(torch.searchsorted(thresholds.int(), counts.flatten(2)).view(image_bins.shape))
    return bins


def compute_histograms(bins: Tensor, values: Tensor, group_bounds: Tensor) -> Tensor:
    """Sum the samples' `values` by group, bin and feature.

    Args:
        bins: T×n×LANE_COUNT, uint8.
        values: D×n.
        group_bounds: G + 1 offsets; group g is the samples `group_bounds[g]:group_bounds[g + 1]`.

    Returns:
        G×D×BIN_COUNT×(T·LANE_COUNT) sums.
    """
    sums = values.new_zeros(len(group_bounds) - 1, len(bins) * LANE_COUNT * BIN_COUNT, len(values))
    bin_indices = torch.arange(BIN_COUNT, dtype=bins.dtype, device=bins.device)
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // sums.shape[1])
    for group_sums, start, stop in zip(
        sums, group_bounds[:-1].tolist(), group_bounds[1:].tolist(), strict=True
    ):
        for chunk_start in range(start, stop, chunk_size):
            chunk = slice(chunk_start, min(chunk_start + chunk_size, stop))
            one_hot = (bins[:, chunk].transpose(0, 1)[..., None] == bin_indices).flatten(1).to(values.dtype)
            group_sums.addmm_(one_hot.T, values[:, chunk].T)
    return sums.unflatten(1, (-1, BIN_COUNT)).transpose(1, 3)


def add_votes(
    scores: Tensor,
    maps: WordMaps,
    channels: WordChannels,
    features: Tensor,
    thresholds: Tensor,
    votes: Tensor,
    gates: Tensor,
) -> None:
    """Add each learner's gated votes to the cells where its count exceeds its threshold.

    Args:
        scores: L×cells, modified in place.
        features: R×5, each a channel and a box. Grouping them by channel is fastest.
        thresholds: R counts.
        votes: R×L.
        gates: images×R factors.
    """
    for words, image_scores, image_gates in zip(
        maps.split_by_image(maps.words), maps.split_by_image(scores), gates, strict=True
    ):
        cells = torch.arange(words[0].numel(), device=words.device)
        for chunk in torch.arange(len(features), device=words.device).split(
            max(1, MAX_CHUNK_ELEMENTS // len(cells))
        ):
            used_channels, integral_indices = features[chunk, 0].unique(return_inverse=True)
            counts = _compute_box_counts(
                _compute_integrals(words, channels, used_channels),
                integral_indices[:, None],
                features[chunk, 1:],
                cells,
            )
            above_threshold = (counts > thresholds[chunk, None]).to(scores.dtype)
            image_scores += ((votes[chunk] * image_gates[chunk, None]).T @ above_threshold).view(
                image_scores.shape
            )


def _compute_integrals(words: Tensor, channels: WordChannels, channel_indices: Tensor) -> Tensor:
    """Return the V×(h + 1)×(w + 1) integral images of the V channels in `channel_indices`."""
    is_member = channels.members[channel_indices[:, None, None], words[channels.kind[channel_indices]].long()]
    return F.pad(is_member.cumsum(1, dtype=torch.int32).cumsum(2, dtype=torch.int32), (1, 0, 1, 0))


def _compute_box_counts(integrals: Tensor, integral_indices: Tensor, boxes: Tensor, cells: Tensor) -> Tensor:
    height, width = integrals.shape[1] - 1, integrals.shape[2] - 1
    top, bottom = ((cells // width + boxes[..., edge, None]).clamp(0, height) for edge in (0, 2))
    left, right = ((cells % width + boxes[..., edge, None]).clamp(0, width) for edge in (1, 3))
    return (
        integrals[integral_indices, bottom, right]
        - integrals[integral_indices, top, right]
        - integrals[integral_indices, bottom, left]
        + integrals[integral_indices, top, left]
    )
