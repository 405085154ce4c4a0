"""StyP-Boost as a unary: visual words and style inference to logits."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Annotated, Literal, Self, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, field_validator
from torch import Tensor, nn

from jcas_torch.boosting.booster import BoostSettings
from jcas_torch.boosting.kernels.backend import LANE_COUNT
from jcas_torch.features.backbone import Backbone
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.patches import PatchExtractor
from jcas_torch.features.visual_words.descriptors import DESCRIPTORS
from jcas_torch.features.visual_words.vocabulary import MAX_WORDS, VisualVocabulary
from jcas_torch.model_selection.cross_validation import OutOfFoldModels, split_folds
from jcas_torch.serialization.module import StateChecks, are_indices_in_range
from jcas_torch.settings import make_choice_validator
from jcas_torch.unary.base import Unary, UnarySettings
from jcas_torch.unary.ensemble import BONUS_IMAGE_COUNTS, EnsembleUnary
from jcas_torch.unary.linear_probe import LinearProbe
from jcas_torch.unary.pixel.classifier import PixelClassifier, PixelSettings
from jcas_torch.unary.stypboost.channels import ChannelFamily
from jcas_torch.unary.stypboost.input_encoder import BoostingInputEncoder
from jcas_torch.unary.stypboost.model import StyledBooster
from jcas_torch.unary.stypboost.styles.inference import (
    LatentStyleInference,
    StyleCascade,
    StyleHypotheses,
    StylePosterior,
)
from jcas_torch.unary.stypboost.styles.selection import StyleSettings, select_style_hyperparameters
from jcas_torch.unary.stypboost.training import BoosterTrainer

SCRIBBLE_SPEEDUP_FACTORS = 4, 2
"""From scribbles beside a pixel classifier, one divides the round count and multiplies the shrinkage.

They apply at `BONUS_IMAGE_COUNTS`, since the booster can get more weight from more images.
"""


class BoostedSettings(UnarySettings):
    kind: Literal["boost"] = "boost"
    words: dict[
        Annotated[str, make_choice_validator(DESCRIPTORS)], Annotated[int, Field(ge=0, le=MAX_WORDS)]
    ] = Field(
        default={
            "sift": 128,
            "hog": 96,
            "colour_hog": 96,
            "texton": 160,
            "ridge": 96,
            "colour": 96,
            "location": 48,
        }
    )
    """The size of each descriptor's codebook. 0 disables the descriptor."""
    channels: tuple[ChannelFamily, ...] = Field(default=("balls", "half_spaces", "classes"), min_length=1)
    pixels: PixelSettings | None = None
    """If set, a pixel classifier provides the detail and the booster adds context."""
    stride: PositiveInt | None = None
    """Cell spacing in pixels. The default is derived from the image size and the thinnest class."""
    backbone: Backbone | None = None
    """If set, boosting starts from the logits of a linear probe on the backbone's patch embeddings."""
    mirror: NonNegativeInt = 64
    """With at most this many training images, mirrored copies are added if the labels remain valid."""
    booster: BoostSettings = BoostSettings()
    styles: StyleSettings = StyleSettings()
    folds: int = Field(default=2, ge=2)
    validation: Literal["folds", "split"] = "folds"
    """Hold out every image in turn (`folds`), or only the validation split if there is one (`split`)."""

    @field_validator("words")
    @classmethod
    def _check_words(cls, words: dict[str, int]) -> dict[str, int]:
        if min(filter(None, words.values()), default=0) < LANE_COUNT:
            raise ValueError(f"expected at least one codebook, each with at least {LANE_COUNT} words")
        return words

    def build_unary(self) -> Unary:
        boosting = BoostedUnary(self, LinearProbe(self.booster.balance) if self.backbone else None)
        return EnsembleUnary(PixelClassifier(self.pixels.steps), boosting) if self.pixels else boosting

    def build_extractors(self) -> dict[str, FeatureExtractor]:
        words = VisualVocabulary(
            {name: size for name, size in self.words.items() if size}, self.stride, detailed=not self.pixels
        )
        return {"words": words} | ({"patches": PatchExtractor(self.backbone)} if self.backbone else {})

    def adapt_to_labels(self, training: ExampleSet) -> Self:
        """Return the settings to train with on `training`.

        From scribbles, the booster has little weight beside a pixel classifier. Unless `booster.rounds` is
        set, it then takes fewer and longer steps, without mirrored images.
        """
        booster = self.booster
        if booster.rounds or not (self.pixels and training.is_sparse) or training.num_styles > 1:
            return self
        image_count = len(training.labelled)
        factor = float(np.interp(image_count, BONUS_IMAGE_COUNTS, SCRIBBLE_SPEEDUP_FACTORS))
        round_count = int(booster.compute_round_count(image_count, training.num_classes) / factor)
        booster = booster.model_copy(
            update={"rounds": round_count, "shrinkage": min(1, factor * booster.shrinkage)}
        )
        return self.model_copy(update={"booster": booster, "mirror": 0})

    def count_tuning_scores(self, named_style_count: int) -> int:
        """Return the number of scores stored per class and held-out cell during tuning."""
        style_counts = self.styles.counts if self.styles.keep == "all" else [max(self.styles.counts)]
        style_counts = [named_style_count] if named_style_count else style_counts
        # Calibrated scores for every style, raw scores for one model's styles, and one blended score.
        return sum(style_counts) + max(style_counts) + 1


class BoostedUnary(Unary):
    """Uses the `words` feature. Given a `base_unary`, it learns a residual on that unary's logits."""

    def __init__(self, settings: BoostedSettings, base_unary: Unary | None = None) -> None:
        super().__init__()
        self.settings, self.describer = settings, BoostingInputEncoder(base_unary)
        slot_count = len(settings.styles.counts) if settings.styles.keep == "all" else 1
        self.slots = nn.ModuleList(StyledBooster(settings.booster) for _ in range(slot_count))
        self.latent, self.cascade = LatentStyleInference(), StyleCascade()

    @property
    def models(self) -> list[StyledBooster]:
        """The fitted models, in descending order of style count."""
        return [model for model in cast(Iterable[StyledBooster], self.slots) if len(model.kind)]

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels[Unary]:
        settings, examples = self.settings.adapt_to_labels(examples.training), examples.labelled
        encoders = self.describer.fit(examples, generator)
        only_split = settings.validation == "split" and len(examples.training) < len(examples)
        folds = split_folds(examples, 1 if only_split else settings.folds, generator)
        trainer = BoosterTrainer(examples, encoders, folds, settings.channels, settings.booster, generator)
        trainer.limit_tuning_examples(settings.count_tuning_scores(examples.num_styles))
        style_configs = select_style_hyperparameters(
            settings.styles, len(examples.training), examples.num_styles, trainer.run_trial
        )
        if len(examples.training) <= settings.mirror:
            trainer.add_flipped_examples_if_valid()

        results = [trainer.train_final_model(hyperparameters) for hyperparameters in style_configs]
        for slot, result in enumerate(results):
            self.slots[slot] = result.model
        self.latent.fit(
            [hypotheses for result in results for hypotheses in result.hypotheses],
            trainer.tuning_labels * len(style_configs),
        )
        self.cascade.fit(
            list(zip(*(result.hypotheses for result in results), strict=True)), trainer.tuning_labels
        )

        out_of_fold = results[0].out_of_fold
        make_variant = cache(self.make_variant)  # One unary per distinct set of components.
        unaries: dict[TrainingExample, Unary] = {
            example: make_variant(
                tuple(result.out_of_fold.models[example] for result in results), encoders[example]
            )
            for example in out_of_fold.examples
        }
        return OutOfFoldModels(out_of_fold.examples, unaries, out_of_fold.is_out_of_sample)

    def make_variant(
        self,
        models: Sequence[StyledBooster],
        encoder: BoostingInputEncoder | None = None,
        inference: str | None = None,
    ) -> Self:
        """Return a copy of this unary with other components, for a fold or a row of the paper's tables."""
        styles = self.settings.styles.model_copy(update={"inference": inference} if inference else {})
        unary = type(self)(self.settings.model_copy(update={"styles": styles}))
        for slot, model in enumerate(models):
            unary.slots[slot] = model
        unary.describer, unary.latent, unary.cascade = encoder or self.describer, self.latent, self.cascade
        return unary

    def forward(self, features: ImageFeatures) -> Tensor:
        return self.compute_logits(features, features.full_image.get_feature(self.infer_style))

    def compute_logits(self, features: ImageFeatures, posterior: StylePosterior) -> Tensor:
        """Return the L×H×W logits under the style probabilities in `posterior`, averaged over its models."""
        scorer, grid = features.full_image.get_feature(self.describer.build_scorer), features["words"].grid
        models = self.models
        # Bilinear upsampling needs a margin of one cell.
        cell_window = features.window.scale_down(grid.stride).add_margin(1, scorer.words.shape[1:])
        initial_logits = self.describer.get_initial_logits(features, cell_window)
        logits = [
            scorer.compute_logits(models[model_index], style_probabilities, cell_window, initial_logits)
            for model_index, style_probabilities in posterior.items()
        ]
        pixel_window = cell_window.scale_up(grid.stride)
        return grid.upsample_scores(torch.stack(logits).mean(0), pixel_window.size)[
            features.window.make_relative_to(pixel_window)
        ]

    def infer_style(self, features: ImageFeatures) -> StylePosterior:
        """Return the style posterior of a whole image."""
        model_hypotheses, inference = self.compute_hypotheses(features), self.settings.styles.inference
        if inference == "cascade":
            return self.cascade(model_hypotheses)
        return (
            self.latent(model_hypotheses) if inference == "latent" else {0: model_hypotheses[0].prior.exp()}
        )

    def compute_hypotheses(self, features: ImageFeatures) -> list[StyleHypotheses]:
        """Return each model's lazily computed scores for a whole image under each of its styles."""
        scorer = features.get_feature(self.describer.build_scorer)
        return [
            scorer.compute_hypotheses(
                model,
                features.style,
                lambda cell_window: self.describer.get_initial_logits(features, cell_window),
            )
            for model in self.models
        ]

    def supports_style_count(self, style_count: int) -> bool:
        return all(style_count <= len(model.styles.vectors) for model in self.models)

    def check_state(self, num_classes: int) -> StateChecks:
        kind_count = sum(map(bool, self.settings.words.values())) + self.describer.extra_kind_count
        yield "slots", self.models
        yield "slots.kind", all(are_indices_in_range(model.kind, kind_count) for model in self.models)


def find_boosted_unary(unary: Unary) -> BoostedUnary | None:
    """Return the `BoostedUnary` that `unary` is or contains, or None."""
    return next((module for module in unary.modules() if isinstance(module, BoostedUnary)), None)
