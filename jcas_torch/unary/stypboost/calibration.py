"""Calibration of booster scores to logits."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from jcas_torch.constants import UNLABELLED
from jcas_torch.metrics import compute_gain_lower_bound, confusion
from jcas_torch.model_selection.calibration import fit_temperature, sample_labelled_logits
from jcas_torch.serialization.module import ResizableModule, StateChecks

RESIDUAL_WEIGHT_CANDIDATES = (0.5, 0.75, 1.0, 0.25, 0.0)
"""Candidate weights of the booster's residual, which is added to the initial logits."""

CALIBRATION_CELL_COUNT = 200_000
"""The approximate number of cells on which the residual weight is selected."""

ABSENT_CLASS_LOGIT = -1e3
"""The offset of a class without labelled pixels."""


class BoosterCalibrator(ResizableModule):
    """Selects the residual weight `trust` that maximises mIoU, and then a temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.trust: Tensor = nn.Buffer(torch.tensor(1.0))
        self.scale: Tensor = nn.Buffer(torch.tensor(1.0))
        self.offsets: Tensor = nn.Buffer(torch.empty(0))
        """They exclude the classes without labels. In a model up to format 3, they also shift the priors."""

    def fit(
        self,
        scores: Sequence[Tensor],
        initial_logits: Sequence[Tensor | None],
        labels: Sequence[Tensor],
        known_classes: Tensor,
        generator: torch.Generator,
    ) -> None:
        """Fit on held-out L×h×w `scores` and `initial_logits`, h×w `labels`, and L `known_classes` flags."""
        labelled_indices = [(label_map.flatten() != UNLABELLED).nonzero()[:, 0] for label_map in labels]
        step = sum(map(len, labelled_indices)) // CALIBRATION_CELL_COUNT + 1

        def subsample_cells(maps: Sequence[Tensor]) -> list[Tensor]:
            pairs = zip(maps, labelled_indices, strict=True)
            return [cell_map.flatten(-2)[..., indices[::step], None] for cell_map, indices in pairs]

        sampled_scores, labels = torch.cat(subsample_cells(scores), 1), subsample_cells(labels)
        initial_maps = [maps for maps in initial_logits if maps is not None]
        sampled_initial_logits = torch.cat(subsample_cells(initial_maps), 1) if initial_maps else None

        def compute_logits(residual_weight: float) -> Sequence[Tensor]:
            self.trust.fill_(residual_weight)
            return self(sampled_scores, sampled_initial_logits).split(list(map(len, labels)), 1)

        @cache
        def score_candidate(residual_weight: float) -> np.ndarray:
            predictions = (logits.max(0).indices for logits in compute_logits(residual_weight))
            return np.stack(
                [confusion(*pair, len(known_classes)) for pair in zip(labels, predictions, strict=True)]
            )

        self.scale.fill_(1)
        self.offsets = torch.where(known_classes, 0, ABSENT_CLASS_LOGIT).to(self.scale)
        weight_candidates = RESIDUAL_WEIGHT_CANDIDATES if initial_maps else (1.0,)
        weight = max(
            weight_candidates,
            key=lambda weight: compute_gain_lower_bound(
                score_candidate(weight), score_candidate(weight_candidates[0])
            ),
        )
        pairs = zip(compute_logits(weight), labels, strict=True)
        if labelled := [
            (logits.cpu(), image_labels.cpu()) for logits, image_labels in pairs if len(image_labels)
        ]:
            self.scale.fill_(1 / fit_temperature(*sample_labelled_logits(labelled, generator)))

    def check_state(self, num_classes: int) -> StateChecks:
        yield "offsets", self.offsets.shape in ((0,), (num_classes,))

    def forward(self, scores: Tensor, initial_logits: Tensor | None = None) -> Tensor:
        """Return calibrated logits for …×L×h×w `scores`."""
        scores = scores if initial_logits is None else initial_logits + self.trust * scores
        return self.scale * (scores + self.offsets[:, None, None])
