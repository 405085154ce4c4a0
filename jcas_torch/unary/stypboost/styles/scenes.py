"""The scene classifier: boosting on visual-word counts in rectangles at absolute positions."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from jcas_torch.boosting.classifier import BoostedClassifier
from jcas_torch.features.visual_words.vocabulary import MAX_WORDS
from jcas_torch.serialization.module import ResizableModule
from jcas_torch.unary.histograms import compute_joint_histogram
from jcas_torch.utils.sampling import sample_by_class

BLOCKS_PER_AXIS = 4
"""Rectangles are unions of the blocks of a square grid with this many blocks along each image axis."""

CANDIDATE_FEATURE_COUNT = 4096
SCENE_BOOSTING_ROUNDS = 500

CROPS_PER_IMAGE = 3
"""Random crops of each image that augment the training set."""

MAX_IMAGES_PER_STYLE = 400
"""The maximum number of training images of one style, which bounds memory use."""


def compute_word_histograms(word_maps: Sequence[Tensor]) -> Tensor:
    """Return N×(kinds·256): the fraction of each word map's cells that has each visual word."""
    return torch.stack([_compute_block_histograms(words).sum(0) for words in word_maps])


def _compute_block_histograms(words: Tensor) -> Tensor:
    """Convert kinds×h×w `words` to blocks×(kinds·256) fractions of the image's cells."""
    kind_count, height, width = words.shape
    rows, columns, kind = (torch.arange(n, device=words.device) for n in (height, width, kind_count))
    block = (rows * BLOCKS_PER_AXIS // height)[:, None] * BLOCKS_PER_AXIS + columns * BLOCKS_PER_AXIS // width
    shape = BLOCKS_PER_AXIS**2 * kind_count, MAX_WORDS
    counts = compute_joint_histogram(block * kind_count + kind[:, None, None], words, shape)
    return counts.view(BLOCKS_PER_AXIS**2, -1) / (height * width)


class SceneClassifier(ResizableModule):
    """Predicts an image's style from single visual words, which outperform the unaries' word sets here."""

    def __init__(self) -> None:
        super().__init__()
        self.word: Tensor = nn.Buffer(torch.empty(0, dtype=torch.long))
        self.blocks: Tensor = nn.Buffer(torch.empty(0, dtype=torch.bool))
        # Many features separate tens of samples by chance. Shrinkage and feature subsampling reduce that.
        self.classifier = BoostedClassifier(
            rounds=SCENE_BOOSTING_ROUNDS, features=32, shrinkage=0.1, smoothing=0.05
        )

    def fit(self, word_maps: Sequence[Tensor], styles: Tensor, generator: torch.Generator) -> None:
        """Train on kinds×h×w `word_maps` and their zero-based style indices `styles`."""
        if (image_counts := styles.bincount()).max() > MAX_IMAGES_PER_STYLE:
            selected = sample_by_class(
                styles, image_counts.clamp(max=MAX_IMAGES_PER_STYLE), generator
            ).tolist()
            word_maps, styles = [word_maps[index] for index in selected], styles[selected]
        # Cubing biases the margins towards zero, which favours large rectangles, including the whole image.
        margins = (
            torch.rand(2, 2, CANDIDATE_FEATURE_COUNT, 1, generator=generator) ** 3 * BLOCKS_PER_AXIS
        ).long()
        start, block_indices = margins[0], torch.arange(BLOCKS_PER_AXIS)
        rows, columns = (block_indices >= start) & (
            block_indices <= torch.maximum(start, BLOCKS_PER_AXIS - 1 - margins[1])
        )
        self.blocks = (rows[:, :, None] & columns[:, None]).flatten(1).to(styles.device)
        used_words = compute_word_histograms(word_maps).sum(0).nonzero()[:, 0]
        self.word = used_words[
            torch.randint(len(used_words), (CANDIDATE_FEATURE_COUNT,), generator=generator)
        ]
        crops = [_sample_crop(words, generator) for _ in range(CROPS_PER_IMAGE) for words in word_maps]
        seed = int(torch.randint(1 << 31, (), generator=generator))
        self.classifier.fit(
            self._compute_features([*word_maps, *crops]), styles.repeat(1 + CROPS_PER_IMAGE), seed=seed
        )

    def forward(self, word_maps: Sequence[Tensor], style_count: int) -> Tensor:
        """Return the N×`style_count` scores H. A style absent from the training data scores −∞."""
        scores = self.classifier(self._compute_features(word_maps))
        return scores.new_full((len(word_maps), style_count), -torch.inf).index_copy_(
            1, self.classifier.classes, scores
        )

    def _compute_features(self, word_maps: Sequence[Tensor]) -> Tensor:
        return torch.stack(
            [(_compute_block_histograms(words)[:, self.word].T * self.blocks).sum(1) for words in word_maps]
        )


def _sample_crop(words: Tensor, generator: torch.Generator) -> Tensor:
    """Return a random crop that spans 40 % to 90 % of each axis of `words`."""
    for axis, (size_fraction, offset_fraction) in enumerate(
        torch.rand(2, 2, generator=generator).tolist(), 1
    ):
        length = math.ceil(words.shape[axis] * (0.4 + size_fraction / 2))
        words = words.narrow(axis, round(offset_fraction * (words.shape[axis] - length)), length)
    return words
