"""Sampling of the images that the report processes again, which bounds its cost for any dataset size."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.geometry import FULL_IMAGE_BOX, Tiling
from jcas_torch.inference.resampling import resize_labels
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.segmenter import Segmenter

BASE_BUDGET_PIXELS = 700_000
"""Budget for up to `BASE_IMAGE_COUNT` training images. It grows with the square root of the image count."""

BASE_IMAGE_COUNT = 10
MAX_BUDGET_FACTOR = 3
"""Maximum factor by which the budget grows."""

BASE_CLASS_COUNT = 40
"""Above this class count, the cost per pixel is proportional to the class count."""

BACKBONE_COST_FACTOR = 3
"""Cost multiplier per pixel with a pretrained backbone."""


class SupportsCost(Protocol):
    @property
    def cost(self) -> int:
        """Processing cost, in pixels at the model's resolution."""


def compute_pixel_budget(model: Segmenter, training_count: int) -> float:
    """Return the report's work limit for a `model` that was trained on `training_count` images.

    It is in pixels, not seconds, so that the report is deterministic.
    """
    backbone_factor = BACKBONE_COST_FACTOR if "patches" in model.extractors else 1
    cost = backbone_factor * max(1, len(model.classes) / BASE_CLASS_COUNT)
    return (
        BASE_BUDGET_PIXELS
        * min(MAX_BUDGET_FACTOR, math.sqrt(max(1, training_count / BASE_IMAGE_COUNT)))
        / cost
    )


def take_items[T: SupportsCost](items: Iterable[T], pixel_budget: float, min_count: int = 1) -> list[T]:
    """Return at least `min_count` of `items`, and stop before their cost exceeds `pixel_budget`.

    The next item is assumed to cost as much as the last one.
    """
    sample = []
    for item in items:
        sample.append(item)
        if len(sample) >= min_count and sum(taken.cost for taken in sample) + item.cost > pixel_budget:
            break
    return sample


class LabelledCrop(NamedTuple):
    """A labelled image in the model's units or, if the image is tiled, its tile with the most labels."""

    name: str
    image: Tensor
    mask: Tensor
    features: ImageFeatures

    @classmethod
    def from_dataset(cls, model: Segmenter, dataset: SegmentationDataset, index: int) -> Self:
        image, mask = dataset[index]
        sample, shrink = dataset.samples[index], int(model.shrink)
        layers = model.preprocessor.compute_context_layers(image, sample.image_stats.metadata)
        original, image = image, model.preprocessor.standardise_image(image, sample.image_stats.metadata)
        tone = model.preprocessor.estimate_tone(original, image, sample.image_stats.metadata)
        mask = resize_labels(mask, image.shape[1:])
        cores = [tile.core for tile in Tiling(model.settings.tile * shrink).make_tiles(mask.shape)]
        core = max(cores, key=lambda core: int((mask[core] != UNLABELLED).count_nonzero()))
        source = ScaledImage(image[core].contiguous(), model.scale, shrink, tone=tone)
        features = model.preprocessor.build_features(
            source,
            sample.style,
            FULL_IMAGE_BOX.locate_window(core, mask.shape),
            [mean[core] for mean in layers],
        )
        return cls(sample.stem, source.original, mask[core].contiguous(), features)


def shuffle_by_style(styles: Sequence[str | None]) -> list[int]:
    """Return a fixed random order of image indices that cycles through the images' named `styles`."""
    style_counts, rank_in_style = Counter[str | None](), {}
    for index in torch.randperm(len(styles), generator=torch.Generator().manual_seed(0)).tolist():
        style_counts[styles[index]] += 1
        rank_in_style[index] = style_counts[styles[index]]
    return sorted(rank_in_style, key=rank_in_style.__getitem__)


def order_extremes_first(ranked: Sequence[int], extreme_count: int) -> list[int]:
    """Reorder `ranked`: alternately its last and first `extreme_count` items, then the rest shuffled.

    The shuffle has a fixed seed.
    """
    extremes = [index for pair in zip(ranked[::-1], ranked[:extreme_count], strict=False) for index in pair]
    return list(dict.fromkeys(extremes + [ranked[index] for index in shuffle_by_style([None] * len(ranked))]))
