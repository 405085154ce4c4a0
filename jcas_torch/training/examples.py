"""Conversion of a caller's dataset to examples: validation, intensity scaling, downsampling and tiling."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from jcas_torch.constants import MAX_CLASSES, MIN_DENSE_COVERAGE, UNLABELLED
from jcas_torch.data.dataset import SegmentationDataset
from jcas_torch.data.labelled_image import LabelledImage
from jcas_torch.data.style_table import MAX_STYLES
from jcas_torch.data.validation import enable_sample_caches
from jcas_torch.errors import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import TrainingExample
from jcas_torch.features.grid import CellGrid
from jcas_torch.geometry import FULL_IMAGE_BOX
from jcas_torch.inference.preprocessor import Preprocessor
from jcas_torch.inference.resampling import resize_labels
from jcas_torch.io.image import NO_METADATA, ImageMetadata
from jcas_torch.io.legend import Legend
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.preprocessing.intensity import as_float
from jcas_torch.preprocessing.nodata import find_nodata_mask
from jcas_torch.preprocessing.validation import ImageMaskPairs, validate_image, validate_mask
from jcas_torch.runtime.heap import trim_heap
from jcas_torch.runtime.memory import (
    MASK_SPOOL_BYTES,
    LazyTensor,
    MemoryQuota,
    TensorSpool,
    TrainingMemoryBudget,
)
from jcas_torch.utils.progress import track_progress


@dataclass(frozen=True)
class DatasetItem:
    """The pair `dataset[index]`, which is read on demand."""

    dataset: ImageMaskPairs
    index: int
    is_validation: bool
    style: str | None
    sample: LabelledImage | None
    """The item's files, if `dataset` is one of this package's datasets."""
    is_repeatable: bool
    """Whether every read is known to give the same pair. Other datasets may apply random augmentation."""

    @property
    def name(self) -> str:
        """The argument of `fit` and the index, to cite in errors."""
        return f"{'validation' if self.is_validation else 'data'}[{self.index}]"

    @property
    def metadata(self) -> ImageMetadata:
        return self.sample.image_stats.metadata if self.sample else NO_METADATA

    def read_pair(self, num_classes: int = MAX_CLASSES) -> tuple[Tensor, Tensor]:
        """Return the validated float32 image, and its uint8 mask with `UNLABELLED` at nodata pixels."""
        pair = self.dataset[self.index]
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise InputError(f"{self.name}: expected an image and a mask")
        image = as_float(validate_image(pair[0], self.name, channel_count=0))
        mask = validate_mask(self.name, pair[1], image.shape[1:], num_classes)
        nodata_mask = find_nodata_mask(image)
        return image, mask if nodata_mask is None else mask.masked_fill(nodata_mask.cpu(), UNLABELLED)


def list_items(data: ImageMaskPairs | None, is_validation: bool = False) -> list[DatasetItem]:
    """Return the items of `data` without reading any. A `Subset` has the attributes of its dataset."""
    if data is None:
        return []
    base, base_indices, is_repeatable = _unwrap_subsets(data)
    styles = list(getattr(base, "styles", None) or [None] * len(base))
    if len(styles) != len(base) or not all(isinstance(style, str | None) for style in styles):
        raise InputError(f"data.styles: expected a name for each of the {len(base)} images")
    samples = base.samples if isinstance(base, SegmentationDataset) else [None] * len(base)
    return [
        DatasetItem(data, index, is_validation, styles[base_index], samples[base_index], is_repeatable)
        for index, base_index in enumerate(base_indices)
    ]


def _unwrap_subsets(data: Any) -> tuple[Any, Sequence[int], bool]:
    """Return the dataset inside any `Subset`s, the indices of `data` in it, and `is_repeatable`."""
    if isinstance(data, Subset):
        base, base_indices, is_repeatable = _unwrap_subsets(data.dataset)
        return base, [base_indices[index] for index in data.indices], is_repeatable and type(data) is Subset
    is_repeatable = type(data) in (list, tuple) or type(data).__getitem__ is SegmentationDataset.__getitem__
    return data, range(len(data)), is_repeatable


@contextmanager
def cache_decoded_files(items: Sequence[DatasetItem], memory_limit_bytes: float) -> Iterator[None]:
    """Decode each file of `items` only once inside this context, as far as `memory_limit_bytes` allows."""
    samples = [item.sample for item in items if item.sample]
    enable_sample_caches(samples, memory_limit_bytes)
    try:
        yield
    finally:
        for sample in samples:
            sample.cache.disable_caching()
        # Files are decoded in threads, whose heaps would keep the freed memory while the features grow.
        trim_heap()


def build_legend(data: ImageMaskPairs, is_labelled: Tensor) -> Legend:
    """Return the legend of `data`, or build one from its class names or else from label numbers.

    `is_labelled` has a boolean for each label, which is true if some mask contains it.
    """
    if is_labelled.sum() < 2:
        raise InputError("data: fewer than two classes are labelled")
    base, min_class_count = _unwrap_subsets(data)[0], int(is_labelled.nonzero().max()) + 1
    if not isinstance(legend := getattr(base, "legend", None), Legend):
        classes = getattr(base, "classes", min_class_count)
        legend = Legend.from_classes(classes if isinstance(classes, int) else list(map(str, classes)))
    if min_class_count > len(legend.names):
        raise InputError(
            f"data: a mask holds class {min_class_count - 1}, but there are {len(legend.names)} names"
        )
    return legend


def collect_distinct_styles(items: Sequence[DatasetItem]) -> list[str]:
    """Return the sorted distinct styles of `items`. Either all or none of them must have a style."""
    styles = sorted({item.style for item in items if item.style is not None})
    if styles and (names := [item.name for item in items if item.style is None]):
        raise InputError(f"{names[0]}: has no style, although other images have")
    if len(styles) > MAX_STYLES:
        raise InputError(f"data: has {len(styles)} styles, and the limit is {MAX_STYLES}")
    return styles


def build_tile_examples(
    items: Sequence[DatasetItem], preprocessor: Preprocessor, num_classes: int, budget: TrainingMemoryBudget
) -> list[TrainingExample]:
    """Build an example from each tile of `items`, except the tiles of a large image that have no label.

    An item that is not repeatable is read once and stored, so that its mask matches its image even if the
    dataset applies random augmentation.
    """
    image_spool, mask_spool = TensorSpool(budget.image_bytes), TensorSpool(MASK_SPOOL_BYTES)
    quota, shrink = MemoryQuota(budget.feature_bytes), int(preprocessor.shrink)

    def load_features(item: DatasetItem) -> tuple[ImageFeatures, Tensor]:
        image, mask = item.read_pair(num_classes)
        features = preprocessor.extract_features(image, item.style, item.metadata)
        size = compute_resampled_size(mask.shape, item.metadata.pixel_size, preprocessor.standard.pixel_size)
        return features, resize_labels(mask, size)

    def store_image(item: DatasetItem, crop: ImageFeatures) -> LazyTensor:
        # Never reload a large image or a volume: all of it would be decoded to read one tile.
        is_reloadable = item.is_repeatable and not (shrink > 1 or crop.cropped_from or crop.slice_context)
        if is_reloadable and not image_spool.has_capacity(crop.values):
            return _make_reloadable_image(crop.values, lambda: load_features(item)[0].values, item.name)
        return image_spool.put_image(crop.values)

    def iter_image_examples(image_index: int, item: DatasetItem) -> Iterator[TrainingExample]:
        features, mask = load_features(item)
        if item.sample:  # This was its last cached read, and the spool has the same part of the budget.
            item.sample.cache.disable_caching()
        is_sparse = int((mask != UNLABELLED).sum()) < MIN_DENSE_COVERAGE * mask.numel()
        for tile, crop in features.iter_tiles():
            labels = (
                CellGrid(shrink).downsample_labels(mask[tile.core.scale_up(shrink)])
                if shrink > 1
                else mask[tile.core]
            )
            if crop is features or (labels != UNLABELLED).any():
                crop_box = FULL_IMAGE_BOX.locate_window(tile.core, features.size)
                tile_features = replace(
                    features, source=store_image(item, crop), crop_box=crop_box, memory_quota=quota
                )
                if slice_context := features.slice_context:
                    tile_features.slice_context = slice_context._replace(
                        means=image_spool.put_image(slice_context.means[crop.window])
                    )
                yield TrainingExample(
                    tile_features,
                    mask_spool.put_mask(labels),
                    image_index,
                    item.is_validation,
                    is_sparse=is_sparse,
                )

    return [
        example
        for image_index, item in enumerate(track_progress(items, "Preparing images"))
        for example in iter_image_examples(image_index, item)
    ]


def _make_reloadable_image(values: Tensor, load_values: Callable[[], Tensor], name: str) -> LazyTensor:
    """Return `values` as a lazy image, rounded to float16 like a stored one. `load_values` must repeat it."""
    signature = _compute_signature(values.half())

    def reload_values() -> Tensor:
        if _compute_signature(reloaded_values := load_values().half()) != signature:
            raise InputError(f"{name}: the image changed during training, so its mask may not match")
        return reloaded_values

    return LazyTensor(values, reload_values)


def _compute_signature(values: Tensor) -> tuple[Sequence[int], int]:
    """Return the shape and checksum of `values`."""
    return values.shape, zlib.crc32(values.cpu().contiguous().numpy().data)
