"""Booster scores for a window of a large word map, identical to those computed on the whole map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product

import torch
from torch import Tensor

from jcas_torch.boosting.rectangle_features import RectangleSamples
from jcas_torch.geometry import Window, subsample_pixels
from jcas_torch.unary.stypboost.model import StyledBooster
from jcas_torch.unary.stypboost.styles.inference import StyleHypotheses
from jcas_torch.unary.stypboost.word_image import WordImage
from jcas_torch.utils.sequences import LazySequence

NEAR_BOX_RADIUS_CELLS = 24
"""Most boxes lie within this many cells of their sample, and need only this margin."""

BOX_GROUP_STEP_CELLS = 256
"""More distant boxes are grouped by their offset, in steps of this many cells."""

MAX_PRIOR_CELLS = 1 << 20
"""The scene classifier uses an evenly spaced subsample of at most about this many cells."""

SAMPLE_WINDOWS_PER_AXIS, SAMPLE_WINDOW_SIZE_CELLS = 4, 128
"""On a large map, styles are compared on a square grid of windows: their count per axis, and their size."""


@dataclass(frozen=True)
class WindowScorer:
    words: Tensor
    """kinds×h×w."""
    scene_size: tuple[int, int] | None = None
    """The height and width of a training image in cells, if the map is a mosaic of such scenes.

    In training, boxes were clipped to the image. For consistency, each box is clipped here to a scene of
    this size that is centred on its cell.
    """
    near_box_radius: int = NEAR_BOX_RADIUS_CELLS
    box_group_step: int = BOX_GROUP_STEP_CELLS

    def compute_logits(
        self,
        model: StyledBooster,
        style_probabilities: Tensor,
        cell_window: Window,
        initial_logits: Tensor | None,
    ) -> Tensor:
        """Return the L×h×w logits of `cell_window`. Scores are linear in the style, so one pass suffices."""
        styles = (style_probabilities @ model.styles.vectors)[None]
        scores = model.booster(WindowSamples(model, self, cell_window), styles)
        return model.calibration(scores.unflatten(1, cell_window.size), initial_logits)

    def compute_hypotheses(
        self, model: StyledBooster, style: int | None, get_initial_logits: Callable[[Window], Tensor | None]
    ) -> StyleHypotheses:
        """Return the image's style prior, and each style's lazily computed logits on sample windows."""
        words = subsample_pixels(self.words, MAX_PRIOR_CELLS)
        (prior,) = model.styles([WordImage(words, words[0], style)])
        one_hot = torch.eye(len(prior), device=prior.device)

        @cache
        def compute_style_logits(style: int) -> Tensor:
            return torch.cat(
                [
                    self.compute_logits(model, one_hot[style], window, get_initial_logits(window))
                    for window in self._select_sample_windows()
                ],
                1,
            )

        return StyleHypotheses(
            LazySequence(compute_style_logits, range(len(prior))), prior, model.styles.labels.log_theta
        )

    def _select_sample_windows(self) -> list[Window]:
        shape = self.words.shape[1:]
        if math.prod(shape) <= (SAMPLE_WINDOWS_PER_AXIS * SAMPLE_WINDOW_SIZE_CELLS) ** 2:
            return [Window.from_size(shape)]
        size = [
            max(1, min(SAMPLE_WINDOW_SIZE_CELLS, map_size // SAMPLE_WINDOWS_PER_AXIS)) for map_size in shape
        ]
        starts = (
            [
                max(0, (2 * i + 1) * map_size // SAMPLE_WINDOWS_PER_AXIS - window_size) // 2
                for i in range(SAMPLE_WINDOWS_PER_AXIS)
            ]
            for map_size, window_size in zip(shape, size, strict=True)
        )
        return [Window.from_corner(corner, size) for corner in product(*starts)]


class WindowSamples:
    """The cells of a window, as samples for a fitted booster.

    A box may be far from its cell, so a margin containing all boxes would be much larger than the window.
    Each group of boxes is therefore evaluated on a separate crop, of the words that it covers for any cell of
    the window.
    """

    def __init__(self, model: StyledBooster, scorer: WindowScorer, cell_window: Window) -> None:
        self.model, self.scorer, self.cell_window = model, scorer, cell_window
        self.style_rows = scorer.words.new_zeros(1).expand(cell_window.size[0] * cell_window.size[1])

    def add_votes(
        self, scores: Tensor, features: Tensor, thresholds: Tensor, votes: Tensor, gates: Tensor
    ) -> None:
        scorer, boxes = self.scorer, features[:, 1:]
        if scorer.scene_size is not None:
            radius = boxes.new_tensor(scorer.scene_size).repeat(2) // 2
            boxes = boxes.clamp(-radius, radius + 1)
        if self.cell_window.size == scorer.words.shape[1:]:
            features = torch.column_stack([features[:, 0], boxes])
            self._build_samples(scorer.words).add_votes(scores, features, thresholds, votes, gates)
            return
        boxes = boxes.cpu()
        corner, size, map_size = map(
            torch.tensor, (self.cell_window.corner, self.cell_window.size, scorer.words.shape[1:])
        )
        offsets = (boxes[:, :2] + boxes[:, 2:] + scorer.box_group_step) // (2 * scorer.box_group_step)
        keys = torch.column_stack([offsets, boxes.abs().amax(1) > scorer.near_box_radius])
        keys, group_ids = keys.unique(dim=0, return_inverse=True)
        for group in range(len(keys)):
            box_indices = (group_ids == group).nonzero()[:, 0]
            min_offset, max_offset = boxes[box_indices, :2].amin(0), boxes[box_indices, 2:].amax(0)
            # Shift the crop to lie inside the word map, and shift its boxes by the opposite offset.
            extent = (size + (max_offset - min_offset).clamp(min=0)).minimum(map_size)
            origin = (corner + min_offset).clamp(min=0).minimum(map_size - extent)
            shifted_features = torch.column_stack(
                [features[box_indices, 0].cpu(), boxes[box_indices] + (corner - origin).repeat(2)]
            )
            crop = scorer.words[Window.from_corner(origin.tolist(), extent.tolist())]
            crop_scores = scores.new_zeros(len(scores), crop[0].numel())
            self._build_samples(crop).add_votes(
                crop_scores,
                shifted_features.to(features),
                thresholds[box_indices],
                votes[box_indices],
                gates[:, box_indices],
            )
            scores += crop_scores.unflatten(1, crop.shape[1:])[
                Window.from_size(self.cell_window.size)
            ].flatten(1)

    def _build_samples(self, words: Tensor) -> RectangleSamples:
        return self.model.build_samples([WordImage(words, words[0])])
