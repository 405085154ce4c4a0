"""The bottom-up model of JCaS, after Fulkerson et al.: SVMs on bags of words around each superpixel."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.superpixels.quickshift import segment_quickshift
from jcas_torch.features.visual_words.vocabulary import SiftWordExtractor
from jcas_torch.model_selection.cross_validation import OutOfFoldModels, cross_validate, split_folds
from jcas_torch.serialization.module import MAX_SPATIAL_SIZE, StateChecks
from jcas_torch.unary.base import Unary, UnarySettings
from jcas_torch.unary.histograms import compute_joint_histogram, count_region_labels
from jcas_torch.unary.svm.kernel_svm import KernelMatrix, KernelSVM
from jcas_torch.utils.sampling import sample_by_class

MAX_TRAINING_SUPERPIXELS = 8000
"""The maximum number of training superpixels over all classes. The kernel matrix is quadratic in it."""

SUPERPIXEL_WIDTH_PIXELS = 16
"""A conservative estimate of a superpixel's width."""


class SvmSettings(UnarySettings):
    """The published model is `colour=0, hops=[4], stride=1, prior=0`."""

    kind: Literal["svm"] = "svm"
    words: int = Field(default=400, ge=1, lt=2**15)
    bin_size: PositiveInt = 3
    """The width of a SIFT spatial bin, in pixels."""
    stride: PositiveInt = 2
    """The distance between descriptors, in pixels."""
    colour: NonNegativeFloat = 1.0
    """The weight of the Lab colour appended to each SIFT descriptor."""
    hops: tuple[NonNegativeInt, ...] = Field(default=(1, 4), min_length=1)
    """Neighbourhood radii in the superpixel graph. A superpixel has one histogram per radius."""
    samples: PositiveInt = 750
    """The maximum number of training superpixels per class."""
    penalty: PositiveFloat = 3.0
    """The SVM regularisation parameter C."""
    prior: float = Field(default=0.5, ge=0, le=1)
    """The weight of the logit correction from uniform class priors (0) to the true class areas (1).

    1 suits pixel accuracy, and 0 suits mean class accuracy. The optimum for IoU is in between.
    """
    folds: int = Field(default=5, ge=2)

    def build_unary(self) -> Unary:
        return SuperpixelSVM(self)

    def build_extractors(self) -> dict[str, FeatureExtractor]:
        return {"sift_words": SiftWordExtractor(self.words, self.bin_size, self.stride, self.colour)}


class SuperpixelSVM(Unary):
    """Uses the `sift_words` feature. Its logits are log-probabilities, constant on each superpixel."""

    def __init__(self, settings: SvmSettings) -> None:
        super().__init__()
        self.settings, self.svm = settings, KernelSVM()
        self.margin, self.period = SUPERPIXEL_WIDTH_PIXELS * (max(settings.hops) + 1), settings.stride
        self.prior: Tensor = nn.Buffer(torch.empty(0))

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels[Unary]:
        examples.labelled.cache_feature(segment_quickshift, "Finding superpixels")
        training = examples.training.labelled
        matrix, example_indices, self.prior = self._sample_superpixels(training, generator)

        def fit_svm(subset: ExampleSet) -> KernelSVM:
            members = set(subset)
            is_member = torch.tensor([example in members for example in training])
            return matrix.fit(is_member[example_indices].to(training.device), self.settings.penalty)

        def fit_fold(fold_training: ExampleSet) -> SuperpixelSVM:
            unary = SuperpixelSVM(self.settings)
            unary.svm, unary.prior = fit_svm(fold_training), self.prior
            return unary

        self.svm = fit_svm(training)
        return cross_validate(fit_fold, split_folds(examples, self.settings.folds, generator), final=self)

    def forward(self, features: ImageFeatures) -> Tensor:
        scores = (self.svm(self._compute_histograms(features)) + self.prior).log_softmax(1)
        return scores.T.contiguous()[:, features.get_feature(segment_quickshift).to(scores.device)]

    def check_state(self, num_classes: int) -> StateChecks:
        settings = self.settings
        yield "settings", max(settings.bin_size, settings.stride, *settings.hops) <= MAX_SPATIAL_SIZE
        yield "prior", self.prior.shape == (num_classes,)
        yield "svm.support", self.svm.support.shape[1:] == (settings.words * len(settings.hops),)

    def _sample_superpixels(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> tuple[KernelMatrix, Tensor, Tensor]:
        """Sample superpixels equally from each class, in proportion to their pixel counts of that class.

        Return their kernel matrix, their example indices, and the logit offsets that correct the sample's
        class priors towards the true class areas.
        """
        num_classes, device = examples.num_classes, examples.device

        def find_majority_labels(example: TrainingExample) -> tuple[Tensor, ...]:
            superpixel_ids = example.features.get_feature(segment_quickshift, persistent=True)
            superpixel_count = int(superpixel_ids.max()) + 1
            return tuple(
                count_region_labels(superpixel_ids, example.mask.cpu(), superpixel_count, num_classes).max(1)
            )

        image_votes, image_labels = zip(
            *examples.map_examples(find_majority_labels, "Labelling"), strict=True
        )
        votes, labels = torch.cat(image_votes), torch.cat(image_labels)
        class_areas = labels.bincount(votes.double(), minlength=num_classes)
        max_count = min(self.settings.samples, MAX_TRAINING_SUPERPIXELS // int(class_areas.count_nonzero()))
        labels[votes == 0] = UNLABELLED
        is_sampled = torch.zeros_like(labels, dtype=torch.bool)
        is_sampled[sample_by_class(labels, torch.full([num_classes], max_count), generator, votes)] = True
        sample_masks = dict(zip(examples, is_sampled.split(list(map(len, image_votes))), strict=True))
        histograms = examples.map_examples(
            lambda example: self._compute_histograms(example.features)[sample_masks[example]],
            "Counting words",
        )
        matrix = KernelMatrix(torch.cat(histograms), labels[is_sampled].to(device), num_classes)
        example_indices = torch.repeat_interleave(torch.tensor(list(map(len, histograms))))
        sample_counts = labels[is_sampled].bincount(minlength=num_classes)
        prior_offsets = (class_areas.clamp(min=1) / sample_counts.clamp(min=1)).log().float()
        return matrix, example_indices, self.settings.prior * prior_offsets.to(device)

    def _compute_histograms(self, features: ImageFeatures) -> Tensor:
        settings, superpixel_ids = self.settings, features.get_feature(segment_quickshift)
        words = features["sift_words"][features.window.scale_down(settings.stride)]
        histograms = compute_neighbourhood_histograms(
            superpixel_ids, words, settings.stride, settings.words, settings.hops
        )
        return histograms.to(self.prior.device)


def compute_neighbourhood_histograms(
    superpixel_ids: Tensor, words: Tensor, stride: int, num_words: int, hops: Sequence[int]
) -> Tensor:
    """Compute each superpixel's visual-word histogram within each graph distance in `hops`.

    `superpixel_ids` is H×W, on the CPU, with N superpixels. `words` has one entry per cell of
    `stride`×`stride` pixels. Every pixel counts its cell's word, so no histogram is empty. The result is
    N×(len(hops)·num_words): each row sums to 1, divided equally among its neighbourhoods.
    """
    height, width = superpixel_ids.shape
    pixel_words = words.repeat_interleave(stride, 0)[:height].repeat_interleave(stride, 1)[:, :width]
    shape = int(superpixel_ids.max()) + 1, num_words
    counts = compute_joint_histogram(superpixel_ids, pixel_words, shape).float().numpy()
    adjacency = _build_adjacency_matrix(superpixel_ids.numpy())
    totals = [torch.from_numpy(sparse.linalg.matrix_power(adjacency, radius) @ counts) for radius in hops]
    return torch.cat([F.normalize(total, p=1) for total in totals], 1) / len(hops)


def _build_adjacency_matrix(superpixel_ids: np.ndarray) -> sparse.csr_array:
    """Return the 4-connected adjacency matrix with self-loops. It is boolean, so powers give reachability."""
    source_ids = np.concatenate([superpixel_ids[1:].ravel(), superpixel_ids[:, 1:].ravel()])
    target_ids = np.concatenate([superpixel_ids[:-1].ravel(), superpixel_ids[:, :-1].ravel()])
    is_boundary = source_ids != target_ids
    identity = sparse.eye_array(int(superpixel_ids.max()) + 1, dtype=bool, format="csr")
    edges = sparse.csr_array(
        (is_boundary[is_boundary], (source_ids[is_boundary], target_ids[is_boundary])), identity.shape
    )
    return identity + edges + edges.T
