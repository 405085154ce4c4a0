"""Conversion of a training set to graphs, in bounded memory."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.errors import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.field.graph import appearance
from jcas_torch.field.graph.builder import POINT_GROUPS, GraphBuilder
from jcas_torch.field.graph.class_widths import is_dense_mask
from jcas_torch.field.graph.site_graph import SiteGraph
from jcas_torch.field.learning.graph_example import LabelledGraph
from jcas_torch.preprocessing.validation import validate_logits
from jcas_torch.runtime.distributed import DistributedContext
from jcas_torch.runtime.scheduler import WorkEstimate, map_images
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.utils.sequences import LazySequence

MAX_SAMPLE_IMAGES = 32
MAX_SAMPLE_VALUES = 1 << 26
"""Limits on the sample that fits the temperature and the codebooks, which is held at full resolution."""

MAX_UNARIES = 20_000_000
"""Images are sampled at random until their graphs have this many unary costs, to bound time and memory."""


class TrainingImage(NamedTuple):
    features: ImageFeatures
    unary: Callable[[ImageFeatures], Tensor]
    """Computes the image's L×H×W logits."""
    mask: Tensor
    """H×W uint8, on the CPU."""
    group_id: int | None = None
    """Group id that the image shares with its near-duplicates."""
    cache_graph: bool = False
    """Whether `features` caches the result of `get_graph` for later steps, within its memory quota."""

    def get_graph(
        self, builder: GraphBuilder, inputs: Collection[str], num_classes: int
    ) -> tuple[SiteGraph, np.ndarray]:
        """Return the graph and its H×W site indices. A cached graph has the `inputs` of the first call."""
        feature = _GraphFeature(builder, self.unary, num_classes, inputs)
        return self.features.get_feature(feature, self.cache_graph)


@dataclass(frozen=True)
class _GraphFeature:
    builder: GraphBuilder
    unary: Callable[[ImageFeatures], Tensor]
    num_classes: int
    inputs: Collection[str] = field(compare=False)

    def __call__(self, features: ImageFeatures) -> tuple[SiteGraph, np.ndarray]:
        return self.builder(features, _compute_logits(features, self.unary, self.num_classes), self.inputs)


def _compute_logits(
    features: ImageFeatures, unary: Callable[[ImageFeatures], Tensor], num_classes: int
) -> Tensor:
    return validate_logits(features.get_feature(unary), features.size, num_classes)


def build_training_graphs(
    builder: GraphBuilder,
    images: Sequence[TrainingImage],
    inputs: Collection[str],
    num_classes: int,
    seed: int,
    ranks: DistributedContext,
) -> list[LabelledGraph]:
    """Fit `builder`, and return the graphs of the labelled `images`, with the group kinds in `inputs`."""
    generator = torch.Generator().manual_seed(seed)

    def compute_logits(image: TrainingImage) -> Tensor:
        return _compute_logits(image.features, image.unary, num_classes)

    def map_training_images[R](
        function: Callable[[TrainingImage], R], items: Sequence[TrainingImage], title: str
    ) -> Iterator[R]:
        return map_images(
            lambda batch: list(map(function, batch)),
            items,
            lambda image: WorkEstimate(image.features.size, num_classes, image.features.source.shape[0]),
            title,
            builder.device,
            ranks,
        )

    def build_graph(image: TrainingImage) -> LabelledGraph:
        graph, sites = image.get_graph(builder, inputs, num_classes)
        image.features.release_features()
        return LabelledGraph.from_mask(graph, sites, image.mask.numpy(), image.group_id)

    def compute_appearance_confusions(image: TrainingImage) -> Tensor:
        return appearance.compute_candidate_confusions(
            image.features.lab_on_cpu,
            compute_logits(image) / read_buffer(builder.temperature),
            image.mask,
            builder.settings.margin or math.inf,
        )

    order = torch.randperm(len(images), generator=generator).tolist()
    sample = _sample_labelled_images(((index, images[index]) for index in order), num_classes)
    logit_mask_pairs = map_training_images(
        lambda image: (compute_logits(image), image.mask), list(sample.values()), "Scoring held-out images"
    )
    builder.fit(list(logit_mask_pairs), generator)
    if builder.settings.appearance:
        dense_images = [image for image in sample.values() if is_dense_mask(image.mask)]
        builder.appearance_weight.fill_(
            appearance.select_appearance_weight(
                map_training_images(compute_appearance_confusions, dense_images, "Validating colours")
            )
            if dense_images
            else appearance.SCRIBBLE_APPEARANCE_WEIGHT
        )
    if POINT_GROUPS & set(inputs):
        descriptors = map_training_images(
            lambda image: builder.words.compute_descriptors(image.features),
            list(sample.values()),
            "Finding points",
        )
        builder.words.fit(list(descriptors), generator)
    if not builder.words.points:
        inputs = set(inputs) - POINT_GROUPS
    ranks.broadcast_state(builder)

    shuffled_images = LazySequence(
        lambda index: sample.pop(index) if index in sample else images[index], order
    )
    graphs, unary_count = [], 0
    for graph in map_training_images(build_graph, shuffled_images, "Building graphs"):
        if graph.coverage:
            graphs.append(graph)
            if (unary_count := unary_count + graph.pixel_counts.size) > MAX_UNARIES:
                break
    return graphs


def _sample_labelled_images(
    images: Iterable[tuple[int, TrainingImage]], num_classes: int
) -> dict[int, TrainingImage]:
    """Return the first labelled `images`, up to `MAX_SAMPLE_IMAGES` or `MAX_SAMPLE_VALUES`."""
    sample, value_count = {}, 0
    for index, image in images:
        if (image.mask != UNLABELLED).any():
            sample[index] = image
            value_count += (3 * image.features.source.shape[0] + num_classes) * image.mask.numel()
        if len(sample) == MAX_SAMPLE_IMAGES or value_count > MAX_SAMPLE_VALUES:
            break
    if not sample:
        raise InputError("masks: no pixel is labelled")
    return sample
