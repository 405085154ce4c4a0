"""Top-down potentials: the classification cost of the whole region assigned to each label (JCaS §3)."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from jcas_torch.field.graph.site_graph import EnergyBuilder, Labelling, SiteGraph
from jcas_torch.field.potentials.bottom_up import Potential, PotentialSum
from jcas_torch.field.settings import FieldSettings

LABEL_COST = 0.125
"""Cost of the presence of a class at weight 1, in nats times the image's area."""

AREA_KNOTS, AREA_SCALES = np.array([0.003, 0.012, 0.05, 0.2]), np.array([4, 2, 1, 0.5])
"""Knots as fractions of the image, and the cost in nats at weight 1 of a class's area up to each knot."""

LINEAR_AREA_COST = 0.5
"""Cost in nats at weight 1 of a class's whole area, without a knot."""

WORD_KNOT_FRACTIONS = np.array([1 / 16, 1 / 4, 1, np.inf])
"""Knots of a visual word's count, as fractions of the mean count of a word in an image."""

LINEAR_KNOTS = np.array([np.inf])
"""A table whose only knot is at infinity is linear in the counts."""

POTENTIAL_DESCRIPTIONS = {
    "areas": "A cost per unit area of each class.",
    "label_costs": "A cost for each class that is present.",
    "words": "A cost on each class's histogram of textures.",
    "colours": "A cost on each class's histogram of colours.",
}


MAX_CHUNK_ELEMENTS = 1 << 22
"""Maximum number of pairwise minima held in memory at a time."""


class KnotTable:
    """For each label and each of G groups, a concave function: Σ_c w · scale_c · min(count, knot_c).

    Any a[l,s] gives such functions, but a table's size does not grow with the training set.
    """

    top_down = True

    def __init__(
        self, name: str, group_kind: str, shape: tuple[int, int], knots: np.ndarray, scales: np.ndarray
    ) -> None:
        """`shape` is (G, L)."""
        self.name, self.group_kind, self.size = name, group_kind, shape[0] * len(knots) * shape[1]
        self.description, self.inputs = POTENTIAL_DESCRIPTIONS[name], (group_kind,)
        self.knots, self.scales = np.tile(knots, (shape[0], 1)), scales[:, None]

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        counts = labelling.counts[graph.groups[self.group_kind], None]
        return (self.scales * np.minimum(counts, self.knots[..., None])).ravel()

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        energy_builder.add_knots(
            self.group_kind, self.knots, self.scales * weights.reshape(*self.knots.shape, -1)
        )


class HistogramPotential:
    """a[l,s] of eq. 8: each label's histogram is intersected with S×K training histograms."""

    name, description, inputs, top_down = "words", POTENTIAL_DESCRIPTIONS["words"], ("words",), True

    def __init__(self, histograms: Tensor, num_classes: int, point_count: float) -> None:
        self.histograms, self.size = histograms.double(), num_classes * len(histograms)
        self.scale = 20 / (point_count * max(1, len(histograms)))
        # Inference needs only one knot for each distinct count of a word, however many histograms share it.
        columns = [np.unique(column, return_inverse=True) for column in histograms.cpu().numpy().T]
        self.knots = np.zeros((len(columns), max(len(values) for values, _ in columns)))
        for row, (values, _) in zip(self.knots, columns, strict=True):
            row[: len(values)] = values
        rows = np.concatenate(
            [word * self.knots.shape[1] + knot_indices for word, (_, knot_indices) in enumerate(columns)]
        )
        self.weights_to_slopes = sparse.csr_array(
            (
                self.scale * (self.knots.ravel()[rows] > 0),
                (rows, np.tile(range(len(histograms)), len(columns))),
            ),
            (self.knots.size, len(histograms)),
        )

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        counts = torch.from_numpy(labelling.counts[graph.groups["words"]].T).to(self.histograms.device)
        return self.scale * compute_intersection_kernel(counts, self.histograms).cpu().numpy().ravel()

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        slopes = self.weights_to_slopes @ weights.reshape(len(energy_builder.unary), -1).T
        energy_builder.add_knots("words", self.knots, slopes.reshape(*self.knots.shape, -1))


class FixedRatioPotential:
    """Potentials whose weights have fixed `proportions`, so that only one scale factor is learnt."""

    name, description, size, top_down = "words", POTENTIAL_DESCRIPTIONS["words"], 1, True

    def __init__(self, components: list[Potential], proportions: np.ndarray) -> None:
        self.potentials, self.proportions = PotentialSum(components), proportions
        self.inputs = sorted(self.potentials.inputs)

    def compute_features(self, graph: SiteGraph, labelling: Labelling) -> np.ndarray:
        features = np.concatenate(
            [potential.compute_features(graph, labelling) for potential in self.potentials.components]
        )
        return (self.proportions @ features).reshape(1)

    def add_terms(self, energy_builder: EnergyBuilder, weights: np.ndarray) -> None:
        for potential, block in self.potentials.iter_blocks():
            potential.add_terms(energy_builder, weights[0] * self.proportions[block])


def build_top_down_potentials(
    settings: FieldSettings, num_classes: int, point_count: float, histograms: Tensor
) -> list[Potential]:
    """Build the potentials of `settings.top_down`, for images with about `point_count` interest points.

    `histograms` holds the S×K training histograms. Without interest points there are no top-down potentials.
    """
    if not (settings.top_down and point_count):
        return []
    class_shape, word_shape = (1, num_classes), (settings.words, num_classes)
    if settings.top_down == "knots":
        knots = WORD_KNOT_FRACTIONS * point_count / settings.words
        scales = 0.12 / np.sqrt(WORD_KNOT_FRACTIONS.clip(max=2)) / point_count
        return [
            # A gradual b[l]: the cost grows with area up to each knot, so small objects cost little.
            KnotTable("label_costs", "image", class_shape, AREA_KNOTS, AREA_SCALES),
            # A bias of each class's logits.
            KnotTable("areas", "image", class_shape, LINEAR_KNOTS, np.array([LINEAR_AREA_COST])),
            KnotTable("words", "words", word_shape, knots, scales),
            KnotTable("colours", "colours", word_shape, knots, scales),
        ]
    # b[l]: a cost incurred as soon as any interest point has the label.
    label_costs = KnotTable("label_costs", "points", class_shape, np.ones(1), np.array([LABEL_COST]))
    if settings.top_down == "histograms":
        return [label_costs, HistogramPotential(histograms, num_classes, point_count)]
    # The linear classifiers of Remark 1.
    return [label_costs, KnotTable("words", "words", word_shape, LINEAR_KNOTS, np.array([0.6 / point_count]))]


def compute_intersection_kernel(
    left: Tensor, right: Tensor, max_chunk_elements: int = MAX_CHUNK_ELEMENTS
) -> Tensor:
    """Compute eq. 3, Σ_k min(left[a, k], right[b, k]), for A×K and B×K histograms: A×B, on their device."""
    chunk_rows = max(1, max_chunk_elements // max(1, right.numel()))
    return torch.cat([torch.minimum(chunk[:, None], right).sum(2) for chunk in left.split(chunk_rows)])


def fit_one_vs_rest(histograms: Tensor, classes: np.ndarray, num_classes: int) -> np.ndarray:
    """Train an SVM for each class on S×K histograms. Return L×(S + 1): a[l,s], then b[l].

    The scores are negated to give costs, so that a histogram's true class has the lowest. Subtracting the
    minimum over the classes makes them non-negative, and preserves the classes' order (Theorem 1).
    """
    from sklearn.svm import SVC

    kernel = compute_intersection_kernel(histograms, histograms).cpu().numpy()
    costs = np.zeros((num_classes, len(classes) + 1))
    for label in range(num_classes):
        is_positive = classes == label
        if is_positive.any() and not is_positive.all():
            svm = SVC(kernel="precomputed", class_weight="balanced").fit(kernel, is_positive)
            costs[label, svm.support_], costs[label, -1] = -svm.dual_coef_[0], -svm.intercept_[0]
        else:
            costs[label, -1] = -1 if is_positive.any() else 1
    return costs - costs.min(0)
