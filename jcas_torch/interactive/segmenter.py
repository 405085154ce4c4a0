"""Interactive segmentation, which updates its prediction after each stroke."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch import presets
from jcas_torch.constants import MAX_CLASSES
from jcas_torch.errors import InputError
from jcas_torch.geometry import Tile, Window
from jcas_torch.interactive.feature_cache import TileFeatureCache
from jcas_torch.interactive.learner import IncrementalLearner
from jcas_torch.interactive.tiles import (
    ArrayLayout,
    TiledImages,
    TileId,
    TileStrokes,
    collect_class_values,
    validate_array,
)
from jcas_torch.io.legend import MAX_CLASS_VALUE
from jcas_torch.preprocessing.validation import validate_strokes
from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.segmenter import Segmenter
from jcas_torch.unary.pixel.classifier import PixelClassifier

SUGGESTION_CANDIDATE_COUNT = 24
"""The approximate number of tiles that `suggest` compares."""

MIN_CACHED_TILES = 4
"""The tile size is limited so that the cache holds the features of at least this many tiles."""


class LiveResult(NamedTuple):
    labels: np.ndarray
    """Stroke values, and 0 at no-data pixels."""
    uncertainty: np.ndarray
    """From 0, where one class has probability 1, to 1, where all classes are equally probable."""


class RegionSuggestion(NamedTuple):
    """A region that is suggested for annotation."""

    uncertainty: float
    image: int
    region: tuple[slice, ...]
    """Slices of the rows and the columns, preceded by one of the depth axis in a stack."""


class LiveSegmenter:
    """Caches the features of `images`, and refits a model's pixel classifier as strokes are drawn on them.

    An image is an H×W or H×W×C array, or a stack of those. Only annotated or predicted tiles are read.
    `memory` is the feature cache size in GiB. A stack's slices are `slice_step` pixels apart, or independent
    if it is None. The class is not thread-safe. The methods' examples continue this one.

    Example:
        >>> import numpy as np
        >>> from skimage.io import imread
        >>> from jcas_torch import LiveSegmenter
        >>> live = LiveSegmenter([imread("photos/train0.png"), imread("photos/train1.png")])
        >>> strokes = np.zeros(live.images[0].shape[:2], np.uint8)
        >>> strokes[0, :], strokes[12:16, 8] = 1, 2
        >>> live.learn(0, strokes)
        >>> live.predict(1, np.s_[:20, :30]).shape
        (20, 30)
        >>> live.suggest().image
        1
    """

    def __init__(
        self,
        images: Sequence[Any],
        model: str | presets.ModelSettings = "hybrid",
        *,
        memory: float = 2,
        slice_step: float | None = 1,
        device: str | torch.device = "cpu",
        seed: int = 0,
    ) -> None:
        if not hasattr(images, "__getitem__") or not len(images) or getattr(images, "ndim", 3) < 3:
            raise InputError("images: expected a sequence of arrays; for one image, pass [image]")
        if not memory > 0 or not (slice_step is None or slice_step > 0):
            raise InputError(f"memory and slice_step: must be above 0, not {memory} and {slice_step}")
        settings = presets.load_preset(model) if isinstance(model, str) else model
        self._model = Segmenter(settings).to(device)
        if not isinstance(classifier := self._model.unary.components.get("pixels"), PixelClassifier):
            raise InputError(
                f"model: needs a pixel classifier, which {' and '.join(presets.LIVE_PRESETS)} have"
            )
        self.images, self._classifier = images, classifier
        self._memory_limit_bytes, self._slice_step, self._seed = memory * 2**30, slice_step, seed
        self._tiled_images = self._tile_images(ArrayLayout())
        self._learner: IncrementalLearner | None = None

    @use_full_precision()
    def learn(self, index: int, strokes: np.ndarray) -> None:
        """Replace an image's H×W or D×H×W strokes: 0 where nothing is drawn, and classes from 1.

        Training is deferred until the next prediction, so strokes on several images need only one fit.

        Example:
            >>> live.learn(0, strokes)
        """
        index = self._validate_index(index)
        if not self._learner:
            self._tiled_images = self._tile_images(
                ArrayLayout.from_shapes(np.shape(strokes), validate_array(self.images[index], index).shape)
            )
        strokes = validate_strokes(strokes, self._tiled_images.get_shape(index))
        image_strokes = {
            tile_id: _extract_tile_strokes(strokes[core].reshape(tile.core.size), tile)
            for tile_id, tile, core in self._tiled_images.iter_overlapping_tiles(index)
            if strokes[core].any()
        }
        previous_strokes = self._learner.strokes if self._learner else {}
        updated_strokes = {
            tile_id: tile_strokes
            for tile_id, tile_strokes in previous_strokes.items()
            if tile_id.image_index != index
        } | image_strokes
        if image_strokes and (class_count := len(collect_class_values(updated_strokes))) > MAX_CLASSES:
            raise InputError(
                f"strokes: contain {class_count} values, over the limit of {MAX_CLASSES} classes"
            )
        # Raise for an unreadable tile now, since it would otherwise make every later fit fail.
        for tile_id in sorted(image_strokes.keys() - previous_strokes.keys()):
            self._get_or_create_learner(tile_id).feature_cache.add_annotated_tile(tile_id)
        if self._learner:
            self._learner.strokes = updated_strokes

    def refit(self) -> None:
        """Retrain from scratch on all strokes, which generalises better than incremental training.

        Example:
            >>> live.refit()
        """
        if self._learner:
            self._learner.schedule_retraining()

    def predict(self, index: int, region: tuple[slice, ...] | None = None) -> np.ndarray:
        """Predict the labels, as stroke values, of image `index` or of a `region` such as `np.s_[:99, :99]`.

        The result is H×W, or D×H×W for a stack.

        Example:
            >>> live.predict(0).shape == strokes.shape
            True
        """
        return self._predict_region(index, region)[0]

    def predict_with_uncertainty(self, index: int, region: tuple[slice, ...] | None = None) -> LiveResult:
        """Return the labels of `predict`, and an uncertainty map of the same shape from 0 (certain) to 1.

        Example:
            >>> labels, uncertainty = live.predict_with_uncertainty(0)
        """
        return LiveResult(*self._predict_region(index, region, _compute_uncertainty))

    def predict_probability(
        self, index: int, value: int, region: tuple[slice, ...] | None = None
    ) -> np.ndarray:
        """Return the probability of the stroke value `value`, in the shape of the result of `predict`.

        Example:
            >>> probability = live.predict_probability(0, 2)
        """
        is_class = self._get_fitted_learner().class_values == value

        def select_class(probabilities: Tensor) -> Tensor:
            return probabilities[is_class.to(probabilities.device)].sum(0)

        return self._predict_region(index, region, select_class, value)[1]

    @use_full_precision()
    def prepare(self, index: int, region: tuple[slice, ...]) -> None:
        """Precompute the features of `region`, which has three slices in a stack, before it is painted.

        Example:
            >>> live.prepare(1, np.s_[:20, :30])
        """
        index = self._validate_index(index)
        if not self._learner:
            self._tiled_images = self._tile_images(ArrayLayout(stacked=len(region) == 3))
        window = self._tiled_images.resolve_region(index, region)
        for tile_id, _, _ in self._tiled_images.iter_overlapping_tiles(index, window):
            self._get_or_create_learner(tile_id).feature_cache.get_augmented_inputs(tile_id)

    def regions(self, index: int, region: tuple[slice, ...]) -> list[tuple[slice, ...]]:
        """Split `region` of image `index` into its intersections with the tiles.

        Example:
            >>> labels = [live.predict(1, region) for region in live.regions(1, np.s_[:20, :30])]
        """
        index = self._validate_index(index)
        overlaps = self._tiled_images.iter_overlapping_tiles(
            index, self._tiled_images.resolve_region(index, region)
        )
        return [intersection.spans for _, _, intersection in overlaps]

    def suggest(self, report: Callable[[int, int], object] = lambda done, total: None) -> RegionSuggestion:
        """Return the most uncertain of a sample of tiles, from the images without strokes if there are any.

        `report(done, total)` is called before each tile is evaluated.

        Example:
            >>> uncertainty, image, region = live.suggest()
        """
        learner = self._get_fitted_learner()
        rng = np.random.default_rng(len(learner.strokes))
        annotated_indices = {tile_id.image_index for tile_id in learner.strokes}
        image_indices = [
            index for index in range(len(self.images)) if index not in annotated_indices
        ] or sorted(annotated_indices)
        image_indices, candidates = rng.permutation(image_indices)[:SUGGESTION_CANDIDATE_COUNT].tolist(), []
        tiles_per_image = SUGGESTION_CANDIDATE_COUNT // len(image_indices)
        for images_done, index in enumerate(image_indices):
            try:
                cores = {
                    tile_id: core for tile_id, _, core in self._tiled_images.iter_overlapping_tiles(index)
                }
                tile_ids = [tile_id for tile_id in cores if tile_id not in learner.strokes] or list(cores)
                for tiles_done, tile_index in enumerate(rng.permutation(len(tile_ids))[:tiles_per_image]):
                    report(images_done * tiles_per_image + tiles_done, len(image_indices) * tiles_per_image)
                    region = cores[tile_ids[tile_index]].spans
                    uncertainty = self.predict_with_uncertainty(index, region).uncertainty
                    candidates.append(RegionSuggestion(float(uncertainty.mean()), index, region))
            except InputError:  # Skip an unreadable image, unless there is no other candidate.
                if images_done == len(image_indices) - 1 and not candidates:
                    raise
        return max(candidates, key=lambda candidate: candidate.uncertainty)

    @use_full_precision()
    def _predict_region(
        self,
        index: int,
        region: tuple[slice, ...] | None,
        compute_score: Callable[[Tensor], Tensor] | None = None,
        scored_value: int | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels, and the score that `compute_score` derives from the L×H×W probabilities.

        Strokes and no-data pixels have the score 0, except for strokes of `scored_value`, which have 1.
        """
        index, learner = self._validate_index(index), self._get_fitted_learner()
        window = self._tiled_images.resolve_region(index, region)
        class_values = learner.class_values.numpy().astype(
            np.min_scalar_type(int(learner.class_values.max()))
        )
        labels = np.empty(window.size, class_values.dtype)
        scores = np.empty(window.size if compute_score else 0, np.float32)
        for tile_id, tile, intersection in self._tiled_images.iter_overlapping_tiles(index, window):
            tile_window = Window(intersection.spans[-2:]).make_relative_to(tile.window)
            output_window = intersection.make_relative_to(window)
            learner.feature_cache.get_features(tile_id)  # Only this step benefits from multithreading.
            with use_single_thread():
                logits = learner.compute_logits(tile_id, tile_window)
                labels[output_window] = class_values[logits.max(0).indices.cpu().numpy()]
                if compute_score:
                    scores[output_window] = compute_score(logits.softmax(0)).cpu().numpy()
            for pixel_index, values in learner.iter_fixed_labels(tile_id, tile_window):
                labels[output_window][pixel_index] = values
                if compute_score:
                    scores[output_window][pixel_index] = values == scored_value if scored_value else 0
        return labels, scores

    def _get_or_create_learner(self, first_tile: TileId) -> IncrementalLearner:
        if not self._learner:
            feature_cache = TileFeatureCache(
                self._model,
                self._classifier.scale,
                self._tiled_images,
                first_tile,
                self._slice_step,
                self._memory_limit_bytes,
            )
            self._learner = IncrementalLearner(self._classifier, feature_cache, self._seed)
        return self._learner

    @use_full_precision()
    def _get_fitted_learner(self) -> IncrementalLearner:
        if not self._learner or not self._learner.strokes:
            raise InputError("strokes: nothing is drawn yet; call learn first")
        self._learner.update_classifier()
        return self._learner

    def _tile_images(self, layout: ArrayLayout) -> TiledImages:
        return TiledImages(
            self.images,
            layout,
            self._model.tiling.tile_size,
            self._memory_limit_bytes / (2 * MIN_CACHED_TILES),
        )

    def _validate_index(self, index: int) -> int:
        if not isinstance(index, int | np.integer) or not -len(self.images) <= index < len(self.images):
            raise InputError(f"index: there are {len(self.images)} images, so {index!r} is not a valid index")
        return int(index) % len(self.images)


def _compute_uncertainty(probabilities: Tensor) -> Tensor:
    class_count = len(probabilities)
    return (1 - probabilities.amax(0)).mul_(class_count / max(1, class_count - 1))


def _extract_tile_strokes(core: np.ndarray, tile: Tile) -> TileStrokes:
    rows, columns = np.divmod(np.flatnonzero(core != 0), core.shape[1])
    if (values := core[rows, columns]).max() > MAX_CLASS_VALUE:
        raise InputError(
            f"strokes: the value {values.max()} is over the limit of {MAX_CLASS_VALUE} for a class"
        )
    coordinates = np.stack([rows, columns], 1) + tile.core_in_window.corner
    return TileStrokes(torch.from_numpy(coordinates), torch.from_numpy(values.astype(np.int64)))
