"""A short global image descriptor: quantiles of brightness, colour and texture."""

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.geometry import subsample_pixels
from jcas_torch.runtime.transfers import copy_to_device

OCTAVE_COUNT = 3
BLOCK_SIZE = 2**OCTAVE_COUNT
"""Each square block of this size yields one measurement, with texture at `OCTAVE_COUNT` scales."""

MAX_BLOCKS_PER_TILE = 4096
"""The approximate maximum number of blocks that are sampled from a tile."""

QUANTILE_LEVELS = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)

BRIGHTNESS_UNIT, COLOUR_UNIT, TEXTURE_UNIT = 0.15, 0.06, 0.4
"""Differences of equal weight: two are fractions of the intensity range, and one is in log contrast."""

CONTRAST_FLOOR = 0.002
"""Added to the contrast before the logarithm, so that lower contrasts are indistinguishable."""


def compute_appearance(features: ImageFeatures) -> Tensor:
    """Return the descriptor vector. A uniform difference of one `*_UNIT` gives a distance of 1."""
    blocks_by_tile = (_compute_block_statistics(crop.values) for _, crop in features.iter_tiles())
    blocks = torch.cat(
        [subsample_pixels(tile_blocks, MAX_BLOCKS_PER_TILE).flatten(1) for tile_blocks in blocks_by_tile], 1
    )
    return (
        blocks.quantile(copy_to_device(QUANTILE_LEVELS, blocks.device), dim=1).flatten()
        / len(QUANTILE_LEVELS) ** 0.5
    )


def get_appearance_descriptor_length(channel_count: int) -> int:
    """Return the length of the descriptor of an image with `channel_count` channels."""
    return len(QUANTILE_LEVELS) * (1 + channel_count + OCTAVE_COUNT)


def _compute_block_statistics(values: Tensor) -> Tensor:
    """Return the (1 + C + OCTAVE_COUNT)×h×w block statistics of C×H×W `values`."""
    # Only an image smaller than a block is padded. Otherwise incomplete blocks are discarded.
    bottom_padding, right_padding = (max(0, BLOCK_SIZE - length) for length in values.shape[1:])
    if bottom_padding or right_padding:
        values = F.pad(values, (0, right_padding, 0, bottom_padding), mode="replicate")
    row_count, column_count = (length // BLOCK_SIZE for length in values.shape[1:])
    values = values[:, : row_count * BLOCK_SIZE, : column_count * BLOCK_SIZE]

    def average_blocks(maps: Tensor) -> Tensor:
        return maps.unflatten(1, (row_count, -1)).mean(2).unflatten(2, (column_count, -1)).mean(3)

    grey, variances = values.mean(0, keepdim=True), []
    for _ in range(OCTAVE_COUNT):
        row_sums = grey[:, ::2] + grey[:, 1::2]
        downsampled = (row_sums[..., ::2] + row_sums[..., 1::2]) / 4
        variances.append(average_blocks(grey * grey) - average_blocks(downsampled * downsampled))
        grey = downsampled
    colours = (average_blocks(values) - grey) / len(values) ** 0.5
    textures = (torch.cat(variances).clamp(min=0).sqrt() + CONTRAST_FLOOR).log() / OCTAVE_COUNT**0.5
    return torch.cat([grey / BRIGHTNESS_UNIT, colours / COLOUR_UNIT, textures / TEXTURE_UNIT])
