"""Backbone patch features for a full image of any size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.errors import InputError
from jcas_torch.features.backbone import (
    SCRIBBLE_PATCH_COUNT,
    Backbone,
    compute_scribble_patch_count,
    load_network,
)
from jcas_torch.features.cache import BatchedFeature, ImageFeatures, compute_batched_feature
from jcas_torch.features.examples import ExampleSet, sample_rows
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.visual_words.codebook import Codebook
from jcas_torch.geometry import Window
from jcas_torch.io.limits import is_mosaic
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.serialization.module import StateChecks
from jcas_torch.utils.progress import track_progress

PATCH_WORD_COUNT = 96
MAX_CODEBOOK_IMAGES, MAX_CODEBOOK_PATCHES = 48, 10_000

MIN_VIEW_OVERLAP = 0.25
"""The minimum overlap of neighbouring views of a mosaic, as a fraction of the view size."""


class PatchFeatures(NamedTuple):
    """A grid of patches that spans an image."""

    vectors: Tensor
    """The a×b×D float16 feature vectors."""
    words: Tensor
    """The a×b word indices."""
    centres: Tensor
    """The codebook centre of each word."""

    def flip_axes(self, axes: tuple[int, ...]) -> "PatchFeatures":
        """Approximate the flipped image's patches by flipping the grid, which avoids a backbone pass."""
        return PatchFeatures(
            self.vectors.flip([axis - 1 for axis in axes]), self.words.flip(axes), self.centres
        )

    def project_vectors(self, weights: Tensor) -> Tensor:
        """Return the K×a×b projection by (D + 1)×K `weights`, whose last row is the bias."""
        # Project in strips, since a float32 copy of a mosaic's patches would be large.
        strips = [strip.float() @ weights[:-1] + weights[-1] for strip in self.vectors.split(64)]
        return torch.cat(strips).movedim(-1, 0)


class PatchExtractor(FeatureExtractor):
    """Runs the backbone, and quantises each patch to a visual word."""

    title = "Running the backbone"
    ADDED_BUFFERS: ClassVar = {"from_scribbles": False, "scribble_patch_count": SCRIBBLE_PATCH_COUNT}

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.settings, self.codebook = backbone, Codebook(PATCH_WORD_COUNT)
        self.area: Tensor = nn.Buffer(torch.tensor(1))
        """The median pixel count of the training images."""
        self.fingerprint: Tensor = nn.Buffer(torch.tensor(0))
        """The fingerprint of the backbone weights at training time, or zero if it is unknown."""
        self.from_scribbles: Tensor = nn.Buffer(torch.tensor(False))
        self.scribble_patch_count: Tensor = nn.Buffer(torch.tensor(SCRIBBLE_PATCH_COUNT))

    @property
    def backbone(self) -> Backbone:
        """`settings`, with the default patch count for the training labels."""
        if self.settings.patches or not read_buffer(self.from_scribbles):
            return self.settings
        return self.settings.model_copy(update={"patches": read_buffer(self.scribble_patch_count)})

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        self.from_scribbles.fill_(examples.is_sparse)
        self.area.fill_(median(math.prod(example.features.size) for example in examples))
        self.scribble_patch_count.fill_(compute_scribble_patch_count(int(self.area)))
        self.fingerprint.fill_(load_network(self.backbone.name, self.area.device).fingerprint)
        sampled_examples = examples.sample_examples(MAX_CODEBOOK_IMAGES, generator)
        vector_feature = _PatchVectorFeature(self.backbone)
        sampled_examples.cache_feature(vector_feature, self.title)
        vectors = torch.cat(
            [example.features.get_feature(vector_feature).flatten(0, 1) for example in sampled_examples]
        )
        self.codebook.fit(sample_rows(vectors, MAX_CODEBOOK_PATCHES, generator).float(), generator)

    def load_resources(self) -> None:
        name = self.backbone.name
        if read_buffer(self.fingerprint) not in (0, load_network(name, self.area.device).fingerprint):
            raise InputError(
                f"backbone.name: timm's weights for {name} are not those that this model was trained on; "
                "point HF_HOME at a copy of those, or train again"
            )

    def extract_batch(self, batch: Sequence[ImageFeatures]) -> list[PatchFeatures]:
        self.load_resources()
        if flips := [features.flipped_from for features in batch if features.flipped_from]:
            return [original.get_feature(self).flip_axes(axes) for original, axes in flips]
        if is_mosaic(batch[0].size, read_buffer(self.area)):
            return list(map(self._extract_mosaic, batch))
        vector_feature = _PatchVectorFeature(self.backbone)
        compute_batched_feature(batch, vector_feature)
        return [self._quantize_vectors(features.get_feature(vector_feature)) for features in batch]

    def check_state(self, num_classes: int) -> StateChecks:
        yield "area", self.area.ndim == 0 and self.area > 0
        yield "fingerprint", self.fingerprint.ndim == 0
        yield "from_scribbles", self.from_scribbles.ndim == 0
        yield (
            "scribble_patch_count",
            self.scribble_patch_count.ndim == 0 and 1 <= self.scribble_patch_count <= SCRIBBLE_PATCH_COUNT,
        )

    def _quantize_vectors(self, vectors: Tensor) -> PatchFeatures:
        return PatchFeatures(vectors, self.codebook(vectors.float()).byte(), self.codebook.centres)

    def _extract_mosaic(self, features: ImageFeatures) -> PatchFeatures:
        """Extract the patches of a mosaic from overlapping views, each the size of a training image."""
        training_pixel_count = read_buffer(self.area)
        size = features.size
        view_size = math.isqrt(self.backbone.patch_count)
        shape = [
            max(1, min(length, round(length * view_size / math.sqrt(training_pixel_count))))
            for length in size
        ]
        view_shape = [min(view_size, count) for count in shape]
        centres = self.codebook.centres
        # A patch has more weight near the centre of a view, which hides the seams between views.
        weight = torch.outer(*(torch.bartlett_window(n + 2, periodic=False)[1:-1] for n in view_shape)).to(
            centres
        )
        vectors = centres.new_zeros(centres.shape[1], *shape, dtype=torch.float16)
        total_weight, max_weight = centres.new_zeros(2, *shape)
        words = total_weight.byte()
        for corner in track_progress(
            list(product(*map(_compute_view_starts, shape, view_shape))), self.title
        ):
            patch_window = Window.from_corner(corner, view_shape)
            spans = zip(patch_window.spans, size, shape, strict=True)
            pixel_window = Window(
                slice(span.start * length // count, span.stop * length // count)
                for span, length, count in spans
            )
            patch_count = max(
                1, round(self.backbone.patch_count * math.prod(pixel_window.size) / training_pixel_count)
            )
            view_vectors = self.backbone.model_copy(update={"patches": patch_count})(
                features.crop_window(pixel_window).pixels[None]
            )
            (view_vectors,) = F.interpolate(view_vectors.float().movedim(-1, 1), view_shape, mode="bilinear")
            total_weight[patch_window] += weight
            vectors[patch_window] = torch.lerp(
                vectors[patch_window].float(), view_vectors, weight / total_weight[patch_window]
            ).half()
            words[patch_window] = torch.where(
                weight > max_weight[patch_window],
                self.codebook(view_vectors.movedim(0, -1)).byte(),
                words[patch_window],
            )
            max_weight[patch_window] = max_weight[patch_window].maximum(weight)
        return PatchFeatures(vectors.movedim(0, -1), words, centres)


@dataclass(frozen=True)
class _PatchVectorFeature(BatchedFeature):
    """The unquantised patch vectors, as a feature, so that those that fitted the codebook are reused."""

    backbone: Backbone

    def extract_batch(self, batch: Sequence[ImageFeatures]) -> Sequence[Tensor]:
        return self.backbone(torch.stack([features.pixels for features in batch])).unbind()


def _compute_view_starts(length: int, view_size: int) -> list[int]:
    """Return the start offsets of evenly spaced views of `view_size` that overlap and span `length`."""
    view_count = 1 + math.ceil((length - view_size) / ((1 - MIN_VIEW_OVERLAP) * view_size))
    return torch.linspace(0, length - view_size, view_count).round().long().tolist()
