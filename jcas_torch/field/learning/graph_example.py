"""Labelled graphs, and their adapter for the structured SVM learners."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jcas_torch.constants import MIN_DENSE_COVERAGE
from jcas_torch.features.examples import group_items
from jcas_torch.field.graph.site_graph import SiteGraph
from jcas_torch.field.potentials.bottom_up import PotentialSum
from jcas_torch.field.solver.energy import Energy
from jcas_torch.field.solver.expansion import minimise_energy


class LabelledGraph(NamedTuple):
    """A graph with the L×N ground-truth pixel counts of each class in each site."""

    graph: SiteGraph
    pixel_counts: np.ndarray
    coverage: float
    """Fraction of the pixels that are labelled."""
    group_id: int | None = None
    """Group id that the image shares with its near-duplicates."""

    @classmethod
    def from_mask(
        cls, graph: SiteGraph, sites: np.ndarray, mask: np.ndarray, group_id: int | None = None
    ) -> "LabelledGraph":
        num_classes, site_count = graph.costs.shape
        joint_indices = np.minimum(mask, num_classes).astype(np.int64) * site_count + sites
        counts = np.bincount(joint_indices.ravel(), minlength=(num_classes + 1) * site_count)
        pixel_counts = counts.reshape(-1, site_count)[:-1]
        return cls(graph, pixel_counts.astype(np.float32), pixel_counts.sum() / mask.size, group_id)

    def compute_confusion(self, labels: np.ndarray) -> np.ndarray:
        """Count pixels by true class (rows) and by their site's label (columns)."""
        return np.stack([np.bincount(labels, row, len(self.pixel_counts)) for row in self.pixel_counts])


def group_graphs(graphs: Iterable[LabelledGraph]) -> list[list[int]]:
    """Return the indices of `graphs`, in one list for each distinct image and its near-duplicates."""
    return group_items({index: graph.group_id for index, graph in enumerate(graphs)})


def has_only_scribbles(graphs: Iterable[LabelledGraph]) -> bool:
    return all(labelled_graph.coverage < MIN_DENSE_COVERAGE for labelled_graph in graphs)


class LabellingPair(NamedTuple):
    """A candidate labelling, and the ground-truth labelling that it is compared with."""

    candidate: np.ndarray
    ground_truth: np.ndarray


class FieldExample:
    """A structured SVM example in which a site's ground truth is its majority class.

    Unlabelled sites are latent: inference imputes them again for each weight vector. A cached imputation
    would train the field to reproduce it, and with scribbles it covers nearly the whole image.
    """

    def __init__(
        self,
        labelled_graph: LabelledGraph,
        potentials: PotentialSum,
        minimiser: Callable[[Energy], np.ndarray] = minimise_energy,
    ) -> None:
        self.graph, self.potentials, self.minimiser = labelled_graph.graph, potentials, minimiser
        areas = self.graph.areas
        majority_labels = labelled_graph.pixel_counts.argmax(0)
        is_labelled = labelled_graph.pixel_counts.any(0)
        self.site_indices = np.arange(len(areas))
        # No weights can produce an excluded label, so a site whose true label is excluded is unlabelled.
        is_supervised = is_labelled & self.graph.allowed[majority_labels, self.site_indices]
        self.is_incorrect = is_supervised & (
            np.arange(len(labelled_graph.pixel_counts))[:, None] != majority_labels
        )
        # Eq. 18, with each site weighted by its area.
        class_areas = np.bincount(majority_labels, areas * is_labelled)[majority_labels]
        self.losses = np.divide(areas, class_areas, np.zeros(len(areas)), where=is_supervised)

    def compute_features(self, labels: LabellingPair) -> np.ndarray:
        candidate_features, true_features = (
            self.potentials.compute_features(self.graph, labelling) for labelling in labels
        )
        return candidate_features - true_features

    def compute_loss(self, labels: LabellingPair) -> float:
        return float(self.losses @ self.is_incorrect[labels.candidate, self.site_indices])

    def find_most_violating_labels(self, weights: np.ndarray) -> LabellingPair:
        energy = self.potentials.build_energy(self.graph, weights)
        augmented = energy._replace(unary=energy.unary - self.is_incorrect * self.losses)
        clamped = energy._replace(unary=np.where(self.is_incorrect, np.inf, energy.unary))
        return LabellingPair(candidate=self.minimiser(augmented), ground_truth=self.minimiser(clamped))
