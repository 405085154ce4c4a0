"""Novelty detection: the distance from an image to the training images."""

import math

import torch
from torch import Tensor

from jcas_torch.features.appearance import compute_appearance
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet
from jcas_torch.serialization.module import ResizableModule, StateChecks

MAX_REFERENCE_IMAGES = 1000
"""The maximum number of training images whose appearance descriptors are stored."""

DISTANCE_MARGIN = 0.6
"""The margin added to the median held-out distance to obtain `limit`, in appearance descriptor units.

The median is used because one outlier in the training set would otherwise raise the limit for all images.
"""

SMALL_SAMPLE_MARGIN = 2.5
"""`limit` also includes this value divided by the number of scenes, as few scenes understate the variance."""


class NoveltyDetector(ResizableModule):
    """The distance from an image's appearance descriptor to the nearest training one, divided by `limit`."""

    known: Tensor
    """The appearance descriptors of the training images. It is empty in a model of file format 1."""
    limit: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("known", torch.empty(0, 0))
        self.register_buffer("limit", torch.tensor(1.0))

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        """Estimate `limit` by leave-one-group-out distances, where near-duplicates form a group."""
        groups = examples.training.labelled.sample_examples(MAX_REFERENCE_IMAGES, generator).get_groups()
        reference_examples = examples.make_subset(example for group in groups for example in group)
        descriptors = torch.stack(
            reference_examples.map_examples(
                lambda example: compute_appearance(example.features), "Measuring appearance"
            )
        ).cpu()
        limit = DISTANCE_MARGIN + SMALL_SAMPLE_MARGIN / len(groups)
        if len(groups) > 1:
            group_ids = torch.repeat_interleave(torch.tensor(list(map(len, groups))))
            distances = torch.cdist(descriptors, descriptors).masked_fill(
                group_ids[:, None] == group_ids, math.inf
            )
            limit += distances.amin(1).quantile(0.5).item()
        self.known, self.limit = descriptors.to(self.limit.device), self.limit.new_tensor(limit)

    def forward(self, features: ImageFeatures) -> float | None:
        """Return the novelty score of a whole image, or None if the model stores no descriptors."""
        if not len(self.known):
            return None
        distances = (self.known - compute_appearance(features)).norm(dim=1)
        return (distances.min() / self.limit).item()

    def check_state(self, num_classes: int) -> StateChecks:
        yield "known", self.known.ndim == 2
        yield "limit", self.limit.ndim == 0 and self.limit > 0
