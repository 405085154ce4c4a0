"""A field's potentials, and the weights of each of its stages."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from jcas_torch.constants import MIN_DENSE_COVERAGE
from jcas_torch.errors import InputError
from jcas_torch.field.graph.builder import MAX_HINGE_COST_NATS
from jcas_torch.field.learning.graph_example import FieldExample, LabelledGraph
from jcas_torch.field.learning.graph_pool import GraphPool, compute_worker_count
from jcas_torch.field.learning.training import UNARY_STAGE, StageTrainer
from jcas_torch.field.potentials import top_down
from jcas_torch.field.potentials.bottom_up import (
    PairwisePotential,
    Potential,
    PotentialSum,
    RobustPnPotential,
    UnaryPotential,
)
from jcas_torch.field.potentials.default_weights import DEFAULT_WEIGHT
from jcas_torch.field.settings import FieldSettings
from jcas_torch.field.solver.energy import sum_group_masses
from jcas_torch.field.solver.workers import EnergyMinimiser
from jcas_torch.runtime.distributed import DistributedContext
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks

POTENTIAL_KINDS = "pairwise", "cliques", "label_costs", "words", "colours", "areas"
"""Names of the potentials. Model files store their strengths in this order, so append new kinds."""

MAX_BOTTOM_UP_IMAGES = 100
"""Maximum number of images used to learn the bottom-up weights, of which there are few."""


class FieldModel(ResizableModule):
    """The weights of every stage, each in the same order: λ_U, then bottom-up, then top-down potentials."""

    def __init__(self, num_classes: int, settings: FieldSettings) -> None:
        super().__init__()
        self.num_classes, self.settings = num_classes, settings
        self.histograms: Tensor = nn.Buffer(torch.empty(0, settings.words))
        self.points: Tensor = nn.Buffer(torch.tensor(0.0))
        self.strengths: Tensor = nn.Buffer(torch.ones(len(POTENTIAL_KINDS)))
        weights = torch.full((self.get_potentials().size,), DEFAULT_WEIGHT)
        weights[0] = 1
        self.full = nn.Parameter(weights)
        self.bottom_up: Tensor = nn.Buffer(weights.clone())
        self.separate: Tensor = nn.Buffer(weights.clone())

    def get_potentials(self, point_count: float | None = None) -> PotentialSum:
        """Return the potentials for images with about `point_count` interest points.

        The default is `points`, which is zero until `fit`, so an unfitted field has no top-down potentials.
        """
        point_count = read_buffer(self.points) if point_count is None else point_count
        components: list[Potential] = [UnaryPotential(), PairwisePotential(len(self.settings.pairwise))]
        if self.settings.cliques:
            components.append(RobustPnPotential())
        components += top_down.build_top_down_potentials(
            self.settings, self.num_classes, point_count, self.histograms
        )
        return PotentialSum(components)

    def get_stage_weights(self) -> dict[str, np.ndarray]:
        """Return the weights of each learnt stage, and of the full field without each kind of potential."""
        stage_names = ("bottom_up", "separate", "full") if self.settings.separate else ("bottom_up", "full")
        stages = {name: getattr(self, name).detach().cpu().double().numpy() for name in stage_names}
        if not all(np.isfinite(weights).all() for weights in stages.values()):
            raise InputError("weights: some of the field's weights are infinite or NaN")
        # Graph cuts require w ≥ 0, which an optimiser step may have violated.
        stages = {name: weights.clip(min=0) for name, weights in stages.items()}
        for potential, block in self.get_potentials().iter_blocks():
            stages[get_ablation_stage(potential.name)] = weights = stages["full"].copy()
            weights[block] = 0
        return stages

    def check_state(self, num_classes: int) -> StateChecks:
        yield "points", self.points.ndim == 0 and self.points >= 0
        yield "histograms", self.histograms.shape[1:] == (self.settings.words,)
        yield "weights", self.bottom_up.shape == self.full.shape == (self.get_potentials().size,)

    def fit(
        self,
        graphs: Sequence[LabelledGraph],
        point_count: float,
        rng: np.random.Generator,
        ranks: DistributedContext,
        from_folds: bool,
    ) -> None:
        """Learn every stage from `graphs`, which have about `point_count` interest points each."""
        self.points.fill_(point_count)
        classes = np.empty(0)
        if self.settings.top_down == "histograms" and point_count:
            histograms, classes = _compute_training_histograms(graphs)
            self.histograms = histograms.to(self.points.device)
        # Ranks already share the work, no job is independent without validation, and workers use no GPU.
        can_use_workers = (
            ranks.world_size == 1
            and self.settings.validate_strengths
            and (self.histograms.is_cpu or not len(self.histograms))
        )
        worker_count = compute_worker_count(graphs) if can_use_workers else 0
        with closing(GraphPool(graphs, worker_count)) if worker_count else nullcontext() as pool:
            make_trainer = partial(
                StageTrainer,
                settings=self.settings,
                rng=rng,
                ranks=ranks,
                minimiser=EnergyMinimiser(),
                from_folds=from_folds,
                pool=pool,
            )
            self._fit_stages(make_trainer, graphs, classes)

    def _fit_stages(
        self,
        make_trainer: Callable[[PotentialSum, Sequence[LabelledGraph]], StageTrainer],
        graphs: Sequence[LabelledGraph],
        classes: np.ndarray,
    ) -> None:
        """Learn the weights of every stage. `classes` holds the label of each of the `histograms`."""
        potentials = self.get_potentials()
        bottom_up = make_trainer(potentials.bottom_up, graphs[:MAX_BOTTOM_UP_IMAGES]).fit_stage(UNARY_STAGE)
        # Scribbles do not show a class's extent: top-down weights would pass validation but lower accuracy.
        graphs = [
            labelled_graph for labelled_graph in graphs if labelled_graph.coverage >= MIN_DENSE_COVERAGE
        ]
        full = make_trainer(potentials, graphs).fit_stage(bottom_up)
        separate = bottom_up.weights
        if self.settings.separate and len(classes):
            svm_potential = self._fit_separate_classifiers(potentials, classes)
            weights = (
                make_trainer(PotentialSum([*potentials.bottom_up.components, svm_potential]), graphs)
                .fit_stage(bottom_up)
                .weights
            )
            separate = np.append(weights[:-1], weights[-1] * svm_potential.proportions)

        def pad_weights(weights: np.ndarray) -> Tensor:
            return self.points.new_tensor(np.pad(weights, (0, potentials.size - len(weights))))

        self.bottom_up = pad_weights(bottom_up.weights)
        self.separate = pad_weights(separate)
        self.full.data = pad_weights(full.weights)
        self.strengths = self.points.new_tensor([full.strengths.get(kind, 0) for kind in POTENTIAL_KINDS])

    def compute_hinge_loss(
        self, labelled_graph: LabelledGraph, sites: np.ndarray, calibrated_logits: Tensor
    ) -> Tensor:
        """Compute the maximum over labellings x of loss(x) + E(ground truth) − E(x).

        It is differentiable in the weights and in the L×H×W `calibrated_logits`, which are in nats.
        """
        # An optimiser step may have violated w ≥ 0. Projecting in place lets a weight at zero increase again.
        self.full.data.clamp_(min=0)
        example = FieldExample(labelled_graph, self.get_potentials())
        pair = example.find_most_violating_labels(self.get_stage_weights()["full"])
        labels = torch.from_numpy(np.stack(pair)[:, sites]).to(calibrated_logits.device).long()
        costs = (calibrated_logits.amax(0).detach() - calibrated_logits.gather(0, labels)).clamp(
            max=MAX_HINGE_COST_NATS
        )
        unary = (costs[0] - costs[1]).mean() * labelled_graph.graph.areas.sum()
        features = torch.cat([unary[None], unary.new_tensor(example.compute_features(pair)[1:])])
        return (example.compute_loss(pair) - (self.full.to(features) * features).sum()).relu()

    def _fit_separate_classifiers(
        self, potentials: PotentialSum, classes: np.ndarray
    ) -> top_down.FixedRatioPotential:
        """Fit the SVMs, and return their costs as fixed ratios of b[l] and a[l,s], the last two `potentials`.

        A decision value of 1 equals one label cost.
        """
        mean_mass = self.histograms.sum(1).mean().item()
        costs = top_down.fit_one_vs_rest(self.histograms / mean_mass, classes, self.num_classes)
        *_, label_costs, kernel = potentials.components
        kernel_scale = cast(top_down.HistogramPotential, kernel).scale
        kernel_weights = costs[:, :-1].ravel() / mean_mass * top_down.LABEL_COST / kernel_scale
        return top_down.FixedRatioPotential([label_costs, kernel], np.append(costs[:, -1], kernel_weights))


def get_ablation_stage(kind: str) -> str:
    """Return the name of the stage that disables the potential `kind`."""
    return f"without_{kind}"


def _compute_training_histograms(graphs: Sequence[LabelledGraph]) -> tuple[Tensor, np.ndarray]:
    """Return the S×K word histograms of each class in each image, and their S class labels."""
    histograms = []
    for graph, pixel_counts, *_ in graphs:
        # Unlabelled sites get an extra label, whose counts are dropped.
        true_labels = np.where(pixel_counts.any(0), pixel_counts.argmax(0), len(pixel_counts)).astype(
            np.uint8
        )
        histograms.append(
            sum_group_masses(graph.members, true_labels, len(graph.totals), len(pixel_counts) + 1)[
                graph.groups["words"], :-1
            ].T
        )
    stacked = np.stack(histograms)
    is_present = stacked.any(2)
    return torch.from_numpy(stacked[is_present]).float(), np.nonzero(is_present)[1]
