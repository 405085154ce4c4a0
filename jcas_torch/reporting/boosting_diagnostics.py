"""Boosting diagnostics on a sample of images: learning curves and styles."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.features.examples import TrainingExample
from jcas_torch.features.grid import CellGrid
from jcas_torch.geometry import subsample_pixels
from jcas_torch.inference.overlays import to_rgb_image
from jcas_torch.reporting.sampling import LabelledCrop, shuffle_by_style
from jcas_torch.segmenter import Segmenter
from jcas_torch.unary.stypboost.classifier import BoostedUnary
from jcas_torch.unary.stypboost.model import StyledBooster
from jcas_torch.unary.stypboost.word_image import WordImage, concatenate_labels_and_logits
from jcas_torch.utils.sequences import LazySequence

CURVE_POINT_COUNT = 10
"""Number of rounds at which a curve is evaluated. They are denser at the start, where it is steep."""

MIN_COST_PIXELS = 60_000
"""Minimum cost of an image: a smaller image has as many cells as one with this many pixels."""

MIN_CLASS_FRACTION = 0.005
"""A class with a smaller fraction of a style's labels is omitted from that style."""

THUMBNAIL_SIZE = 240, 160


class EncodedImage(NamedTuple):
    name: str
    words: WordImage
    thumbnail: Image.Image
    cost: int


class LearningCurve(NamedTuple):
    """Percentage of labelled cells classified correctly after each of `rounds`, before calibration."""

    style_count: int
    rounds: list[int]
    accuracies: list[float]


class StyleSummary(NamedTuple):
    name: str
    image_fraction: float
    """Fraction of the training images that have this style."""
    class_fractions: dict[int, float]
    """Each class's fraction of the style's labels, in descending order."""
    images: list[EncodedImage]


def encode_images(
    model: Segmenter, unary: BoostedUnary, dataset: SegmentationDataset
) -> Sequence[EncodedImage]:
    """Return the images of `dataset` in a fixed random order, encoded lazily as visual words."""

    def encode_image(index: int) -> EncodedImage:
        crop = LabelledCrop.from_dataset(model, dataset, index)
        words = unary.describer.encode_example(
            TrainingExample(crop.features, CellGrid(int(model.shrink)).downsample_labels(crop.mask))
        )
        pixels = subsample_pixels(crop.features.pixels, 4 * THUMBNAIL_SIZE[0] * THUMBNAIL_SIZE[1])
        thumbnail = ImageOps.fit(to_rgb_image(pixels), THUMBNAIL_SIZE)
        return EncodedImage(crop.name, words, thumbnail, max(math.prod(crop.features.size), MIN_COST_PIXELS))

    return LazySequence(encode_image, shuffle_by_style(dataset.styles))


def compute_learning_curves(unary: BoostedUnary, images: Sequence[EncodedImage]) -> list[LearningCurve]:
    """Return one curve per booster, fewest styles first, or an empty list if `images` has no labels."""
    labelled_images = [image.words for image in images if (image.words.labels != UNLABELLED).any()]
    return [
        _compute_learning_curve(booster, labelled_images) for booster in unary.models[::-1] if labelled_images
    ]


def summarise_styles(
    model: Segmenter, unary: BoostedUnary, images: Sequence[EncodedImage]
) -> list[StyleSummary]:
    """Summarise the styles of the booster with the most styles, each with the `images` assigned to it."""
    style_model = unary.models[0].styles
    style_indices = style_model([image.words for image in images]).argmax(1).tolist()
    style_priors = style_model.labels.log_alpha.exp().tolist()
    class_priors = style_model.labels.log_theta.exp()
    return [
        StyleSummary(
            model.styles[style] if model.styles else f"style {style + 1}",
            style_priors[style],
            {
                label: fraction
                for label, fraction in sorted(
                    enumerate(class_priors[style].tolist()), key=lambda item: -item[1]
                )
                if fraction >= MIN_CLASS_FRACTION
            },
            [
                image
                for image, assigned_style in zip(images, style_indices, strict=True)
                if assigned_style == style
            ],
        )
        for style in range(len(style_model.vectors))
    ]


def _compute_learning_curve(booster: StyledBooster, images: Sequence[WordImage]) -> LearningCurve:
    ground_truth, initial_scores = concatenate_labels_and_logits(images)
    steps = len(booster.booster.base) * np.linspace(0, 1, CURVE_POINT_COUNT + 1) ** 2
    rounds = np.unique(np.ceil(steps)).astype(int).tolist()
    scores = torch.zeros((), device=ground_truth.device) if initial_scores is None else initial_scores
    accuracies = []
    for start, stop in pairwise(rounds):
        increments = booster(images, slice(start, stop))
        scores = scores + torch.cat([increment.blend_scores().flatten(1) for increment in increments], 1)
        accuracies.append(
            100 * (scores.max(0).indices == ground_truth)[ground_truth != UNLABELLED].float().mean().item()
        )
    return LearningCurve(len(booster.styles.vectors), rounds[1:], accuracies)
