"""Projected subgradient descent."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt

from jcas_torch.field.learning.objective import (
    StructuredExample,
    StructuredLearner,
    find_most_violated_constraints,
)
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.utils.progress import track_progress

BATCH_SIZES, MIN_STEP_COUNT = (1, 2, 4, 8, 16), 200
"""Use the largest batch size that leaves `MIN_STEP_COUNT` steps, with at least one example per rank."""

CACHED_STEPS_PER_PASS = 200
"""The number of steps on the cached constraints during one pass of inference over the examples."""


class _AdaGrad:
    """Projected AdaGrad on eq. 19, with a weighted average of the iterates."""

    def __init__(self, initial_weights: np.ndarray, step_size: float, mu: float) -> None:
        self.weights, self.averaged_weights = initial_weights, initial_weights
        self.step_size, self.mu, self.averaged_count = step_size, mu, 0
        self.squared_gradient_sums = np.full_like(initial_weights, 1e-12)

    def take_step(self, mean_features: np.ndarray) -> None:
        """Update the weights, given the mean features of the constraints that they violate most."""
        gradient = self.weights - self.mu * mean_features
        self.squared_gradient_sums += gradient**2
        self.weights = np.maximum(
            0, self.weights - self.step_size * gradient / np.sqrt(self.squared_gradient_sums)
        )
        self.averaged_count += 1
        rate = 2 / (self.averaged_count + 1)
        self.averaged_weights = self.averaged_weights + rate * (self.weights - self.averaged_weights)


class Subgradient(StructuredLearner):
    """AdaGrad with iterate averaging. Each batch is divided among the ranks and threads."""

    kind: Literal["subgradient"] = "subgradient"
    passes: PositiveInt = 4
    step: PositiveFloat = 1.0
    """Size of each weight's first update. Features are scaled so that useful weights are about 1."""

    def learn_weights(
        self,
        examples: Sequence[StructuredExample],
        initial_weights: np.ndarray,
        rng: np.random.Generator,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> np.ndarray:
        optimiser = _AdaGrad(initial_weights, self.step, self.mu)
        has_enough_steps = self.passes * len(examples) >= MIN_STEP_COUNT
        descend = self._descend_stochastically if has_enough_steps else self._descend_on_cache
        descend(optimiser, examples, rng, ranks)
        return optimiser.averaged_weights

    def _descend_stochastically(
        self,
        optimiser: _AdaGrad,
        examples: Sequence[StructuredExample],
        rng: np.random.Generator,
        ranks: DistributedContext,
    ) -> None:
        """Take one step for each batch of inference."""
        for batch in track_progress(self._sample_batches(len(examples), rng, ranks), "Learning the field"):
            local_examples = [examples[index] for index in ranks.get_shard(batch)]
            constraints = find_most_violated_constraints(local_examples, optimiser.weights)
            features = torch.from_numpy(np.sum([constraint.features for constraint in constraints], 0))
            optimiser.take_step(ranks.sum_over_ranks(features).numpy() / len(batch))

    def _descend_on_cache(
        self,
        optimiser: _AdaGrad,
        examples: Sequence[StructuredExample],
        rng: np.random.Generator,
        ranks: DistributedContext,
    ) -> None:
        """Follow each inference by steps on all constraints found so far, which need no graph cuts.

        Few examples would otherwise give too few steps to converge.
        """
        indices = np.arange(len(examples))
        # An entry that is still zero is the ground truth's constraint, which bounds the hinge at zero.
        features = np.zeros((len(examples), self.passes + 1, len(optimiser.weights)))
        losses = np.zeros(features.shape[:2])
        for pass_index in track_progress(range(self.passes), "Learning the field"):
            # The first steps need a constraint of every example.
            batch_size = ranks.world_size if pass_index else len(examples)
            for batch in batched(rng.permutation(indices), batch_size):
                find_constraints = partial(find_most_violated_constraints, weights=optimiser.averaged_weights)
                constraints = ranks.map_items(find_constraints, [examples[index] for index in batch])
                for index, constraint in zip(batch, constraints, strict=True):
                    features[index, pass_index], losses[index, pass_index] = constraint
                optimiser.averaged_count = 0  # Earlier iterates did not see the new constraints.
                for _ in range(math.ceil(CACHED_STEPS_PER_PASS * len(batch) / len(examples))):
                    violations = losses - features @ optimiser.weights
                    optimiser.take_step(features[indices, violations.argmax(1)].mean(0))

    def _sample_batches(
        self, example_count: int, rng: np.random.Generator, ranks: DistributedContext
    ) -> list[list[int]]:
        """Return each step's example indices. They, and so the weights, are independent of core count."""
        sample_count = self.passes * example_count
        batch_size = max(
            ranks.world_size,
            *(
                candidate_size
                for candidate_size in BATCH_SIZES
                if candidate_size == 1 or sample_count // candidate_size >= MIN_STEP_COUNT
            ),
        )
        index_count = max(math.ceil(sample_count / batch_size), MIN_STEP_COUNT) * batch_size
        order = np.concatenate([rng.permutation(example_count) for _ in range(0, index_count, example_count)])
        return order[:index_count].reshape(-1, batch_size).tolist()
