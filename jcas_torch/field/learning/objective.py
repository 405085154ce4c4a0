"""The structured SVM of JCaS eq. 19: minimise ½‖w‖² + (μ/N) Σ hinge, over w ≥ 0."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from pydantic import PositiveFloat

from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.threads import map_in_threads
from jcas_torch.settings import Settings


class StructuredExample(Protocol):
    """A learner's interface to one labelled input. The energy of a labelling is w · features."""

    def compute_features(self, labels: Any) -> np.ndarray:
        """Return Ψ(labels) − Ψ(ground truth)."""

    def compute_loss(self, labels: Any) -> float:
        """Return the margin by which the energy of `labels` should exceed that of the ground truth."""

    def find_most_violating_labels(self, weights: np.ndarray) -> Any:
        """Return the labelling that minimises energy minus loss (eq. 21)."""


class MarginConstraint(NamedTuple):
    """The constraint w · features ≥ loss − slack."""

    features: np.ndarray
    loss: float

    def compute_violation(self, weights: np.ndarray) -> float:
        return self.loss - float(weights @ self.features)


def find_most_violated_constraint(example: StructuredExample, weights: np.ndarray) -> MarginConstraint:
    """Return the constraint whose violation is the hinge loss of `example`.

    If no constraint is violated, return the ground truth's, which is zero.
    """
    labels = example.find_most_violating_labels(weights)
    constraint = MarginConstraint(example.compute_features(labels), example.compute_loss(labels))
    return (
        constraint
        if constraint.compute_violation(weights) > 0
        else MarginConstraint(np.zeros_like(weights), 0.0)
    )


def find_most_violated_constraints(
    examples: Sequence[StructuredExample], weights: np.ndarray
) -> list[MarginConstraint]:
    """Find the most violated constraint of each of `examples`, in parallel threads."""
    return map_in_threads(lambda example: find_most_violated_constraint(example, weights), examples)


class StructuredLearner(Settings):
    """Base class of the optimisers of the structured SVM objective."""

    mu: PositiveFloat = 1e6
    """Weight of the mean hinge against the regulariser. Large, as each top-down weight has a small effect."""

    @abstractmethod
    def learn_weights(
        self,
        examples: Sequence[StructuredExample],
        initial_weights: np.ndarray,
        rng: np.random.Generator,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> np.ndarray:
        """Return non-negative weights, starting from `initial_weights`. Collective over all `ranks`."""
