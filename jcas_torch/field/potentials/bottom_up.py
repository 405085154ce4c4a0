"""The `Potential` protocol, and the bottom-up potentials.

Each scales its features so that useful weights are about 1, because the learners treat all weights equally.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from jcas_torch.field.graph.site_graph import EnergyBuilder, Labelling, SiteGraph
from jcas_torch.field.solver.energy import Energy


class Potential(Protocol):
    """One term of the energy, linear in its own non-negative weights."""

    name: str
    size: int
    description: str
    """One sentence that describes the potential in the report."""
    top_down: bool
    """Whether the term depends on a class's whole extent, and so can be learnt only from dense masks."""

    @property
    def inputs(self) -> Sequence[str]:
        """The group kinds that it reads from a graph. Only kinds that some potential reads are built."""

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        """Return this term's block of the joint feature vector."""

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        """Add weights · features to `energy_builder`."""


class PotentialSum:
    """A sum of potentials, whose weights are concatenated in one vector."""

    def __init__(self, components: Sequence[Potential]) -> None:
        self.components = list(components)
        self.size = sum(potential.size for potential in components)

    @property
    def inputs(self) -> set[str]:
        return {kind for potential in self.components for kind in potential.inputs}

    @property
    def bottom_up(self) -> "PotentialSum":
        """The bottom-up potentials, which precede the top-down ones in `components`."""
        return PotentialSum([potential for potential in self.components if not potential.top_down])

    def iter_blocks(self) -> Iterator[tuple[Potential, slice]]:
        start = 0
        for potential in self.components:
            yield potential, slice(start, start := start + potential.size)

    def compute_features(self, graph: SiteGraph, labels: np.ndarray) -> np.ndarray:
        """Return the joint feature vector Ψ."""
        labelling = Labelling.from_labels(graph, labels)
        return np.concatenate([potential.compute_features(graph, labelling) for potential in self.components])

    def build_energy(self, graph: SiteGraph, weights: np.ndarray) -> Energy:
        """Return the energy whose value is weights · Ψ."""
        energy_builder = EnergyBuilder(graph)
        for potential, block in self.iter_blocks():
            if weights[block].any():
                potential.add_terms(energy_builder, weights[block])
        return energy_builder.build_energy()


class UnaryPotential:
    """λ_U of eq. 1."""

    name, size, inputs, top_down = "unary", 1, (), False
    description = "A cost for each site, from its logits."

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        return graph.costs[labelling.labels, np.arange(len(graph.areas))].sum(keepdims=True, dtype=float)

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        energy_builder.unary += weights[0] * energy_builder.graph.costs


class PairwisePotential:
    """λ_P of eq. 1, one weight per affinity kind: a boundary costs the sum of the affinities that it cuts."""

    name, inputs, top_down = "pairwise", (), False
    description = "A cost for different labels on similar neighbours."
    FEATURE_SCALE = 0.02

    def __init__(self, kind_count: int) -> None:
        self.size = kind_count

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        is_cut = graph.neighbours.find_cut_entries(labelling.labels)
        return self.FEATURE_SCALE * graph.affinities.compress(is_cut, 1).sum(1, dtype=float) / 2

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        scaled_weights = (self.FEATURE_SCALE * weights).astype(np.float32)
        # `@` would wake the BLAS threads, which then busy-wait on the other cores.
        energy_builder.affinities += np.einsum("k,ke", scaled_weights, energy_builder.graph.affinities)


class GroupPotential(ABC):
    """One weight on Σ slopes · min(count, knots), over the groups of the kind `name`."""

    name: str
    size, top_down = 1, False

    @abstractmethod
    def compute_knot_table(self, graph: SiteGraph) -> tuple[np.ndarray, np.ndarray]:
        """Return G×C knots, and their G×C×L slopes at weight 1."""

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        knots, slopes = self.compute_knot_table(graph)
        counts = labelling.counts[graph.groups[self.name], None]
        return (slopes * np.minimum(counts, knots[..., None])).sum().reshape(1)

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        knots, slopes = self.compute_knot_table(energy_builder.graph)
        energy_builder.add_knots(self.name, knots, weights[0] * slopes)


class RobustPnPotential(GroupPotential):
    """λ_C of eq. 1: a segment costs its area outside its majority label, up to a fraction Q of its area.

    Q is `TRUNCATION_FRACTION`. With Q < 0.5, at most one label can exceed the knot (1 − Q) · area, so the
    cost is Σ_l min(count_l, knot) minus a constant.
    """

    name, inputs = "cliques", ("cliques",)
    description = "A cost for mixed labels within a segment."
    TRUNCATION_FRACTION = 0.3

    def compute_knot_table(self, graph: SiteGraph) -> tuple[np.ndarray, np.ndarray]:
        knots = (1 - self.TRUNCATION_FRACTION) * graph.totals[graph.groups[self.name], None]
        return knots, np.ones((len(knots), 1, len(graph.costs)))


class BoxPotential(GroupPotential):
    """Remark 2: a detection costs score × its area outside its label, truncated at a fraction Q of its area.

    Q is `TRUNCATION_FRACTION`. Up to a constant, the cost is min(count, knot) − count for the box's label,
    with the knot at (1 − Q) · area. The counts sum to the area, so the other labels' counts replace −count.
    """

    name, inputs = "boxes", ("boxes",)
    description = "A cost for other labels inside a detector's box."
    TRUNCATION_FRACTION = 0.7
    FEATURE_SCALE = 4.0

    def compute_knot_table(self, graph: SiteGraph) -> tuple[np.ndarray, np.ndarray]:
        scores = self.FEATURE_SCALE * graph.detections
        knots = graph.totals[graph.groups[self.name], None] * [1 - self.TRUNCATION_FRACTION, 1]
        return knots, np.stack([scores, scores.sum(1, keepdims=True) - scores], 1)
