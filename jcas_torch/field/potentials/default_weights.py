"""Initial weights for learning. They help on most datasets, so they apply without proof from a few images."""

from collections.abc import Sequence

import numpy as np

from jcas_torch.field.learning.graph_example import LabelledGraph, group_graphs, has_only_scribbles
from jcas_torch.field.potentials.bottom_up import Potential
from jcas_torch.field.potentials.top_down import LINEAR_AREA_COST
from jcas_torch.field.settings import FieldSettings

DEFAULT_WEIGHT = 0.25
"""Default weight of the cliques, and of the pairwise terms in an unfitted field."""

AFFINITY_PRIORITY = "colour", "luv", "contrast", "lookalikes"
PRIMARY_AFFINITY_WEIGHT, SECONDARY_AFFINITY_WEIGHT = 3.0, 0.2
"""Weights of the first entry of `AFFINITY_PRIORITY` that a field uses, and of its other affinities."""

MAX_FEW_MASK_GROUPS = 7
"""`FieldSettings.few_mask_smoothing` applies to at most this many distinct images."""

AREA_PRIOR_NATS, AREA_FRACTION_OFFSET = 0.1, 0.02
"""A class costs `AREA_PRIOR_NATS` · log(its area fraction + `AREA_FRACTION_OFFSET`) per unit area."""


def compute_default_weights(
    potential: Potential, graphs: Sequence[LabelledGraph], settings: FieldSettings
) -> np.ndarray:
    """Return the initial weights of `potential`, or zeros if its weights can only be learnt."""
    match potential.name:
        case "pairwise":
            primary_kind = next((kind for kind in AFFINITY_PRIORITY if kind in settings.pairwise), None)
            has_few_masks = len(group_graphs(graphs)) <= MAX_FEW_MASK_GROUPS and not has_only_scribbles(
                graphs
            )
            return (settings.few_mask_smoothing if has_few_masks else 1) * np.array(
                [
                    PRIMARY_AFFINITY_WEIGHT if kind == primary_kind else SECONDARY_AFFINITY_WEIGHT
                    for kind in settings.pairwise
                ]
            )
        case "cliques":
            return np.array([DEFAULT_WEIGHT])
        case "areas":
            return _compute_area_costs(_compute_true_areas(graphs))
    return np.zeros(potential.size)


def _compute_true_areas(graphs: Sequence[LabelledGraph]) -> np.ndarray:
    """Return the ground-truth area of each class in each graph: images×classes."""
    return np.stack(
        [
            labelled_graph.pixel_counts.sum(1)
            / labelled_graph.pixel_counts.sum()
            * labelled_graph.graph.areas.sum()
            for labelled_graph in graphs
        ]
    )


def _compute_area_costs(areas: np.ndarray) -> np.ndarray:
    """Compute area costs that favour rare classes.

    Smoothing shrinks the rare classes, whose IoU is the most sensitive to lost area.
    """
    costs = AREA_PRIOR_NATS * np.log(areas.sum(0) / areas.sum() + AREA_FRACTION_OFFSET)
    return (costs - costs.min()) / LINEAR_AREA_COST
