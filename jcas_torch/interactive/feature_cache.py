"""A memory-bounded cache of the pixel classifier's inputs for each tile."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.errors import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.grid import MaskStatistics
from jcas_torch.geometry import FULL_IMAGE_BOX
from jcas_torch.interactive.tiles import TiledImages, TileId, TileStrokes, collect_class_values
from jcas_torch.io.image import ImageMetadata
from jcas_torch.io.volume import Volume, VolumeSlice
from jcas_torch.preprocessing.nodata import find_nodata_mask
from jcas_torch.preprocessing.tone_selection import MAX_TONE_IMAGES
from jcas_torch.preprocessing.validation import count_channels, read_array
from jcas_torch.segmenter import Segmenter
from jcas_torch.training.intensities import IntensityStatistics
from jcas_torch.unary.pixel.inputs import PixelInputNormalizer, PixelInputs
from jcas_torch.unary.pixel.training import augment_sharpness
from jcas_torch.utils.sequences import LazySequence

SCALE_SAMPLE_IMAGES = 3
"""The input scales are fitted once, on one tile from each of this many images."""

COARSE_GRID_CACHE_FRACTION = 1 / 4
"""The fraction of the cache for coarse grids. They are small, and training needs one per annotated tile."""


class TileFeatures(NamedTuple):
    inputs: PixelInputs
    coarse_grid: Tensor
    features: ImageFeatures
    """Its caches are released, so it holds only the pixels and a backbone's patch features."""
    nodata_mask: Tensor | None
    """True at no-data pixels."""


class TileFeatureCache:
    """An LRU cache of tile features. Evicted entries are recomputed on demand.

    The constructor fits the intensity mapping of `model` on `first_tile` and a few other tiles. `scale` is
    fitted when features are first needed, preferably on annotated tiles, whose features training reuses.
    """

    def __init__(
        self,
        model: Segmenter,
        scale: PixelInputNormalizer,
        tiled_images: TiledImages,
        first_tile: TileId,
        slice_step: float | None,
        memory_limit_bytes: float,
    ) -> None:
        self._model, self._scale = model, scale
        self._tiled_images, self._slice_step = tiled_images, slice_step
        # The caches hold no bound methods: a reference cycle would keep their memory until a collection.
        self._features = LRUCache[object, Any](
            (1 - COARSE_GRID_CACHE_FRACTION) * memory_limit_bytes, _count_bytes
        )
        self._coarse_grids = LRUCache[object, Tensor](
            COARSE_GRID_CACHE_FRACTION * memory_limit_bytes, lambda coarse_grid: coarse_grid.nbytes
        )
        self._whole_samples = LRUCache[object, Tensor | None](MAX_TONE_IMAGES)
        self._pending_features: dict[TileId, ImageFeatures] = {}
        """The features of the sampled tiles, which may already include a backbone's output."""
        self._first_tile = first_tile
        self._annotated_sample: dict[int, TileId] = {}
        """By image index, the first tile that was annotated before `scale` was fitted."""
        self._fit_intensities(model.settings.relative)

    def get_features(self, tile_id: TileId) -> TileFeatures:
        return _get_or_compute(self._features, tile_id, lambda: self._compute_features(tile_id))

    def get_augmented_inputs(self, tile_id: TileId) -> PixelInputs:
        return _get_or_compute(
            self._features, (tile_id, "augmented"), lambda: self._compute_augmented_inputs(tile_id)
        )

    def get_coarse_grid(self, tile_id: TileId) -> Tensor:
        return _get_or_compute(self._coarse_grids, tile_id, lambda: self.get_features(tile_id).coarse_grid)

    def add_annotated_tile(self, tile_id: TileId) -> None:
        """Raise `InputError` if the tile is unreadable. Compute its features, once the sample is complete."""
        if not self._is_scale_fitted:
            self._build_image_features(tile_id)
            self._annotated_sample.setdefault(tile_id.image_index, tile_id)
        if self._is_scale_fitted or len(self._annotated_sample) >= SCALE_SAMPLE_IMAGES:
            self.get_features(tile_id)

    def reselect_tone(self, strokes: Mapping[TileId, TileStrokes]) -> bool:
        """Let `strokes` choose between corrected and absolute intensities, as the full model's labels do.

        Return whether the choice changed. All features are then different.
        """
        image_indices = sorted({tile_id.image_index for tile_id in strokes})[:MAX_TONE_IMAGES]
        if self._model.settings.relative is not None or len(image_indices) < 2:
            return False
        preprocessor, class_values = self._model.preprocessor, collect_class_values(strokes)
        statistics = IntensityStatistics(preprocessor, image_indices)
        for tile_id, (coordinates, values) in strokes.items():
            if tile_id.image_index in image_indices:
                image, metadata = self._read_tile(tile_id, tile_id.slice_index)
                standardised = preprocessor.standardise_image(image, metadata)
                statistics.add_tone(tile_id.image_index, image, standardised, metadata)
                pixels = preprocessor.standardise_image(image[:, None, *coordinates.T], metadata)
                labels = torch.searchsorted(class_values, values)[None]
                statistics.add_labels(tile_id.image_index, preprocessor.scale.match_channels(pixels), labels)
        relative = bool(len(statistics.select_exemplars(None)))
        if relative == self._model.tone.is_enabled:
            return False
        self._features.clear()
        self._coarse_grids.clear()
        self._fit_intensities(relative)
        return True

    def _sample_tiles(self, first_tile: TileId) -> Iterator[tuple[TileId, np.ndarray]]:
        yield first_tile, self._tiled_images.read_tile(first_tile)
        image_count = len(self._tiled_images.images)
        for image_index in sorted(
            {
                (first_tile.image_index + n * image_count // SCALE_SAMPLE_IMAGES) % image_count
                for n in range(SCALE_SAMPLE_IMAGES)
            }
            - {first_tile.image_index}
        ):
            with suppress(InputError):  # An unreadable image is reported when it is opened.
                tile_id = self._tiled_images.get_central_tile(image_index)
                yield tile_id, self._tiled_images.read_tile(tile_id)

    def _fit_intensities(self, relative: bool | None) -> None:
        sample = dict(self._sample_tiles(self._first_tile))
        model = self._model
        channel_counts = list(map(count_channels, sample.values()))
        channel_count = 3 if channel_counts[0] == 1 and 3 in channel_counts else channel_counts[0]
        loaded_tiles = {}
        for tile_id, pixels in sample.items():
            try:
                loaded_tiles[tile_id] = read_array(pixels, f"images[{tile_id.image_index}]", channel_count)
            except InputError:
                if not loaded_tiles:
                    raise
        has_volumes = self._slice_step and any(
            self._tiled_images.count_slices(tile_id.image_index) > 1 for tile_id in loaded_tiles
        )
        reference = ReferenceMetadata.from_metadata([metadata for _, metadata in loaded_tiles.values()])
        model.standard = reference.model_copy(
            update={"slice_step": self._slice_step if has_volumes else None}
        )
        statistics = IntensityStatistics(
            model.preprocessor, [tile_id.image_index for tile_id in loaded_tiles]
        )
        for tile_id, (image, metadata) in loaded_tiles.items():
            whole_sample = self._get_whole_sample(tile_id.image_index, channel_count)
            standardised = model.preprocessor.standardise_image(image, metadata)
            statistics.add_tone(
                tile_id.image_index, image, standardised, metadata._replace(whole_sample=whole_sample)
            )
            statistics.add_range(tile_id.image_index, standardised)
        statistics.fit_mapping(relative)
        self._intensity_sample, self._is_scale_fitted = list(loaded_tiles), False

    def _fit_scale(self) -> None:
        model, generator, sample = self._model, torch.Generator().manual_seed(0), dict(self._annotated_sample)
        for tile_id in self._intensity_sample:
            sample.setdefault(tile_id.image_index, tile_id)
        self._pending_features = {
            tile_id: self._build_image_features(tile_id)[0]
            for tile_id in islice(sample.values(), SCALE_SAMPLE_IMAGES)
        }
        empty_mask = torch.tensor([[UNLABELLED]])
        unlabelled = ExampleSet(
            [TrainingExample(features, empty_mask) for features in self._pending_features.values()],
            0,
            MaskStatistics(),
            model.device,
        )
        if "patches" in model.extractors:
            model.extractors["patches"].fit(unlabelled, generator)
        self._scale.fit(unlabelled, generator)
        self._is_scale_fitted = True

    def _build_image_features(self, tile_id: TileId) -> tuple[ImageFeatures, Tensor | None]:
        image, metadata = self._read_tile(tile_id, tile_id.slice_index)
        if self._model.standard.slice_step:
            slices = LazySequence(
                lambda slice_index: self._read_tile(tile_id, slice_index)[0],
                range(self._tiled_images.count_slices(tile_id.image_index)),
            )
            volume = Volume(slices, self._model.standard.slice_step, image, torch.ones(1))
            metadata = metadata._replace(slice=VolumeSlice(volume, tile_id.slice_index))
        # Passing a crop box skips the intensity range check, since a tile may be blank or dark.
        return self._model.prepare_request(image, None, metadata, FULL_IMAGE_BOX).features, find_nodata_mask(
            image
        )

    def _read_tile(self, tile_id: TileId, slice_index: int) -> tuple[Tensor, ImageMetadata]:
        pixels = self._tiled_images.read_tile(tile_id._replace(slice_index=slice_index))
        channel_count = len(self._model.scale.low)
        image, metadata = read_array(pixels, f"images[{tile_id.image_index}]", channel_count)
        return image, metadata._replace(
            whole_sample=self._get_whole_sample(tile_id.image_index, channel_count)
        )

    def _get_whole_sample(self, image_index: int, channel_count: int) -> Tensor | None:
        key = image_index, channel_count
        return _get_or_compute(self._whole_samples, key, lambda: self._read_whole_sample(*key))

    def _read_whole_sample(self, image_index: int, channel_count: int) -> Tensor | None:
        if self._tiled_images.is_single_tile(image_index):
            return None
        return read_array(
            self._tiled_images.read_sample(image_index), f"images[{image_index}]", channel_count
        )[0]

    def _compute_features(self, tile_id: TileId) -> TileFeatures:
        if not self._is_scale_fitted:
            self._fit_scale()
        features, nodata_mask = self._build_image_features(tile_id)
        inputs = self._scale(features := self._pending_features.pop(tile_id, features))
        features.release_features()
        return TileFeatures(inputs, inputs.coarse_grid, features, nodata_mask)

    def _compute_augmented_inputs(self, tile_id: TileId) -> PixelInputs:
        """Compute the sharpness-augmented inputs on which the networks train, as in the full model."""
        features, generator = self.get_features(tile_id).features, torch.Generator().manual_seed(sum(tile_id))
        inputs = self._scale(features, augment_sharpness(features.values, generator))
        features.release_features()
        return inputs


def _get_or_compute[T](cache: LRUCache[object, T], key: object, compute_value: Callable[[], T]) -> T:
    if key in cache:
        return cache[key]
    value = compute_value()
    with suppress(ValueError):  # The value is larger than the cache.
        cache[key] = value
    return value


def _count_bytes(entry: TileFeatures | PixelInputs) -> int:
    if isinstance(entry, PixelInputs):
        return entry.fine.nbytes + entry.coarse.nbytes
    slice_context = entry.features.slice_context
    value_count = entry.features.source.shape.numel() + (
        slice_context.means.shape.numel() if slice_context else 0
    )
    return _count_bytes(entry.inputs) + entry.coarse_grid.nbytes + 4 * value_count
