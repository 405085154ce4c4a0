"""Selection of the downsampling factor: down to one tile, unless the thinnest class would get too thin."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import median

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.grid import CellGrid, MaskStatistics
from jcas_torch.geometry import Tiling, Window
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.unary.pixel.classifier import PixelClassifier

MIN_CLASS_WIDTH_PIXELS = 6
"""The minimum width of the thinnest class after downsampling. The filters need no more than this."""

WIDTH_SAMPLE_IMAGES, WIDTH_SAMPLE_CROPS, CROP_SIZE_PIXELS = 12, 48, 128
"""The approximate numbers of images and square crops on which class widths are estimated from strokes.

The crop size is in downsampled pixels.
"""

ScaledPairs = Sequence[tuple[ScaledImage, Tensor]]
"""Images at full resolution, with their masks."""

MIN_ANNOTATED_PIXELS = 25
"""A class with fewer annotated pixels is treated as an annotation error, and its width is not measured."""


def choose_shrink_factor(pairs: ScaledPairs, mask_statistics: MaskStatistics, tiling: Tiling) -> int:
    """Choose the downsampling factor for `pairs`, whose masks are summarised by `mask_statistics`."""
    factor = 1
    while not tiling.fits_one_tile((math.ceil(median(mask_statistics.pixel_counts) / factor**2), 1)):
        factor += 1
    factor = _limit_factor(factor, mask_statistics.min_class_width)
    # Downsampling widens structures that are thinner than a pixel, so measure again at each finer scale.
    while mask_statistics.is_sparse and factor > 1:
        limited_factor = _limit_factor(
            factor, factor * _estimate_min_class_width(_sample_crops(pairs, mask_statistics, factor))
        )
        if limited_factor == factor:
            break
        factor = limited_factor
    return factor


def _limit_factor(factor: int, min_class_width: float) -> int:
    return max(1, int(min(factor, min_class_width / MIN_CLASS_WIDTH_PIXELS)))


def _estimate_min_class_width(crops: ExampleSet) -> float:
    """Estimate the width of the thinnest class from the predictions of a classifier fitted to `crops`.

    Strokes alone do not show class boundaries.
    """
    classifier = PixelClassifier().to(crops.device)
    classifier.fit(crops, torch.Generator().manual_seed(0))
    is_measurable = (
        crops.mask_statistics.class_areas[: crops.num_classes] >= MIN_ANNOTATED_PIXELS
    ) & crops.class_pixel_counts.any(0)
    boundary_distances: dict[int, list[np.ndarray]] = {
        label: [] for label in is_measurable.nonzero().flatten().tolist()
    }
    predictions = crops.map_examples(
        lambda crop: classifier(crop.features).max(0).indices, "Measuring the classes"
    )
    for crop, labels in zip(crops, predictions, strict=True):
        for label in filter(crop.class_pixel_counts.__getitem__, boundary_distances):
            class_mask = labels.cpu().numpy() == label
            distance_map = (
                np.full(class_mask.shape, CROP_SIZE_PIXELS)
                if class_mask.all()
                else distance_transform_edt(class_mask)
            )
            boundary_distances[label].append(distance_map[crop.mask.cpu().numpy() == label])
    # The distance to the boundary is at most half the width. It is not doubled, because annotators draw
    # where a class is thickest, and the classifier dilates thin classes.
    return min(
        (
            float(np.median(np.concatenate(class_distances)))
            for class_distances in boundary_distances.values()
        ),
        default=math.inf,
    )


def _sample_crops(pairs: ScaledPairs, mask_statistics: MaskStatistics, factor: int) -> ExampleSet:
    generator, crops = torch.Generator().manual_seed(0), []
    shuffled_pairs = (pairs[index] for index in torch.randperm(len(pairs), generator=generator).tolist())
    for image, mask in islice(
        (pair for pair in shuffled_pairs if (pair[1] != UNLABELLED).any()), WIDTH_SAMPLE_IMAGES
    ):
        downsampled = ScaledImage(image.original, image.scale, factor, tone=image.tone)
        labels = CellGrid(factor).downsample_labels(mask.byte())
        for window in _sample_crop_windows(
            labels, WIDTH_SAMPLE_CROPS // min(len(pairs), WIDTH_SAMPLE_IMAGES), generator
        ):
            crops.append(
                TrainingExample(ImageFeatures(downsampled[window]), labels[window].clone(), is_sparse=True)
            )
    class_count = int(mask_statistics.class_areas[:UNLABELLED].nonzero().max()) + 1
    return ExampleSet(crops, class_count, mask_statistics, crops[0].features.values.device)


def _sample_crop_windows(mask: Tensor, window_count: int, generator: torch.Generator) -> Iterator[Window]:
    """Yield about `window_count` cells of a square grid over `mask`, sampled equally from each class."""
    labels = mask[mask != UNLABELLED].unique().tolist()
    sampled_cells = []
    for label in labels:
        cells = ((mask == label).nonzero().cpu() // CROP_SIZE_PIXELS).unique(dim=0)
        sampled_cells.append(
            cells[torch.randperm(len(cells), generator=generator)[: math.ceil(window_count / len(labels))]]
        )
    for cell in torch.cat(sampled_cells).unique(dim=0).tolist():
        yield Window.from_corner(cell, (1, 1)).scale_up(CROP_SIZE_PIXELS).add_margin(0, mask.shape)
