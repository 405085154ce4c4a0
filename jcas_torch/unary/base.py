"""Base classes of unaries: pixel classifiers that are independent of tiling and of the random field."""

from abc import abstractmethod
from copy import deepcopy
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.model_selection.cross_validation import OutOfFoldModels, cross_validate, split_folds
from jcas_torch.serialization.module import ResizableModule
from jcas_torch.settings import Settings


class Unary(ResizableModule):
    """A subclass must implement `forward`, and at least one of `fit` and `fit_with_cross_validation`."""

    margin = 0
    """Receptive-field radius in pixels, not counting features computed on the whole image."""
    period = 1
    """The logits are equivariant only to window translations by multiples of this many pixels."""
    fold_count = 2

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        """Train on the features and masks of `examples`."""
        if type(self).fit_with_cross_validation is Unary.fit_with_cross_validation:
            raise NotImplementedError(
                f"{type(self).__name__} must implement fit or fit_with_cross_validation"
            )
        self.fit_with_cross_validation(examples, generator)

    @abstractmethod
    def forward(self, features: ImageFeatures) -> Tensor:
        """Return L×H×W logits."""

    @property
    def components(self) -> dict[str, "Unary"]:
        """The sub-models of an ensemble by name, so that each can be evaluated separately."""
        return {}

    def get_active_components(self) -> list["Unary"]:
        """Return the `components` that `forward` reads, slowest first. They may be computed concurrently."""
        return []

    def supports_style_count(self, style_count: int) -> bool:
        """Return whether all style indices below `style_count` are valid. Always true without styles."""
        return True

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels["Unary"]:
        """Fit on the training split, and return an out-of-fold unary for each labelled example.

        Override this if the unary tunes itself by cross-validation, or if its folds can share computation.
        """
        unfitted = deepcopy(self)

        def fit_unary(unary: Self, training: ExampleSet) -> Self:
            unary.fit(training, generator)
            return unary

        fit_unary(self, examples.training)
        folds = split_folds(examples, self.fold_count, generator)
        return cross_validate(lambda training: fit_unary(deepcopy(unfitted), training), folds, final=self)


class UnarySettings(Settings):
    """A subclass is registered under its `kind`, by which a config selects it."""

    KINDS: ClassVar[dict[str, type["UnarySettings"]]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        UnarySettings.KINDS[cls.model_fields["kind"].default] = cls

    @abstractmethod
    def build_unary(self) -> Unary: ...

    def build_extractors(self) -> dict[str, FeatureExtractor]:
        """Return the trainable feature extractors that the unary requires, by name."""
        return {}
