"""The site graph of one image, and the builder to which potentials add their energy terms."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jcas_torch.field.solver.energy import CsrMatrix, Energy, sum_group_masses


@dataclass(frozen=True)
class SiteGraph:
    """N sites with L labels. The unit of area is a typical training image; of length, its square root."""

    costs: np.ndarray
    """L×N: each label's cost relative to the best label, in nats, times the site's area."""
    allowed: np.ndarray
    """L×N booleans."""
    areas: np.ndarray
    neighbours: CsrMatrix
    affinities: np.ndarray
    """F×E: each kind of affinity, for each entry of `neighbours`."""
    members: CsrMatrix
    """N×G: the mass that each site contributes to each group."""
    groups: dict[str, slice]
    """The range of group indices of each group kind."""
    totals: np.ndarray
    """Total mass of each group."""
    detections: np.ndarray
    """B×L: for each group of the kind `boxes`, the detector's score at its label, and zero elsewhere."""


class Labelling(NamedTuple):
    """A graph's N labels, and their G×L counts."""

    labels: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_labels(cls, graph: SiteGraph, labels: np.ndarray) -> "Labelling":
        return cls(labels, sum_group_masses(graph.members, labels, len(graph.totals), len(graph.costs)))


class EnergyBuilder:
    """Accumulates the terms of an `Energy`."""

    def __init__(self, graph: SiteGraph) -> None:
        self.graph = graph
        self.unary = np.where(graph.allowed, 0, np.inf)
        self.affinities = np.zeros_like(graph.neighbours.values)
        self.knot_tables = [(np.empty(0, np.int64), np.empty(0), np.empty((0, len(graph.costs))))]

    def add_knots(self, kind: str, knots: np.ndarray, slopes: np.ndarray) -> None:
        """Add Σ slopes · min(count, knots) over the groups of one kind: G×C knots with G×C×L slopes."""
        groups, columns = np.nonzero(slopes.any(2))
        self.knot_tables.append(
            (groups + self.graph.groups[kind].start, knots[groups, columns], slopes[groups, columns])
        )

    def build_energy(self) -> Energy:
        groups, knots, slopes = map(np.concatenate, zip(*self.knot_tables, strict=True))
        order = groups.argsort(kind="stable")
        knot_offsets = groups[order].searchsorted(np.arange(len(self.graph.totals) + 1))
        return Energy(
            self.unary,
            self.graph.neighbours._replace(values=self.affinities),
            self.graph.members,
            knot_offsets,
            knots[order],
            slopes[order],
        )
