"""Incremental training of the pixel classifier, with only as many steps as a change of strokes needs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from jcas_torch.features.filter_bank import COARSE_STRIDE, PYRAMID_PERIOD
from jcas_torch.geometry import Window
from jcas_torch.interactive.feature_cache import TileFeatureCache
from jcas_torch.interactive.tiles import TileId, TileStrokes, collect_class_values
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.unary.pixel.classifier import PixelClassifier, PixelSample, subsample_grid
from jcas_torch.unary.pixel.inputs import PixelInputs

MAX_PIXELS_PER_CLASS = 4000
"""The maximum number of training pixels per class and tile."""

PRIOR_SAMPLE_CELLS = 4000
"""The number of grid cells of the annotated tiles from which the class priors are estimated."""

RETRAIN_GROWTH_FACTOR = 2
"""The networks are retrained from scratch once the annotated pixel count has grown by this factor.

Repeated fine-tuning biases them towards the latest strokes.
"""


class IncrementalLearner:
    """Fine-tunes the networks when strokes are added, and retrains them from scratch when any are removed."""

    def __init__(self, classifier: PixelClassifier, feature_cache: TileFeatureCache, seed: int) -> None:
        self.classifier, self.feature_cache, self.seed = classifier, feature_cache, seed
        self.strokes: dict[TileId, TileStrokes] = {}
        self.class_values = torch.empty(0, dtype=torch.int64)
        """The stroke value of each of the classifier's classes."""
        self._fitted_strokes: dict[TileId, TileStrokes] = {}
        self._samples: dict[TileId, PixelSample[TileId]] = {}
        """Ordered by the age of their context features, oldest first."""
        self._pixel_count_at_retrain = 0
        self._generator = torch.Generator()
        self._get_context_features = lru_cache(maxsize=1)(
            lambda tile_id: classifier.compute_context_features(feature_cache.get_coarse_grid(tile_id))
        )

    def update_classifier(self) -> None:
        """Fit the classifier to `strokes`, unless they are unchanged since the last fit."""
        changed_tiles = [
            tile_id
            for tile_id in sorted(self.strokes.keys() | self._fitted_strokes.keys())
            if not _are_strokes_equal(self.strokes.get(tile_id), self._fitted_strokes.get(tile_id))
        ]
        if not changed_tiles and len(self.class_values):
            return
        class_values = collect_class_values(self.strokes)
        pixel_count = _count_annotated_pixels(self.strokes)
        resume = (
            class_values.equal(self.class_values)
            and pixel_count <= RETRAIN_GROWTH_FACTOR * self._pixel_count_at_retrain
            and all(map(self._has_only_additions, changed_tiles))
        )
        samples = {
            tile_id: sample for tile_id, sample in self._samples.items() if tile_id not in changed_tiles
        }
        if not resume and self.feature_cache.reselect_tone(self.strokes):
            samples, changed_tiles = {}, sorted(self.strokes)
        # Clear the state first, so that the next update retrains from scratch if this one is interrupted.
        self.class_values, self._samples, self._fitted_strokes = class_values[:0], {}, {}
        self._get_context_features.cache_clear()
        if resume and samples:
            # Context features change slowly. Refreshing only the oldest bounds the latency per stroke.
            oldest_tile = next(iter(samples))
            samples[oldest_tile] = replace(samples.pop(oldest_tile), context_rows=())
        samples |= {
            tile_id: self._sample_tile(tile_id) for tile_id in changed_tiles if tile_id in self.strokes
        }
        if not resume:
            self._pixel_count_at_retrain = pixel_count
            self._generator.manual_seed(self.seed)
            samples = dict(sorted(samples.items()))
        with use_single_thread():
            self.classifier.partial_fit(samples.values(), self._get_context_features, self._generator, resume)
        self._samples, self._fitted_strokes, self.class_values = samples, dict(self.strokes), class_values

    def schedule_retraining(self) -> None:
        """Make the next `update_classifier` retrain from scratch, if the networks have been fine-tuned."""
        if _count_annotated_pixels(self._fitted_strokes) != self._pixel_count_at_retrain:
            self.class_values = self.class_values[:0]

    def compute_logits(self, tile_id: TileId, window: Window) -> Tensor:
        """Compute the L×H×W logits in `window`, which is relative to the tile's window."""
        fine_inputs, coarse_inputs = self.feature_cache.get_features(tile_id).inputs
        padded_window = (
            window.add_margin(COARSE_STRIDE, fine_inputs.shape[1:])
            .scale_down(PYRAMID_PERIOD)
            .scale_up(PYRAMID_PERIOD)
        )
        grid_window = padded_window.scale_down(COARSE_STRIDE)
        logits = self.classifier.compute_fine_logits(
            PixelInputs(fine_inputs[padded_window], coarse_inputs[grid_window]),
            self._get_context_features(tile_id)[grid_window],
        )
        return logits[window.make_relative_to(padded_window)]

    def iter_fixed_labels(self, tile_id: TileId, window: Window) -> Iterator[tuple[Any, Any]]:
        """Yield (NumPy index into `window`, labels) that override the classifier: no-data, then strokes."""
        if (nodata_mask := self.feature_cache.get_features(tile_id).nodata_mask) is not None:
            yield (..., nodata_mask[window].numpy()), 0
        if strokes := self.strokes.get(tile_id):
            coordinates = strokes.coordinates.numpy() - window.corner
            is_in_window = ((coordinates >= 0) & (coordinates < window.size)).all(1)
            yield (..., *coordinates[is_in_window].T), strokes.values.numpy()[is_in_window]

    def _has_only_additions(self, tile_id: TileId) -> bool:
        old_strokes, new_strokes = self._fitted_strokes.get(tile_id), self.strokes.get(tile_id)
        return old_strokes is None or (
            new_strokes is not None and bool(torch.isin(old_strokes.pixel_keys, new_strokes.pixel_keys).all())
        )

    def _sample_tile(self, tile_id: TileId) -> PixelSample[TileId]:
        coarse_grid = self.feature_cache.get_features(tile_id).coarse_grid
        coordinates, values = self.strokes[tile_id]
        indices_by_class = ((values == value).nonzero()[:, 0] for value in values.unique())
        sampled_indices = torch.cat(
            [indices[:: -(-len(indices) // MAX_PIXELS_PER_CLASS)] for indices in indices_by_class]
        )
        coordinates = coordinates[sampled_indices].to(coarse_grid.device)
        rows = self.feature_cache.get_augmented_inputs(tile_id).gather_pixels(coordinates)
        return PixelSample(
            source=tile_id,
            coordinates=coordinates,
            rows=self.classifier.scale.augment_tone(rows, torch.Generator().manual_seed(sum(tile_id))),
            labels=values[sampled_indices],
            prior_rows=subsample_grid(coarse_grid, PRIOR_SAMPLE_CELLS),
            prior_cell_count=PRIOR_SAMPLE_CELLS,
        )


def _count_annotated_pixels(strokes: dict[TileId, TileStrokes]) -> int:
    return sum(len(tile_strokes.values) for tile_strokes in strokes.values())


def _are_strokes_equal(first: TileStrokes | None, second: TileStrokes | None) -> bool:
    if first is None or second is None:
        return False
    return first is second or (
        first.coordinates.equal(second.coordinates) and first.values.equal(second.values)
    )
