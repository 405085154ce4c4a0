"""Logistic regression on the patch embeddings of a pretrained backbone."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample, make_generator_factory, sample_rows
from jcas_torch.features.grid import CellGrid
from jcas_torch.model_selection.cross_validation import OutOfFoldModels, cross_validate, split_folds
from jcas_torch.serialization.module import StateChecks
from jcas_torch.unary.base import Unary
from jcas_torch.unary.histograms import count_region_labels

MAX_TRAINING_PATCHES = 60_000
"""The maximum number of training patches."""

MAX_LBFGS_ITERATIONS = 40

WEIGHT_DECAY = 250.0
"""The weight of ½‖w‖² relative to the loss summed over patches, for features of unit variance."""

PatchSamples = Mapping[TrainingExample, tuple[Tensor, Tensor]]
"""The sampled patches of each example: N×D embeddings and N×L weighted targets."""


class LinearProbe(Unary):
    """Uses the `patches` feature. The weight of a class is `frequency ** -balance`."""

    fold_count = 4

    def __init__(self, balance: float = 0.5) -> None:
        super().__init__()
        self.balance = balance
        self.weights: Tensor = nn.Buffer(torch.empty(0, 0))
        """(D + 1)×L, with the bias last."""

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels[Unary]:
        samples = self._sample_examples(examples.training.labelled, generator)
        self.weights = fit_logistic_regression(samples)

        def fit_fold(training: ExampleSet) -> LinearProbe:
            probe = LinearProbe(self.balance)
            weights = fit_logistic_regression({example: samples[example] for example in training})
            # A class absent from the fold's training data keeps the weights fitted on all the data.
            probe.weights = torch.where(
                training.class_pixel_counts.any(0).to(training.device), weights, self.weights
            )
            return probe

        return cross_validate(fit_fold, split_folds(examples, self.fold_count, generator), final=self)

    def forward(self, features: ImageFeatures) -> Tensor:
        return CellGrid(1).sample_maps(
            features.full_image.get_feature(self._compute_patch_logits),
            features.full_image.size,
            features.window,
        )

    def check_state(self, num_classes: int) -> StateChecks:
        yield "weights", self.weights.shape[1:] == (num_classes,)

    def _compute_patch_logits(self, features: ImageFeatures) -> Tensor:
        return features["patches"].project_vectors(self.weights)

    def _sample_examples(self, examples: ExampleSet, generator: torch.Generator) -> PatchSamples:
        make_generator = make_generator_factory(generator)
        patches_per_image = MAX_TRAINING_PATCHES // len(examples) + 1
        samples = examples.map_examples(
            lambda example: _sample_patches(
                example, examples.num_classes, patches_per_image, make_generator()
            ),
            "Sampling patches",
        )
        totals = torch.cat([class_fractions for _, class_fractions in samples]).sum(0)
        weights = totals.clamp(min=1) ** -self.balance
        weights *= totals.sum() / (totals @ weights)
        return {example: (x, y * weights) for example, (x, y) in zip(examples, samples, strict=True)}


def _sample_patches(
    example: TrainingExample, num_classes: int, max_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the embeddings of up to `max_count` labelled patches, and their normalised label histograms."""
    vectors = example.features["patches"].vectors
    (rows, columns), mask = vectors.shape[:2], example.mask.to(vectors.device)
    y, x = (
        torch.arange(size, device=mask.device) * patch_count // size
        for size, patch_count in zip(mask.shape, (rows, columns), strict=True)
    )
    counts = count_region_labels(y[:, None] * columns + x, mask, rows * columns, num_classes).float()
    sampled_indices = sample_rows(counts.any(1).nonzero()[:, 0], max_count, generator)
    return vectors.flatten(0, 1)[sampled_indices].float(), F.normalize(counts[sampled_indices], p=1)


def fit_logistic_regression(samples: PatchSamples) -> Tensor:
    """Return the weights that minimise the L2-regularised cross-entropy of `samples`."""
    x, y = (torch.cat(column) for column in zip(*samples.values(), strict=True))
    weights = x.new_zeros(x.shape[1] + 1, y.shape[1])
    mean, totals, y = x.mean(0), y.sum(1), y.T.contiguous()
    x = x - mean
    decay = WEIGHT_DECAY * x.square().mean().clamp(min=1e-12) * min(1, len(x) / 10_000) ** 0.5
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=MAX_LBFGS_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        # With the short class axis first, both matrix products are three times faster.
        log_probabilities = torch.addmm(weights[-1:].T, weights[:-1].T, x.T).log_softmax(0)
        errors = totals * log_probabilities.exp() - y
        weights.grad = torch.cat([(errors @ x).T + decay * weights[:-1], errors.sum(1)[None]]) / len(x)
        return (decay / 2 * weights[:-1].square().sum() - (y * log_probabilities).sum()) / len(x)

    optimizer.step(compute_loss)
    return torch.cat([weights[:-1], (weights[-1] - mean @ weights[:-1])[None]])
