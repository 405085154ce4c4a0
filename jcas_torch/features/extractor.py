"""The base class of features that are learnt from the training images."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet
from jcas_torch.serialization.module import ResizableModule


class FeatureExtractor(ResizableModule):
    """Computes a feature of a full image that is small enough to cache. Fitting uses no image's labels."""

    title = "Describing images"
    """The title of the progress bar."""

    @abstractmethod
    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None: ...

    @abstractmethod
    def extract_batch(self, batch: Sequence[ImageFeatures]) -> Sequence[Any]:
        """Return the feature of each full image in `batch`. All have the same size and `crop_box`."""

    def forward(self, features: ImageFeatures) -> Any:
        return self.extract_batch([features])[0]

    def load_resources(self) -> None:
        """Load the resources that the model file does not contain. The first use does this implicitly."""
