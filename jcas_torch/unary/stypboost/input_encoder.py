"""Encoding of an image as the booster's input: visual words and optional initial logits."""

import torch
from torch import Tensor, nn

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.visual_words.codebook import Codebook
from jcas_torch.features.visual_words.vocabulary import WordMap
from jcas_torch.geometry import Window
from jcas_torch.io.limits import is_mosaic
from jcas_torch.unary.base import Unary
from jcas_torch.unary.stypboost.windows import WindowScorer
from jcas_torch.unary.stypboost.word_image import WordImage

POSTERIOR_CODEBOOK_SIZE = 64
CODEBOOK_IMAGE_COUNT, CODEBOOK_CELL_COUNT = 48, 10_000


class BoostingInputEncoder(nn.Module):
    """A `base_unary` adds two kinds of visual word: the backbone's, and its quantised class posteriors.

    The `start` attribute holds that unary, and `beliefs` the codebook of its posteriors.
    """

    def __init__(self, base_unary: Unary | None = None, codebook: Codebook | None = None) -> None:
        super().__init__()
        self.start = base_unary
        self.beliefs = codebook or (Codebook(POSTERIOR_CODEBOOK_SIZE) if base_unary else None)

    @property
    def extra_kind_count(self) -> int:
        return 2 if self.start else 0

    def fit(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> dict[TrainingExample, "BoostingInputEncoder"]:
        """Fit the base unary. Return an encoder for each example, whose base unary was not trained on it."""
        if not (self.start and self.beliefs):
            return dict.fromkeys(examples, self)
        out_of_fold = self.start.fit_with_cross_validation(examples, generator)
        examples.ranks.broadcast_state(self.start)

        def compute_posteriors(example: TrainingExample) -> list[Tensor]:
            labels = example.features["words"].grid.downsample_labels(example.mask)
            posteriors = _compute_soft_posteriors(example.features.get_feature(self._compute_initial_logits))
            return [posteriors[labels != UNLABELLED]]

        (posteriors,) = examples.training.sample_vectors(
            compute_posteriors, CODEBOOK_IMAGE_COUNT, CODEBOOK_CELL_COUNT, generator
        )
        self.beliefs.fit(posteriors, generator)
        examples.ranks.broadcast_state(self.beliefs)
        encoders = {
            base_unary: BoostingInputEncoder(base_unary, self.beliefs)
            for base_unary in out_of_fold.models.values()
        }
        return {
            example: encoders.get(out_of_fold.models.get(example, self.start), self) for example in examples
        }

    def get_centres(self, features: ImageFeatures) -> list[Tensor]:
        """Return the words×D codebook centres of each kind of visual word."""
        extra_centres = [features["patches"].centres, self.beliefs.centres] if self.beliefs else []
        return [*features["words"].centres.values(), *extra_centres]

    def encode_example(self, example: TrainingExample) -> WordImage:
        features = example.features
        words = self._compute_words(features)
        labels = features["words"].grid.downsample_labels(example.mask).to(words)
        return WordImage(
            words, labels, features.style, self.get_initial_logits(features, Window.from_size(labels.shape))
        )

    def build_scorer(self, features: ImageFeatures) -> WindowScorer:
        """Build the window scorer of a whole image."""
        word_map: WordMap = features["words"]
        scene_pixel_count = word_map.typical_shape[0] * word_map.typical_shape[1] * word_map.grid.stride**2
        return WindowScorer(
            self._compute_words(features),
            word_map.typical_shape if is_mosaic(features.size, scene_pixel_count) else None,
        )

    def get_initial_logits(self, features: ImageFeatures, cell_window: Window) -> Tensor | None:
        """Return the L×h×w initial logits of `cell_window`, or None if there is no base unary."""
        if not self.start:
            return None
        pixel_window = cell_window.scale_up(features["words"].grid.stride)
        return features.crop_window(pixel_window).get_feature(self._compute_initial_logits)

    def _compute_initial_logits(self, features: ImageFeatures) -> Tensor:
        assert self.start
        return features["words"].grid.pool_maps(features.get_feature(self.start)).half()

    def _compute_words(self, features: ImageFeatures) -> Tensor:
        """Return the kinds×h×w visual words of a whole image."""
        words, _, grid, _ = features["words"]
        if not self.beliefs:
            return words
        extra_words, patch_words = words.new_empty(2, *words.shape[1:]), features["patches"].words[None]
        for tile, crop in features.iter_tiles(period=grid.stride):
            cell_window = tile.core.scale_down(grid.stride)
            extra_words[0][cell_window] = grid.sample_maps(
                patch_words, features.size, cell_window, "nearest"
            )[0].byte()
            extra_words[1][cell_window] = self.beliefs(
                _compute_soft_posteriors(crop.get_feature(self._compute_initial_logits))
            ).byte()
        return torch.cat([words, extra_words])


def _compute_soft_posteriors(logits: Tensor) -> Tensor:
    """Convert L×h×w `logits` to h×w×L probabilities at temperature 2, so that words encode confidence."""
    return (logits.float() / 2).softmax(0).movedim(0, -1)
