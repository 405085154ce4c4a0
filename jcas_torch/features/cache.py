"""The per-image feature cache, which both the unary and the field read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from jcas_torch.features.color import to_lab
from jcas_torch.geometry import FULL_IMAGE_BOX, NormalizedBox, Tile, Tiling, Window
from jcas_torch.runtime.memory import MemoryQuota


class ImageSource(Protocol):
    """A C×H×W image on a model's intensity scale that is indexed by `Window`. A tensor qualifies."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, window: Window, /) -> Tensor: ...


class SliceContext(NamedTuple):
    """The depth layers of a volume before and after a slice."""

    means: ImageSource
    """For each layer in order, the channels of its mean image before the slice, then those after it."""
    distances: tuple[float, ...]
    """The distance from the slice to the centre of each layer, in pixels."""
    is_from_volume: bool
    """False for a 2D image, for which every mean is the image itself."""


class BatchedFeature(Protocol):
    """A feature that a GPU computes faster for several images of one size."""

    def __call__(self, features: "ImageFeatures", /) -> Any:
        return self.extract_batch([features])[0]

    def extract_batch(self, batch: Sequence["ImageFeatures"], /) -> Sequence[Any]: ...


@dataclass(eq=False)
class ImageFeatures:
    """An image, or a window of one, with lazily computed and cached features.

    A feature is any function of this object. Those that are learnt from training images are the model's
    `extractors`, and `features[name]` returns their result for the full image.
    """

    source: ImageSource
    extractors: Mapping[str, BatchedFeature] = field(default_factory=dict)
    tiling: Tiling = field(default_factory=Tiling)
    style: int | None = None
    """The index of the style that the user assigned to the image."""
    crop_box: NormalizedBox = FULL_IMAGE_BOX
    """The position of the image in the larger image that it was cropped from for training."""
    slice_context: SliceContext | None = None
    """Set only for a model that was trained on volumes."""
    memory_quota: MemoryQuota | None = None
    """The cache quota that the training images share. Features that exceed it are recomputed on demand."""
    flipped_from: "tuple[ImageFeatures, tuple[int, ...]] | None" = None
    cropped_from: "tuple[ImageFeatures, Window] | None" = None

    def __post_init__(self) -> None:
        self.window = self.cropped_from[1] if self.cropped_from else Window.from_size(self.source.shape[1:])
        self._persistent_cache: dict[Any, Any] = {}
        self._transient_cache: dict[Any, Any] = {}

    @property
    def full_image(self) -> "ImageFeatures":
        return self.cropped_from[0] if self.cropped_from else self

    @property
    def size(self) -> tuple[int, ...]:
        return self.window.size

    @cached_property
    def values(self) -> Tensor:
        """The C×H×W intensities, scaled so that the training images' typical range is [0, 1]."""
        return self.source[self.window]

    @cached_property
    def pixels(self) -> Tensor:
        """`values`, clipped to [0, 1]."""
        return self.values.clamp(0, 1)

    @cached_property
    def lab(self) -> Tensor:
        return to_lab(self.pixels)

    @cached_property
    def lab_on_cpu(self) -> Tensor:
        """`lab` on the CPU, where superpixels and the field's graph are computed."""
        return self.lab.cpu().contiguous()

    def __getitem__(self, name: str) -> Any:
        return self.full_image.get_feature(self.extractors[name], persistent=True)

    def get_feature[T](self, feature: Callable[["ImageFeatures"], T], persistent: bool = False) -> T:
        """Return `feature(self)`, cached. Set `persistent` if it is small enough to hold for all examples."""
        if not self.has_feature(feature):
            self.set_feature(feature, feature(self), persistent)
        elif persistent and feature in self._transient_cache:
            self.set_feature(feature, self._transient_cache[feature], persistent)
        return (
            self._persistent_cache[feature]
            if feature in self._persistent_cache
            else self._transient_cache[feature]
        )

    def has_feature(self, feature: Callable[["ImageFeatures"], Any]) -> bool:
        return feature in self._persistent_cache or feature in self._transient_cache

    def set_feature[T](
        self, feature: Callable[["ImageFeatures"], T], value: T, persistent: bool = False
    ) -> None:
        """Cache a `value` of `feature` that was computed in a batch or by another process."""
        persistent = persistent and (self.memory_quota is None or self.memory_quota.try_reserve(value))
        (self._persistent_cache if persistent else self._transient_cache)[feature] = value

    def release_features(self) -> None:
        """Free all cached features except the persistent ones."""
        self._transient_cache.clear()
        for property_name in "values", "pixels", "lab", "lab_on_cpu":
            vars(self).pop(property_name, None)

    def crop_window(self, window: Window) -> "ImageFeatures":
        """Return the features of `window`, which is relative to the full image and is clipped to it."""
        window = window.add_margin(0, self.full_image.size)
        for candidate in self, self.full_image:
            if window == candidate.window:
                return candidate
        return replace(self.full_image, cropped_from=(self.full_image, window), memory_quota=None)

    def iter_tiles(self, margin: int = 0, period: int = 1) -> Iterator[tuple[Tile, "ImageFeatures"]]:
        """Yield each tile of the full image with the features of its window. A small image is one tile."""
        for tile in self.tiling.make_tiles(self.full_image.size, margin, period):
            yield tile, self.crop_window(tile.window)

    def flip_axes(self, axes: tuple[int, ...]) -> "ImageFeatures":
        """Return the full image, reversed along `axes`: -2 for rows and -1 for columns."""
        full_image = self.full_image
        source, crop_box = _FlippedSource(full_image.source, axes), full_image.crop_box.flip_axes(axes)
        flipped = replace(
            full_image, source=source, crop_box=crop_box, flipped_from=(full_image, axes), memory_quota=None
        )
        if slice_context := full_image.slice_context:
            flipped.slice_context = slice_context._replace(means=_FlippedSource(slice_context.means, axes))
        return flipped


def compute_batched_feature(
    batch: Sequence[ImageFeatures], feature: BatchedFeature, persistent: bool = False
) -> None:
    """Compute `feature` in one call for the images of `batch` that have not cached it."""
    if uncached := [features for features in batch if not features.has_feature(feature)]:
        for features, value in zip(uncached, feature.extract_batch(uncached), strict=True):
            features.set_feature(feature, value, persistent)


@dataclass(frozen=True)
class _FlippedSource:
    source: ImageSource
    axes: tuple[int, ...]

    @property
    def shape(self) -> torch.Size:
        return self.source.shape

    def __getitem__(self, window: Window) -> Tensor:
        flipped_window = Window(
            slice(self.shape[axis] - span.stop, self.shape[axis] - span.start) if axis in self.axes else span
            for axis, span in zip((-2, -1), window.spans, strict=True)
        )
        return self.source[flipped_window].flip(self.axes)
