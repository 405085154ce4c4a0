"""Selection of channels: the sets of visual words that rectangle features count.

The papers count single words. With about a hundred words each is rare in a small box, and a few images do not
contain all the words of a class, so counting sets of related words learns faster and generalises better.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.boosting.kernels.backend import WordChannels
from jcas_torch.features.visual_words.vocabulary import MAX_WORDS
from jcas_torch.unary.histograms import count_region_labels
from jcas_torch.unary.stypboost.word_image import WordImage

ChannelFamily = Literal["words", "balls", "half_spaces", "classes"]

CLASS_CHANNEL_FRACTIONS = (0.03, 0.07, 0.15, 0.3, 0.5)
"""A class has one channel per fraction, holding that fraction of the codebook: its most typical words."""

WORD_PSEUDOCOUNT = 20
"""Added to each word's cell count, so that a word seen once is not typical of any class."""

IMAGE_BATCH_SIZE = 32


def build_channels(
    families: Sequence[ChannelFamily],
    codebooks: Sequence[Tensor],
    images: Sequence[WordImage],
    num_classes: int,
    generator: torch.Generator,
) -> WordChannels:
    """Build the channels of `families` for each kind of word. `codebooks` has each kind's words×D centres."""
    members = []
    for kind, centres in enumerate(codebooks):
        centres, word_count, word_sets = centres.cpu(), len(centres), []
        if "words" in families:
            word_sets.append(torch.eye(word_count, dtype=torch.bool))
        if "balls" in families:
            word_sets.append(
                _mask_lowest_keys(torch.cdist(centres, centres), _sample_set_sizes(word_count, 1, generator))
            )
        if "half_spaces" in families:
            first_centres, second_centres = centres[
                torch.randint(word_count, (2, word_count), generator=generator)
            ]
            word_sets.append(
                _mask_lowest_keys(
                    (first_centres - second_centres) @ centres.T,
                    _sample_set_sizes(word_count, 0.5, generator),
                )
            )
        if "classes" in families:
            counts = _count_word_labels(images, kind, num_classes)[:, :word_count].cpu()
            word_sets += [
                _mask_lowest_keys(-counts / (counts.sum(0) + WORD_PSEUDOCOUNT), fraction * word_count)
                for fraction in CLASS_CHANNEL_FRACTIONS
            ]
        members.append(F.pad(torch.cat(word_sets).byte(), (0, MAX_WORDS - word_count)))
    kinds = torch.repeat_interleave(torch.tensor([len(rows) for rows in members]))
    return WordChannels(kinds.to(codebooks[0].device), torch.cat(members).to(codebooks[0].device))


def _mask_lowest_keys(keys: Tensor, count: Tensor | float) -> Tensor:
    """Return a mask of the `count` lowest `keys` of each row."""
    is_selected_rank = (torch.arange(keys.shape[1]) < count).expand(keys.shape)
    return torch.empty(keys.shape, dtype=torch.bool).scatter_(
        1, keys.argsort(dim=1, stable=True), is_selected_rank
    )


def _sample_set_sizes(word_count: int, skew: float, generator: torch.Generator) -> Tensor:
    """Sample set sizes from 2 to `word_count / 2`: log-uniform if `skew` is 1, and larger if it is lower."""
    return 2 * (word_count / 4) ** (torch.rand(word_count, 1, generator=generator) ** skew)


def _count_word_labels(images: Sequence[WordImage], kind: int, num_classes: int) -> Tensor:
    """Return the L×`MAX_WORDS` counts of cells with each label and each word of `kind`."""
    counts = images[0].labels.new_zeros(num_classes, MAX_WORDS, dtype=torch.long)
    for batch in batched(images, IMAGE_BATCH_SIZE):
        labels = torch.cat([image.labels.flatten() for image in batch])
        words = torch.cat([image.words[kind].flatten() for image in batch])
        counts += count_region_labels(words, labels, MAX_WORDS, num_classes).T
    return counts
