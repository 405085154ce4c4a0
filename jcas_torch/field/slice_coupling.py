"""Coupling of adjacent slices: the field's boundary cost, applied between voxels at the same (y, x)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from jcas_torch.field.graph.builder import GraphBuilder
from jcas_torch.field.graph.edges import MIN_CONTRAST_AFFINITY
from jcas_torch.field.model import FieldModel
from jcas_torch.field.potentials.bottom_up import PairwisePotential
from jcas_torch.runtime.transfers import read_buffer

NON_LOCAL_AFFINITIES = ("lookalikes",)
"""Affinity kinds that do not contribute to the boundary cost."""

MIN_COUPLING_NATS, NEAR_SLICE_PIXELS = 0.6, 16
"""A slice within `NEAR_SLICE_PIXELS` is coupled by at least `MIN_COUPLING_NATS`.

Beyond that distance the bound falls in inverse proportion. An adjacent slice has independent noise, so it
is more informative than an adjacent pixel, whose filter support overlaps that of the pixel.
"""


class SliceLogits(NamedTuple):
    """The logits and Lab colours of a slice, or of a window of one, as its neighbours use them."""

    logits: Tensor
    lab: Tensor


class SliceCoupling:
    """Couples slices. Boundary cost per unit area is isotropic, so the coupling needs no separate weight."""

    def __init__(self, builder: GraphBuilder, model: FieldModel) -> None:
        weights, logits_per_nat = model.get_stage_weights()["full"], read_buffer(builder.temperature)
        (block,) = (
            block
            for potential, block in model.get_potentials().iter_blocks()
            if isinstance(potential, PairwisePotential)
        )
        local_weight = sum(
            weight
            for kind, weight in zip(model.settings.pairwise, weights[block], strict=True)
            if kind not in NON_LOCAL_AFFINITIES
        )
        self.boundary_cost = float(
            logits_per_nat
            * PairwisePotential.FEATURE_SCALE
            * local_weight
            * math.sqrt(read_buffer(builder.area))
            / max(weights[0], 1e-9)
        )
        """Cost of a boundary between two pixels of one slice, in logit units."""
        self.pairwise_scales = builder.prices.clamp(max=1)
        self.min_cost = logits_per_nat * MIN_COUPLING_NATS
        self.max_cost = logits_per_nat * (model.settings.margin or math.inf) / 2
        """Half the margin, so that even two neighbours cannot override a confident pixel."""

    def __call__(self, current: SliceLogits, neighbours: Sequence[SliceLogits], step: float) -> Tensor:
        """Return the logits of `current` plus the min-sum message of each slice in `neighbours`.

        `step` is the slice spacing in pixels. For each label, the message is the cheaper of two options: the
        adjacent voxel takes the same label, or it keeps its best label and adds a boundary cost.
        """
        logits, pairwise_scale = current.logits, self._get_pairwise_scale(current)
        for neighbour in neighbours:
            squared_difference = (current.lab - neighbour.lab).square().sum(0)
            affinity = MIN_CONTRAST_AFFINITY + (1 - MIN_CONTRAST_AFFINITY) * torch.exp(
                -squared_difference / (2 * squared_difference.mean() + 1e-9)
            )
            cost = (
                self.boundary_cost / step * torch.minimum(pairwise_scale, self._get_pairwise_scale(neighbour))
            )
            boundary_cost = (
                cost.clamp(min=self.min_cost * min(1, NEAR_SLICE_PIXELS / step)) * affinity
            ).clamp(max=self.max_cost)
            logits = logits - torch.minimum(neighbour.logits.amax(0) - neighbour.logits, boundary_cost)
        return logits

    def _get_pairwise_scale(self, slice_logits: SliceLogits) -> Tensor:
        """Return the pairwise multiplier of each pixel's best class."""
        return (
            self.pairwise_scales[slice_logits.logits.max(0).indices]
            if len(self.pairwise_scales)
            else self.pairwise_scales.new_ones(())
        )
