"""The paper's learner (§4.2): find violated constraints, then solve the resulting quadratic program."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from scipy import sparse

from jcas_torch.field.learning.objective import (
    MarginConstraint,
    StructuredExample,
    StructuredLearner,
    find_most_violated_constraints,
)
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.utils.progress import track_progress

MAX_SLACK_VARIABLES = 8
"""Above this example count, several share a slack. The optimum is the same, and the program stays small."""

MAX_CACHED_SOLVES = 4
"""Maximum number of solves over the cached labellings before inference runs again."""

MAX_INACTIVE_SOLVES = 8
"""A plane that is inactive for this many solves is removed from the program. The cache can restore it."""


class CuttingPlane(StructuredLearner):
    """Cutting planes over a cache of every labelling found so far."""

    kind: Literal["cutting_plane"] = "cutting_plane"
    rounds: PositiveInt = 15
    """Maximum number of inference passes over the examples."""
    tolerance: PositiveFloat = 1e-3
    """Stop when the relative gap between the objective and its lower bound is at most this."""

    def learn_weights(
        self,
        examples: Sequence[StructuredExample],
        initial_weights: np.ndarray,
        rng: np.random.Generator,
        ranks: DistributedContext = SINGLE_PROCESS,
    ) -> np.ndarray:
        caches = [_ConstraintCache(len(initial_weights)) for _ in examples]
        program = _QuadraticProgram(min(MAX_SLACK_VARIABLES, len(examples)), self.mu / len(examples))

        def refine_weights(weights: np.ndarray) -> np.ndarray | None:
            """Return the best weights for the cached labellings, or None if `weights` is within tolerance."""
            for iteration in range(MAX_CACHED_SOLVES):
                planes = [
                    _sum_most_violated_constraints(caches[slack :: program.slack_count], weights)
                    for slack in range(program.slack_count)
                ]
                objective = weights @ weights / 2 + program.penalty * sum(
                    plane.compute_violation(weights) for plane in planes
                )
                if objective - program.lower_bound <= self.tolerance * objective:
                    return weights if iteration else None
                weights = program.solve_with_planes(planes)
            return weights

        weights = initial_weights
        for _ in track_progress(range(self.rounds), "Learning the field"):
            constraints = ranks.map_items(partial(find_most_violated_constraints, weights=weights), examples)
            for cache, constraint in zip(caches, constraints, strict=True):
                cache.add_constraint(constraint)
            if (refined_weights := ranks.run_on_rank_zero(partial(refine_weights, weights))) is None:
                break
            weights = refined_weights
        return weights


class _ConstraintCache:
    """One example's constraints, stored sparsely: a labelling changes only its own classes' features."""

    def __init__(self, weight_count: int) -> None:
        self.features, self.losses = sparse.csr_array((0, weight_count)), np.empty(0)

    def add_constraint(self, constraint: MarginConstraint) -> None:
        self.features = sparse.vstack([self.features, sparse.csr_array(constraint.features[None])])
        self.losses = np.append(self.losses, constraint.loss)


def _sum_most_violated_constraints(
    caches: Sequence[_ConstraintCache], weights: np.ndarray
) -> MarginConstraint:
    """Sum the most violated constraint of each cache."""
    features, loss = np.zeros_like(weights), 0.0
    for cache in caches:
        violations = cache.losses - cache.features @ weights
        if violations[max_index := violations.argmax()] > 0:
            features += cache.features[max_index].toarray()
            loss += cache.losses[max_index]
    return MarginConstraint(features, loss)


class _QuadraticProgram:
    """Minimise ½‖w‖² + `penalty` · Σ slack, subject to the planes, w ≥ 0 and slack ≥ 0."""

    def __init__(self, slack_count: int, penalty: float) -> None:
        self.slack_count, self.penalty, self.lower_bound = slack_count, penalty, -np.inf
        self.planes: list[MarginConstraint] = []
        self.slack_indices, self.inactive_counts = np.empty(0, int), np.empty(0, int)

    def solve_with_planes(self, planes: Sequence[MarginConstraint]) -> np.ndarray:
        """Add `planes`, one per slack variable, and return the optimal weights."""
        import clarabel

        active_indices = np.flatnonzero(self.inactive_counts < MAX_INACTIVE_SOLVES)
        self.planes = [*(self.planes[index] for index in active_indices), *planes]
        self.slack_indices = np.append(self.slack_indices[active_indices], range(self.slack_count))
        self.inactive_counts = np.append(self.inactive_counts[active_indices], [0] * self.slack_count)

        weight_count = len(planes[0].features)
        rows = np.hstack(
            [[plane.features for plane in self.planes], np.eye(self.slack_count)[self.slack_indices]]
        )
        lower_bounds = np.append(
            [plane.loss for plane in self.planes], np.zeros(weight_count + self.slack_count)
        )
        is_weight = (np.arange(weight_count + self.slack_count) < weight_count).astype(float)
        options = clarabel.DefaultSettings()
        options.verbose, options.max_threads = False, 1
        solution = clarabel.DefaultSolver(
            sparse.diags(is_weight, format="csc"),
            self.penalty * (1 - is_weight),
            -sparse.vstack(
                [sparse.csc_matrix(rows), sparse.eye(weight_count + self.slack_count)], format="csc"
            ),
            -lower_bounds,
            [clarabel.NonnegativeConeT(len(lower_bounds))],
            options,
        ).solve()
        if solution.status not in (clarabel.SolverStatus.Solved, clarabel.SolverStatus.AlmostSolved):
            raise RuntimeError(f"the cutting-plane program was not solved: {solution.status}")
        self.inactive_counts = np.where(
            np.array(solution.z[: len(rows)]) > 1e-5 * self.penalty, 0, self.inactive_counts + 1
        )
        self.lower_bound = solution.obj_val
        return np.maximum(0, solution.x[:weight_count])
