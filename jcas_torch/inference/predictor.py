"""Tiled prediction from an image's features, through the unary and the random field."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import starmap
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures, ImageSource, compute_batched_feature
from jcas_torch.features.grid import CellGrid
from jcas_torch.field.random_field import RandomField
from jcas_torch.field.slice_coupling import SliceCoupling, SliceLogits
from jcas_torch.geometry import Tile, Window
from jcas_torch.inference.confidence import ConfidenceAccumulator
from jcas_torch.inference.novelty import NoveltyDetector
from jcas_torch.inference.resampling import resize_labels, resize_maps, upsample_labels
from jcas_torch.model_selection.calibration import ProbabilityCalibrator
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.runtime.scheduler import WorkEstimate, map_tiles, parallel_map
from jcas_torch.runtime.threads import MIN_PIXELS_PER_THREAD, run_concurrently, use_single_thread
from jcas_torch.unary.base import Unary
from jcas_torch.utils.progress import track_progress

FIELD_MARGIN_PIXELS = 64
"""The width of the context around a tile's core that the random field receives."""

PredictionDetail = Literal["labels", "confidence", "probabilities"]
"""The outputs that a `Prediction` contains. Each level includes the preceding ones."""


class SliceNeighbours(NamedTuple):
    """A slice and its adjacent slices, as memoised functions from a window to its logits and colours."""

    current: Callable[[Window], SliceLogits]
    adjacent: Sequence[Callable[[Window], SliceLogits]]
    step: float
    """The distance between adjacent slices, in pixels."""


class PredictionRequest(NamedTuple):
    """An image to segment."""

    features: ImageFeatures
    unary: Unary
    """The model's unary or, for a training image, the unary of the fold that held it out."""
    neighbours: SliceNeighbours | None = None
    cache_logits: bool = False
    """Whether `features` caches the logits for later steps."""
    fixed_labels: Tensor | None = None
    """Hard label constraints at the size of `features`; `UNLABELLED` at unconstrained pixels."""
    context: Any = None
    """Any value of the caller's, such as a path or a ground-truth mask. The prediction returns it."""

    def get_logits(self, crop: ImageFeatures) -> Tensor:
        return crop.get_feature(self.unary, self.cache_logits)


class Prediction(NamedTuple):
    labels: dict[str, Tensor]
    """H×W uint8 labels by stage; `UNLABELLED` at no-data pixels."""
    confidence: Tensor
    """3×L. For each class: its mean probability over the pixels that are assigned to it, the fraction of
    those that are stable, and the expected fraction of the image that belongs to it but has another label."""
    probabilities: Tensor
    """L×H×W."""
    novelty: float | None = None
    """Above 1 if the image is unlike the training images. It is computed together with `confidence`."""
    context: Any = None
    """The `context` of the request."""


class InverseTransform(NamedTuple):
    """Undoes the preprocessor's resampling and no-data filling. It holds no reference to the image."""

    input_size: Sequence[int] | None = None
    nodata_mask: Tensor | None = None

    @classmethod
    def from_source(cls, source: ImageSource) -> Self:
        return cls(source.input_size, source.nodata_mask) if isinstance(source, ScaledImage) else cls()

    def restore_prediction(self, prediction: Prediction) -> Prediction:
        """Return `prediction` at `input_size`, with `UNLABELLED` labels and NaN probabilities at no-data."""
        size, labels, probabilities = self.input_size, prediction.labels, prediction.probabilities
        if size:
            labels = {stage: resize_labels(stage_labels, size) for stage, stage_labels in labels.items()}
            probabilities = resize_maps(probabilities, size) if len(probabilities) else probabilities
        if self.nodata_mask is not None:
            nodata_mask = self.nodata_mask.to(probabilities.device)
            for stage_labels in labels.values():
                stage_labels.masked_fill_(nodata_mask, UNLABELLED)
            if len(probabilities):
                probabilities.masked_fill_(nodata_mask, torch.nan)
            if nodata_mask.all():
                prediction = prediction._replace(novelty=None)
        return prediction._replace(labels=labels, probabilities=probabilities)


class Predictor:
    """Predicts labels for each of `stages`: "unary", the unary's components, or stages of the field.

    Outputs that `detail` excludes are empty tensors.
    """

    def __init__(
        self,
        unary: Unary,
        field: RandomField,
        calibrator: ProbabilityCalibrator,
        novelty: NoveltyDetector,
        stages: Sequence[str],
        detail: PredictionDetail,
    ) -> None:
        self.field, self.calibrator, self.stages, self.detail = field, calibrator, stages, detail
        self.novelty = novelty
        self.infer = field.make_inference(
            [stage for stage in stages if stage not in ("unary", *unary.components)]
        )
        self.margin = max(FIELD_MARGIN_PIXELS, unary.margin)
        self.period = math.lcm(field.builder.period, unary.period)

    def stream_predictions(self, requests: Iterable[PredictionRequest]) -> Iterator[Prediction]:
        """Yield a prediction for each of `requests` in order, at the size of its input image."""

        def estimate_work(request: PredictionRequest) -> WorkEstimate:
            # Not independent: a training image caches its features, and slices share their logits.
            features = request.features
            independent = not (features.memory_quota or request.neighbours)
            return WorkEstimate(
                _get_original_size(features), self.field.num_classes, features.crop_box, independent
            )

        results = parallel_map(self._predict_batch, requests, estimate_work, self.field.builder.device)
        # Restore in the caller's thread, so that queued results are not enlarged beyond their estimate.
        return starmap(InverseTransform.restore_prediction, results)

    def predict_image(self, request: PredictionRequest) -> Prediction:
        features, merger = request.features, TileMerger(self, request.features)
        tiles = features.tiling.make_tiles(features.size, self.margin, self.period)
        results = map_tiles(
            partial(self._predict_tile, request), tiles, self.field.builder.device, self.field.num_classes
        )
        for tile, crop, logits, labels in track_progress(results, "Labelling tiles", len(tiles)):
            merger.add_tile(tile, crop, logits, labels)
            if crop is not features:  # The progress bar holds it while the next tile is computed.
                crop.release_features()
        novelty = None if self.detail == "labels" else self.novelty(features)
        features.release_features()
        confidence = merger.confidence.compute_confidence()
        return Prediction(merger.labels, confidence, merger.probabilities, novelty, request.context)

    def _predict_tile(
        self, request: PredictionRequest, tile: Tile
    ) -> tuple[Tile, ImageFeatures, Tensor, dict[str, Tensor]]:
        """Return the arguments of `TileMerger.add_tile`."""
        crop = request.features.crop_window(tile.window)
        if neighbours := request.neighbours:
            logits = neighbours.current(crop.window).logits
            coupled_logits = self._couple_slices(crop, logits, neighbours)
        else:
            self._precompute_features(request.unary, crop)
            logits = coupled_logits = request.get_logits(crop)
        fixed_labels = None if request.fixed_labels is None else request.fixed_labels[crop.window]
        labels = self.infer(crop, coupled_logits, fixed_labels)
        if "unary" in self.stages:
            labels["unary"] = logits.max(0).indices
        for name, component in request.unary.components.items():
            if name in self.stages:
                labels[name] = crop.get_feature(component).max(0).indices
        return tile, crop, logits, labels

    def _precompute_features(self, unary: Unary, crop: ImageFeatures) -> None:
        """Cache the logits of the components of `unary` and the superpixels, which are independent.

        On the CPU they run concurrently, since their torch operations are too small to share between cores.
        """
        components = unary.get_active_components()
        if not components or crop.has_feature(unary) or not crop.values.is_cpu:
            return
        # A backbone, or the words of several tiles, can use every core, and more than one task may need them.
        for name, extractor in crop.extractors.items():
            if name != "words" or (crop.cropped_from and len(components) > 1):
                crop.full_image.get_feature(extractor, persistent=True)
        tasks = [partial(crop.get_feature, component) for component in components]
        run_concurrently(*tasks, partial(self.field.builder.compute_superpixels, crop))

    def _couple_slices(self, crop: ImageFeatures, logits: Tensor, neighbours: SliceNeighbours) -> Tensor:
        adjacent_logits = [get_slice_logits(crop.window) for get_slice_logits in neighbours.adjacent]
        return SliceCoupling(self.field.builder, self.field.model)(
            SliceLogits(logits, crop.lab), adjacent_logits, neighbours.step
        )

    def _predict_batch(self, requests: list[PredictionRequest]) -> list[tuple[InverseTransform, Prediction]]:
        # Only small images are batched, and only on a GPU.
        if len(batch := [request.features for request in requests]) > 1:
            for extractor in batch[0].extractors.values():
                compute_batched_feature(batch, extractor, persistent=True)
        with use_single_thread() if _has_only_small_operations(batch[0]) else nullcontext():
            return [
                (InverseTransform.from_source(request.features.source), self.predict_image(request))
                for request in requests
            ]


def _has_only_small_operations(features: ImageFeatures) -> bool:
    """Return whether waking torch's threads would cost more than they save on this image.

    The extractors other than `words` come with large matrix products at any image size.
    """
    return math.prod(features.size) <= 2 * MIN_PIXELS_PER_THREAD and features.extractors.keys() == {"words"}


def _get_original_size(features: ImageFeatures) -> Sequence[int]:
    """Return the height and width of the input image, before any downsampling."""
    return features.source.original.shape[1:] if isinstance(features.source, ScaledImage) else features.size


class TileMerger:
    """Assembles one image's full-resolution prediction from its tiles."""

    def __init__(self, predictor: Predictor, features: ImageFeatures) -> None:
        self.calibrator = predictor.calibrator
        self.size = _get_original_size(features)
        source = features.source
        self.downsampled_source = (
            source if isinstance(source, ScaledImage) and source.downsampling_factor > 1 else None
        )
        self.nodata_source = (
            source if isinstance(source, ScaledImage) and source.nodata_mask is not None else None
        )
        template, class_count = predictor.calibrator.terms, predictor.field.num_classes
        self.labels = {stage: template.new_empty(self.size, dtype=torch.uint8) for stage in predictor.stages}
        self.probabilities = template.new_empty(
            (class_count, *self.size) if predictor.detail == "probabilities" else 0
        )
        self.confidence = ConfidenceAccumulator(class_count * (predictor.detail != "labels"), template.device)
        self.needs_probabilities = predictor.detail != "labels"

    def add_tile(self, tile: Tile, crop: ImageFeatures, logits: Tensor, labels: dict[str, Tensor]) -> None:
        """Write the core region of a tile's L×H×W `logits` and H×W `labels` to the prediction."""
        shrink = self.downsampled_source.downsampling_factor if self.downsampled_source else 1
        core = tile.core.scale_up(shrink).add_margin(0, self.size)
        core_in_window = core.make_relative_to(tile.window.scale_up(shrink))
        for stage, stage_labels in self.labels.items():
            stage_labels[core] = (
                upsample_labels(labels[stage], crop, self.downsampled_source)
                if self.downsampled_source
                else labels[stage]
            )[core_in_window]
        if self.needs_probabilities:
            core_labels = labels["full"][tile.core_in_window].contiguous()
            probabilities = self.calibrator(logits[tile.core_in_window], core_labels)
            nodata_mask = self.nodata_source.get_nodata_mask(tile.core) if self.nodata_source else None
            self.confidence.add_tile(probabilities, core_labels, nodata_mask)
            if len(self.probabilities):
                if self.downsampled_source:
                    probabilities = self.calibrator(
                        CellGrid(shrink).upsample_scores(logits, tile.window.scale_up(shrink).size)[
                            core_in_window
                        ],
                        self.labels["full"][core].long(),
                    )
                self.probabilities[core] = probabilities
