"""An ensemble of a pixel classifier (detail) and a booster (context), weighted on held-out images."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample, make_generator_factory
from jcas_torch.features.filter_bank import COARSE_STRIDE
from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.features.grid import CellGrid
from jcas_torch.geometry import ROTATE_180_AXES
from jcas_torch.metrics import compute_gain_lower_bound
from jcas_torch.model_selection.calibration import (
    TEMPERATURE_SAMPLE_PIXELS,
    fit_temperature,
)
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.runtime.memory import compute_max_cached_logits
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks
from jcas_torch.unary.base import Unary
from jcas_torch.unary.histograms import compute_joint_histogram
from jcas_torch.unary.stypboost.calibration import ABSENT_CLASS_LOGIT
from jcas_torch.utils.sampling import sample_by_class

MAX_VALIDATION_IMAGE_PIXELS, VALIDATION_PIXEL_COUNT = 1 << 23, 200_000
"""Approximate total pixel count of the held-out images that fit `mixing`, and of the sample from them."""

BLUR_SIGMA_FRACTION, MAX_BLUR_SIGMA_PIXELS = 1 / 60, 20
"""The booster's resolution as a Gaussian σ: a fraction of the image size, and its upper limit in pixels."""


class BlendSearchSpace(NamedTuple):
    candidates: tuple[tuple[float, bool], ...]
    """The (`weight`, `detail`) pairs to evaluate. The first is selected unless another improves mIoU."""
    standard_error_margin: float
    """The number of standard errors by which it must improve."""
    weight_bonuses: tuple[float, float] = (0, 0)
    """The mIoU added per unit of weight above the first candidate's, at each of `BONUS_IMAGE_COUNTS`."""


MASK_SEARCH_SPACE = BlendSearchSpace(
    ((0.2, False), (0, False), (0.1, False), (0.4, True), (0.7, True), (1, True)),
    standard_error_margin=0,
    weight_bonuses=(-0.5, 2),
)
"""A fold has half the images and rounds, which costs the booster more than it costs the pixel classifier."""

SCRIBBLE_SEARCH_SPACE = BlendSearchSpace(
    ((0.1, False), (0, False), (0.2, False), (0.35, False), (0.5, False)),
    standard_error_margin=2,
    weight_bonuses=(-10, -4),
)
"""Scribbles exclude boundary pixels, so validation overestimates the booster. It must gain more."""

NAMED_STYLE_SEARCH_SPACE = BlendSearchSpace(((1, True), (0.7, True), (0.4, True)), standard_error_margin=2)
"""Only the booster uses a user-specified style, so its weight must stay high."""

BONUS_IMAGE_COUNTS = 5, 10
"""The booster's bonus rises linearly between these numbers of training images."""

LAYOUT_HALF_CONFIDENCE_IMAGES = 4
"""Image count at which a common spatial layout is equally likely to be coincidental or systematic."""


class ValidationSample(NamedTuple):
    """L×N logits at N sampled labelled pixels of a held-out image."""

    pixel_logits: Tensor
    smoothed_logits: Tensor
    """`pixel_logits`, blurred to about the booster's resolution."""
    booster_logits: Tensor
    rotated_booster_logits: Tensor
    """The booster's logits when its input is rotated by 180°."""
    labels: Tensor
    sample_weights: Tensor
    """The number of image pixels that each sampled pixel represents."""


class LogitBlender(ResizableModule):
    """A weighted mean of two logit maps."""

    def __init__(self) -> None:
        super().__init__()
        self.sharpness: Tensor = nn.Buffer(torch.tensor(1.0))
        """Inverse temperature of the pixel classifier's logits. The booster's are already calibrated."""
        self.weight: Tensor = nn.Buffer(torch.tensor(0.0))
        """The weight of the booster's logits."""
        self.detail: Tensor = nn.Buffer(torch.tensor(False))
        """Whether the booster replaces only the low-frequency component of the pixel classifier's logits."""
        self.offsets: Tensor = nn.Buffer(torch.empty(0))
        """They exclude the classes without labels. In a model up to format 3, they also correct areas."""

    def forward(self, pixel_logits: Tensor, smoothed_logits: Tensor, booster_logits: Tensor) -> Tensor:
        """Return the blended L×… logits."""
        offsets, weight = self.offsets.view(-1, *[1] * (pixel_logits.ndim - 1)), self.weight
        logits = torch.addcmul(
            offsets, pixel_logits, self.sharpness * torch.where(self.detail, 1, 1 - weight)
        )
        if read_buffer(self.detail):
            logits.addcmul_(smoothed_logits, self.sharpness * weight, value=-1)
        return logits.addcmul_(booster_logits, weight)

    def fit(
        self,
        samples: Sequence[ValidationSample],
        known_classes: Tensor,
        image_count: int,
        sparse: bool,
        generator: torch.Generator,
        named_styles: bool = False,
    ) -> None:
        """Fit on held-out `samples` of a model trained on `image_count` images and on `known_classes`."""
        self.offsets = torch.where(known_classes, 0, ABSENT_CLASS_LOGIT).to(self.weight)
        if not (samples := [sample for sample in samples if len(sample.labels)]):
            return
        pooled = ValidationSample(*(torch.cat(column, -1) for column in zip(*samples, strict=True)))
        indices = pooled.sample_weights.cpu().multinomial(
            TEMPERATURE_SAMPLE_PIXELS, replacement=True, generator=generator
        )
        self.sharpness.fill_(
            1 / fit_temperature(pooled.pixel_logits.cpu().T[indices], pooled.labels.cpu()[indices])
        )
        search_space = SCRIBBLE_SEARCH_SPACE if sparse else MASK_SEARCH_SPACE
        self._select_weight(
            samples,
            _compute_appearance_skill(pooled),
            image_count,
            NAMED_STYLE_SEARCH_SPACE if named_styles else search_space,
        )

    def check_state(self, num_classes: int) -> StateChecks:
        yield "offsets", self.offsets.shape == (num_classes,)
        yield "weight", self.weight.ndim == self.sharpness.ndim == self.detail.ndim == 0

    def _select_weight(
        self,
        samples: Sequence[ValidationSample],
        appearance_skill: float,
        image_count: int,
        search_space: BlendSearchSpace,
    ) -> None:
        # Rectangle features learn class positions. A few images, including the held-out ones, often have the
        # same layout by chance, so the booster is also scored on rotated images. `rotation_weight` increases
        # as `image_count` falls and as the pixel classifier's skill without the layout rises.
        coincidence_probability = 1 / (1 + (image_count / LAYOUT_HALF_CONFIDENCE_IMAGES) ** 4)
        rotation_weight = coincidence_probability * appearance_skill

        def compute_confusion_matrix(sample: ValidationSample, booster_logits: Tensor) -> Tensor:
            predictions = self(sample.pixel_logits, sample.smoothed_logits, booster_logits).max(0).indices
            shape = len(booster_logits), len(booster_logits)
            return compute_joint_histogram(sample.labels, predictions, shape, sample.sample_weights)

        @cache
        def score_candidate(weight: float, detail: bool) -> np.ndarray:
            self.weight.fill_(weight)
            self.detail.fill_(detail)
            matrices = [
                (1 - rotation_weight) * compute_confusion_matrix(sample, sample.booster_logits)
                + rotation_weight * compute_confusion_matrix(sample, sample.rotated_booster_logits)
                for sample in samples
            ]
            return torch.stack(matrices).cpu().numpy()

        def compute_expected_gain(candidate: tuple[float, bool]) -> float:
            baseline = score_candidate(*search_space.candidates[0])
            gain = compute_gain_lower_bound(
                score_candidate(*candidate), baseline, search_space.standard_error_margin
            )
            bonus = np.interp(image_count, BONUS_IMAGE_COUNTS, search_space.weight_bonuses)
            return gain + bonus * max(0, candidate[0] - search_space.candidates[0][0])

        weight, detail = max(search_space.candidates, key=compute_expected_gain)
        self.weight.fill_(weight)
        self.detail.fill_(detail)


class EnsembleUnary(Unary):
    margin, period = 3 * MAX_BLUR_SIGMA_PIXELS, COARSE_STRIDE

    def __init__(self, pixels: Unary, boosting: Unary) -> None:
        super().__init__()
        self.pixels, self.boosting, self.mixing = pixels, boosting, LogitBlender()
        self.sigma: Tensor = nn.Buffer(torch.tensor(1.0))
        """Standard deviation, in pixels, of the Gaussian that approximates the booster's resolution."""

    @property
    def components(self) -> dict[str, Unary]:
        return {"pixels": self.pixels, "boosting": self.boosting}

    def get_active_components(self) -> list[Unary]:
        return [self.pixels, self.boosting] if read_buffer(self.mixing.weight) else [self.pixels]

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels[Unary]:
        booster_folds = self.boosting.fit_with_cross_validation(examples, generator)
        pixel_folds = self.pixels.fit_with_cross_validation(examples, generator)
        image_size = math.sqrt(median(math.prod(example.features.size) for example in examples))
        self.sigma.fill_(min(BLUR_SIGMA_FRACTION * image_size, MAX_BLUR_SIGMA_PIXELS))
        make_variant = cache(self._make_variant)  # One unary per distinct pair of components.
        models = {
            example: make_variant(pixel_folds.models[example], booster_folds.models[example])
            for example in booster_folds.examples
        }
        out_of_fold = OutOfFoldModels(booster_folds.examples, models, booster_folds.is_out_of_sample)

        training = examples.training.labelled
        selected = out_of_fold.select_examples(
            set(out_of_fold.examples.sample_covering_classes(MAX_VALIDATION_IMAGE_PIXELS, generator))
        )
        make_generator = make_generator_factory(generator)
        # Both components' logits may use half of the logit cache. The rest is for the ensemble's own.
        pixel_count = sum(math.prod(example.features.size) for example in selected.examples)
        cache_logits = (
            2 * examples.num_classes * pixel_count
            <= compute_max_cached_logits(examples.memory_limit_bytes) / 2
        )
        learnable_classes = pixel_folds.find_learnable_classes(training)

        def sample_example(unary: EnsembleUnary, example: TrainingExample) -> ValidationSample:
            pixel_counts = example.class_pixel_counts[: examples.num_classes] * learnable_classes[example]
            pixels_per_class = VALIDATION_PIXEL_COUNT / len(selected.examples) / pixel_counts.count_nonzero()
            max_counts = pixel_counts.minimum(pixels_per_class).ceil()
            mask = example.mask.flatten().cpu()
            indices = sample_by_class(mask, max_counts, make_generator())
            pixel_logits = example.features.get_feature(unary.pixels, cache_logits)
            booster_logits = example.features.get_feature(unary.boosting, cache_logits)
            # The pixel classifier is equivariant to a 180° rotation, so only the booster is rerun.
            rotated_logits = unary.boosting(example.features.flip_axes(ROTATE_180_AXES)).flip(ROTATE_180_AXES)
            return ValidationSample(
                pixel_logits=pixel_logits.flatten(1)[:, indices],
                smoothed_logits=self._smooth_logits(pixel_logits).flatten(1)[:, indices],
                booster_logits=booster_logits.flatten(1)[:, indices],
                rotated_booster_logits=rotated_logits.flatten(1)[:, indices],
                labels=mask[indices].to(pixel_logits.device),
                sample_weights=(pixel_counts / max_counts)[mask[indices]].to(pixel_logits.device),
            )

        samples = selected.map_examples(sample_example, "Fitting ensemble weights")
        image_count = len(training.get_groups())
        known_classes, sparse = training.class_pixel_counts.any(0), training.is_sparse
        self.mixing.fit(
            samples, known_classes, image_count, sparse, generator, named_styles=examples.num_styles > 1
        )
        examples.ranks.broadcast_state(self.mixing)
        return out_of_fold

    def forward(self, features: ImageFeatures) -> Tensor:
        pixel_logits = features.get_feature(self.pixels)
        smoothed_logits = (
            self._smooth_logits(pixel_logits) if read_buffer(self.mixing.detail) else pixel_logits
        )
        booster_logits = (
            features.get_feature(self.boosting) if read_buffer(self.mixing.weight) else pixel_logits
        )
        return self.mixing(pixel_logits, smoothed_logits, booster_logits)

    def supports_style_count(self, style_count: int) -> bool:
        return self.boosting.supports_style_count(style_count)

    def check_state(self, num_classes: int) -> StateChecks:
        yield "sigma", self.sigma.ndim == 0 and 0 < self.sigma <= MAX_BLUR_SIGMA_PIXELS

    def _make_variant(self, pixels: Unary, boosting: Unary) -> "EnsembleUnary":
        unary = EnsembleUnary(pixels, boosting)
        unary.mixing, unary.sigma = self.mixing, self.sigma
        return unary

    def _smooth_logits(self, logits: Tensor) -> Tensor:
        grid = CellGrid(COARSE_STRIDE)
        return grid.upsample_scores(
            apply_gaussian_blur(grid.pool_maps(logits), read_buffer(self.sigma) / COARSE_STRIDE),
            logits.shape[1:],
        )


def _compute_appearance_skill(sample: ValidationSample) -> float:
    """Return the skill of `pixel_logits`, in [0, 1], on pixels that the booster gets right only unrotated."""
    unrotated_labels = sample.booster_logits.max(0).indices
    rotated_labels = sample.rotated_booster_logits.max(0).indices
    weights = sample.sample_weights * (
        (unrotated_labels == sample.labels) & (rotated_labels != unrotated_labels)
    )
    correct_logits, incorrect_logits = sample.pixel_logits.gather(
        0, torch.stack([unrotated_labels, rotated_labels])
    )
    return max(0, (weights @ (correct_logits - incorrect_logits).sign() / weights.sum().clamp(min=1)).item())
