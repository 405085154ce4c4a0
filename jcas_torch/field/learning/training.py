"""Stage-wise learning of a field's weights from labelled graphs, and validation of their strengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import batched, product
from typing import NamedTuple

import numpy as np
import torch

from jcas_torch.field.learning.graph_example import (
    FieldExample,
    LabelledGraph,
    group_graphs,
    has_only_scribbles,
)
from jcas_torch.field.learning.graph_pool import GraphJob, GraphPool
from jcas_torch.field.learning.objective import StructuredLearner
from jcas_torch.field.potentials.bottom_up import PotentialSum
from jcas_torch.field.potentials.default_weights import compute_default_weights
from jcas_torch.field.settings import FieldSettings
from jcas_torch.field.solver.energy import Energy
from jcas_torch.field.solver.expansion import minimise_energy
from jcas_torch.field.solver.workers import EnergyMinimiser
from jcas_torch.metrics import compute_gain_lower_bound
from jcas_torch.model_selection.cross_validation import assign_folds
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.scheduler import WorkEstimate, map_images

MIN_LEARNER_GROUPS, MIN_RELIABLE_GROUPS = 4, 16
"""The learner needs `MIN_LEARNER_GROUPS` distinct images.

With fewer than `MIN_RELIABLE_GROUPS`, its gain must exceed `STANDARD_ERROR_MARGIN` standard errors.
"""

FOLD_COUNT = 2

MAX_VALIDATION_IMAGES = 200
"""Maximum number of images used for validation."""

IMAGES_PER_JOB = 3
"""Images validated by one job of a `GraphPool`. Fewer add round trips, and more unbalance the cores."""

MIN_UNARY_WEIGHT = 0.02
"""Weights are divided by λ_U, or by this value if the learnt λ_U is smaller."""


PotentialStrengths = dict[str, float]

MAX_STRENGTH = 8
"""Maximum factor by which a kind's weights are multiplied or divided, unless they are set to zero."""

STANDARD_ERROR_MARGIN = 1.0
"""A change is accepted only if its gain exceeds this many standard errors."""

MIN_SCRIBBLE_GAIN = 2.0
"""The further mIoU that a change must gain on scribbles, which omit most pixels that smoothing corrects."""


class ValidationResult(NamedTuple):
    strengths: PotentialStrengths
    confusions: np.ndarray
    """The confusion matrix of each image with `strengths`."""


class FittedStage(NamedTuple):
    """The learnt weights of one stage, and the strength of each kind of potential."""

    weights: np.ndarray
    """The first is λ_U = 1. The strengths are already applied."""
    strengths: PotentialStrengths


UNARY_STAGE = FittedStage(np.ones(1), {})
"""The stage with only the unary term, from which the other stages are initialised."""


@dataclass
class StageTrainer:
    """Learns the weights of one stage's `potentials` from `graphs`."""

    potentials: PotentialSum
    graphs: Sequence[LabelledGraph]
    settings: FieldSettings
    rng: np.random.Generator
    ranks: DistributedContext
    minimiser: EnergyMinimiser
    from_folds: bool
    """Whether the logits come from fold models. Small folds have class biases that the final model lacks."""
    pool: GraphPool | None = None
    """Worker processes that hold `graphs`. Without them, threads share the work."""

    def fit_stage(self, base_stage: FittedStage) -> FittedStage:
        """Fit the stage, starting from `base_stage`, whose weights are a prefix of this stage's weights."""
        initial_weights = np.pad(base_stage.weights, (0, self.potentials.size - len(base_stage.weights)))
        kinds = [potential.name for potential in self.potentials.components[1:]]
        if self.potentials.size == len(base_stage.weights) or not self.graphs:
            return FittedStage(initial_weights, dict.fromkeys(kinds, 0.0) | base_stage.strengths)
        if not self.settings.validate_strengths:
            (weights,) = self._learn_weights([self.graphs], initial_weights)
            return FittedStage(weights, dict.fromkeys(kinds, 1.0))

        strengths = dict.fromkeys(base_stage.strengths, 1.0)
        for potential, block in list(self.potentials.iter_blocks())[1 + len(strengths) :]:
            initial_weights[block] = compute_default_weights(potential, self.graphs, self.settings)
            if potential.top_down:
                # These defaults offset the smoothing. Without it, they would only enlarge the rare classes.
                initial_weights[block] *= min(1, base_stage.strengths["pairwise"])
            strengths[potential.name] = float(initial_weights[block].any())
        new_kind_groups = [[kind] for kind in kinds if kind not in base_stage.strengths]
        top_down_kinds = [potential.name for potential in self.potentials.components if potential.top_down]
        # Stronger top-down weights would correct the folds' biases, and bias the final model the other way.
        has_fold_biases = self.from_folds and bool(top_down_kinds)
        max_strength = 1 if has_fold_biases else MAX_STRENGTH
        default_result = self._select_strengths(
            [initial_weights] * len(self.graphs), strengths, new_kind_groups, max_strength
        )
        stage = FittedStage(
            initial_weights * self._expand_strengths(default_result.strengths),
            default_result.strengths | base_stage.strengths,
        )
        groups = group_graphs(self.graphs)
        is_unreliable = has_only_scribbles(self.graphs) or has_fold_biases
        if len(groups) < (MIN_RELIABLE_GROUPS if is_unreliable else MIN_LEARNER_GROUPS):
            return stage

        class_areas = torch.from_numpy(np.stack([graph.pixel_counts.sum(1) for graph in self.graphs]))
        generator = torch.Generator().manual_seed(int(self.rng.integers(1 << 31)))
        fold_by_index = assign_folds(groups, [class_areas[group] for group in groups], FOLD_COUNT, generator)
        training_splits = [
            [labelled_graph for i, labelled_graph in enumerate(self.graphs) if fold_by_index[i] != fold]
            for fold in range(FOLD_COUNT)
        ]
        fold_weights = self._learn_weights(training_splits, stage.weights)
        # The top-down kinds offset each other's biases, so they are scaled together.
        kind_groups = [top_down_kinds, *([kind] for kind in kinds if kind not in top_down_kinds)]
        held_out_weights = [fold_weights[fold_by_index[i]] for i in range(len(self.graphs))]
        learnt_result = self._select_strengths(held_out_weights, dict.fromkeys(kinds, 1.0), kind_groups)
        # Each fold trains on half of the images, so it already underestimates the gain of the mean weights.
        standard_errors = 0 if len(groups) >= MIN_RELIABLE_GROUPS else STANDARD_ERROR_MARGIN
        if (
            compute_gain_lower_bound(learnt_result.confusions, default_result.confusions, standard_errors)
            <= 0
        ):
            return stage
        # The mean of the folds' weights uses every image, and overfits less than a refit on all images.
        return FittedStage(
            np.mean(fold_weights, 0) * self._expand_strengths(learnt_result.strengths),
            learnt_result.strengths,
        )

    def _learn_weights(
        self, training_splits: Sequence[Sequence[LabelledGraph]], initial_weights: np.ndarray
    ) -> list[np.ndarray]:
        """Return the weights learnt from each of `training_splits`."""
        learn_weights = partial(
            _learn_normalised_weights, self.settings.learner, self.potentials, initial_weights
        )
        splits = list(zip(self.rng.spawn(len(training_splits)), training_splits, strict=True))
        if self.pool:
            return self.pool.run_jobs(
                [GraphJob(partial(learn_weights, rng), graphs) for rng, graphs in splits]
            )
        return [learn_weights(rng, graphs, self.minimiser, self.ranks) for rng, graphs in splits]

    def _select_strengths(
        self,
        weights: Sequence[np.ndarray],
        initial_strengths: PotentialStrengths,
        kind_groups: Sequence[Sequence[str]],
        max_strength: float = MAX_STRENGTH,
    ) -> ValidationResult:
        """Select the strengths. `weights` has one vector per graph, which was not learnt from that graph."""

        def compute_confusions(strengths: PotentialStrengths) -> np.ndarray:
            factors = self._expand_strengths(strengths)
            return self._compute_confusions([vector * factors for vector in weights[:MAX_VALIDATION_IMAGES]])

        # Scribbles exclude boundary pixels: they can show that smoothing is harmful, but not that it is safe.
        if has_only_scribbles(self.graphs):
            return select_strengths(
                initial_strengths, kind_groups, compute_confusions, max_strength=1, min_gain=MIN_SCRIBBLE_GAIN
            )
        return select_strengths(initial_strengths, kind_groups, compute_confusions, max_strength)

    def _compute_confusions(self, weights: Sequence[np.ndarray]) -> np.ndarray:
        """Return the confusion matrices of the first graphs, each with its vector of `weights`."""

        def select_batch(indices: Sequence[int]) -> tuple[list[np.ndarray], list[LabelledGraph]]:
            return [weights[index] for index in indices], [self.graphs[index] for index in indices]

        indices, title = range(len(weights)), "Validating the field"
        if self.pool:
            jobs = [
                GraphJob(partial(_validate_weights, self.potentials, vectors), graphs)
                for vectors, graphs in map(select_batch, batched(indices, IMAGES_PER_JOB))
            ]
            return np.concatenate(self.pool.run_jobs(jobs, title))
        matrices = map_images(
            lambda batch: _validate_weights(self.potentials, *select_batch(batch), self.minimiser),
            indices,
            self._estimate_work,
            title,
            ranks=self.ranks,
        )
        return np.stack(list(matrices))

    def _estimate_work(self, graph_index: int) -> WorkEstimate:
        class_count, site_count = self.graphs[graph_index].pixel_counts.shape
        return WorkEstimate((1, site_count), class_count)

    def _expand_strengths(self, strengths: PotentialStrengths) -> np.ndarray:
        """Return the strength of each weight."""
        return np.concatenate(
            [
                np.full(potential.size, strengths.get(potential.name, 1.0))
                for potential in self.potentials.components
            ]
        )


def _learn_normalised_weights(
    learner: StructuredLearner,
    potentials: PotentialSum,
    initial_weights: np.ndarray,
    rng: np.random.Generator,
    graphs: Sequence[LabelledGraph],
    minimiser: Callable[[Energy], np.ndarray] = minimise_energy,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> np.ndarray:
    """Learn weights from `graphs`, and divide them by λ_U."""
    examples = [FieldExample(labelled_graph, potentials, minimiser) for labelled_graph in graphs]
    weights = learner.learn_weights(examples, initial_weights, rng, ranks)
    return np.append(1, weights[1:] / max(weights[0], MIN_UNARY_WEIGHT))


def _validate_weights(
    potentials: PotentialSum,
    weights: Sequence[np.ndarray],
    graphs: Sequence[LabelledGraph],
    minimiser: Callable[[Energy], np.ndarray] = minimise_energy,
) -> list[np.ndarray]:
    """Return the confusion matrix of each of `graphs`, labelled with its vector of `weights`."""
    return [
        labelled_graph.compute_confusion(minimiser(potentials.build_energy(labelled_graph.graph, vector)))
        for labelled_graph, vector in zip(graphs, weights, strict=True)
    ]


def select_strengths(
    initial_strengths: PotentialStrengths,
    kind_groups: Sequence[Sequence[str]],
    compute_confusions: Callable[[PotentialStrengths], np.ndarray],
    max_strength: float = MAX_STRENGTH,
    min_gain: float = 0,
) -> ValidationResult:
    """Scale each of `kind_groups` by powers of two, or by zero, while it significantly exceeds `min_gain`."""

    @cache
    def evaluate_strengths(*values: float) -> ValidationResult:
        strengths = dict(zip(initial_strengths, values, strict=True))
        return ValidationResult(strengths, compute_confusions(strengths))

    best = evaluate_strengths(*initial_strengths.values())
    for group, factor in product(kind_groups, (0.5, 2, 0)):
        while True:
            values = [value * (factor if kind in group else 1) for kind, value in best.strengths.items()]
            if not all(value == 0 or 1 / MAX_STRENGTH <= value <= max_strength for value in values):
                break
            candidate = evaluate_strengths(*values)
            gain = compute_gain_lower_bound(candidate.confusions, best.confusions, STANDARD_ERROR_MARGIN)
            if not gain > min_gain:
                break
            best = candidate
    return best
