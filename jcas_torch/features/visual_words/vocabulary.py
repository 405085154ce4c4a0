"""Extraction of visual word maps."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_greyscale, to_lab
from jcas_torch.features.examples import ExampleSet
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.grid import CellGrid
from jcas_torch.features.visual_words.codebook import KMEANS_ITERATIONS, Codebook
from jcas_torch.features.visual_words.descriptors import (
    DESCRIPTORS,
    MAX_DESCRIPTOR_RADIUS,
    MAX_DESCRIPTOR_SPACING,
    DescriptorInput,
)
from jcas_torch.features.visual_words.sift import compute_dense_sift
from jcas_torch.geometry import Tile
from jcas_torch.io.limits import DEFAULT_LIMITS
from jcas_torch.runtime.heap import concatenate_tensors
from jcas_torch.runtime.scheduler import map_tiles
from jcas_torch.runtime.transfers import read_buffer
from jcas_torch.serialization.module import MAX_SPATIAL_SIZE, StateChecks, are_indices_in_range
from jcas_torch.utils.progress import track_progress

MAX_WORDS = 256
"""The maximum codebook size, since a word is stored as uint8."""

MAX_CODEBOOK_IMAGES, MAX_CODEBOOK_DESCRIPTORS = 48, 24_000

MAX_SCRIBBLE_CODEBOOK_DESCRIPTORS, SCRIBBLE_KMEANS_ITERATIONS = 4000, 4
"""They apply to scribbles beside a pixel classifier, where the booster has little weight."""

MAX_SIFT_CODEBOOK_IMAGES, MAX_SIFT_CODEBOOK_DESCRIPTORS = 200, 100_000
"""The sample limits of `SiftWordExtractor`, whose codebook is larger."""

LIGHTNESS_WEIGHT, CHROMA_WEIGHT = 0.005, 0.015
"""The weights of one unit of L, and of a or b, relative to a unit-length SIFT descriptor."""


class WordMap(NamedTuple):
    """The visual words of an image, with their codebook centres and grid."""

    words: Tensor
    """The descriptors×h×w uint8 word indices."""
    centres: dict[str, Tensor]
    """The words×D centres of each codebook, by descriptor name."""
    grid: CellGrid
    typical_shape: tuple[int, int]
    """The median row and column counts of cells in the training images."""


class VisualVocabulary(FeatureExtractor):
    """One codebook per descriptor type. `sizes` maps descriptor names to word counts."""

    title = "Finding words"

    def __init__(self, sizes: Mapping[str, int], stride: int | None = None, detailed: bool = True) -> None:
        """If `stride` is None, `fit` derives it from the image sizes and, if `detailed`, class widths."""
        super().__init__()
        self.fixed_stride, self.detailed = stride, detailed
        self.codebooks = nn.ModuleDict({name: Codebook(size) for name, size in sizes.items()})
        self.stride: Tensor = nn.Buffer(torch.tensor(1))
        self.typical: Tensor = nn.Buffer(torch.ones(2, dtype=torch.long))

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        grid = (
            CellGrid(self.fixed_stride)
            if self.fixed_stride
            else CellGrid.from_mask_statistics(examples.mask_statistics, self.detailed)
        )
        self.stride.fill_(grid.stride)
        shapes = torch.tensor([grid.get_shape(*example.features.size) for example in examples])
        self.typical.copy_(shapes.median(0).values)
        has_low_weight = examples.mask_statistics.is_sparse and not self.detailed
        samples = examples.sample_vectors(
            lambda example: self._compute_descriptors([example.features], grid),
            MAX_CODEBOOK_IMAGES,
            MAX_SCRIBBLE_CODEBOOK_DESCRIPTORS if has_low_weight else MAX_CODEBOOK_DESCRIPTORS,
            generator,
        )
        iteration_count = SCRIBBLE_KMEANS_ITERATIONS if has_low_weight else KMEANS_ITERATIONS
        for codebook in track_progress(self._codebooks, "Learning codebooks"):
            codebook.fit(next(samples), generator, iteration_count)

    def extract_batch(self, batch: Sequence[ImageFeatures]) -> list[WordMap]:
        """Return the word map of each image in `batch`. The result does not depend on the tiling."""
        grid = CellGrid(read_buffer(self.stride))
        shape = grid.get_shape(*batch[0].size)
        margin = -(-MAX_DESCRIPTOR_RADIUS // grid.cell_size) * grid.stride
        maps: dict[int, Tensor] = {}
        tiles = batch[0].tiling.make_tiles(batch[0].size, margin, MAX_DESCRIPTOR_SPACING * grid.stride)

        def find_tile_words(tile: Tile) -> list[Tensor]:
            crops = [features.crop_window(tile.window) for features in batch]
            pairs = zip(self._codebooks, self._compute_descriptors(crops, grid), strict=True)
            return [codebook(descriptors).byte() for codebook, descriptors in pairs]

        for tile, words_by_type in zip(
            tiles, map_tiles(find_tile_words, tiles, self.stride.device), strict=True
        ):
            for type_index, tile_words in enumerate(words_by_type):
                # A smooth descriptor is computed only every `step` cells.
                step = max(
                    -(-cell_count // word_count)
                    for cell_count, word_count in zip(
                        grid.get_shape(*tile.window.size), tile_words.shape[1:], strict=True
                    )
                )
                if type_index not in maps:
                    map_shape = (-(-length // step) for length in shape)
                    maps[type_index] = tile_words.new_empty(len(batch), *map_shape)
                core_in_window, core = (
                    window.scale_down(step * grid.stride) for window in (tile.core_in_window, tile.core)
                )
                maps[type_index][core] = tile_words[core_in_window]
        words = maps[0].new_empty(len(batch), len(maps), *shape)
        for type_index, out in enumerate(words.split(1, 1)):
            out.copy_(F.interpolate(maps.pop(type_index)[:, None], shape, mode="nearest-exact"))
        centres = {
            name: codebook.centres for name, codebook in zip(self.codebooks, self._codebooks, strict=True)
        }
        row_count, column_count = read_buffer(self.typical)
        return [WordMap(image_words, centres, grid, (row_count, column_count)) for image_words in words]

    def check_state(self, num_classes: int) -> StateChecks:
        yield "stride", self.stride.ndim == 0 and 1 <= self.stride <= MAX_SPATIAL_SIZE
        yield (
            "typical",
            self.typical.shape == (2,) and are_indices_in_range(self.typical - 1, DEFAULT_LIMITS.max_pixels),
        )

    @property
    def _codebooks(self) -> list[Codebook]:
        return cast(list[Codebook], list(self.codebooks.values()))

    def _compute_descriptors(self, batch: Sequence[ImageFeatures], grid: CellGrid) -> Iterator[Tensor]:
        """Yield the B×a×b×D descriptors of each type, one type at a time."""
        inputs = DescriptorInput.from_batch(batch, grid)
        return (DESCRIPTORS[name](inputs).movedim(1, -1) for name in self.codebooks)


class SiftWordExtractor(FeatureExtractor):
    """Fulkerson et al.'s visual words: one large codebook of dense SIFT with weakly weighted colour.

    It computes an h×w map on the CPU, with one word per cell of `stride`×`stride` pixels.
    """

    title = "Finding words"

    def __init__(self, word_count: int, bin_size: int, stride: int, colour_weight: float) -> None:
        super().__init__()
        self.codebook = Codebook(word_count)
        self.bin_size = bin_size
        self.stride = stride
        self.colour_weight = colour_weight

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        (descriptors,) = examples.sample_vectors(
            lambda example: [self._compute_descriptors(example.features, 2 * self.stride)],
            MAX_SIFT_CODEBOOK_IMAGES,
            MAX_SIFT_CODEBOOK_DESCRIPTORS,
            generator,
        )
        self.codebook.fit(descriptors, generator)

    def extract_batch(self, batch: Sequence[ImageFeatures]) -> list[Tensor]:
        return list(map(self._compute_word_map, batch))

    def _compute_word_map(self, features: ImageFeatures) -> Tensor:
        words = torch.empty(CellGrid(self.stride).get_shape(*features.size), dtype=torch.int16)
        for tile, crop in features.iter_tiles(3 * self.bin_size, self.stride):
            tile_words = self.codebook(self._compute_descriptors(crop, self.stride))
            words[tile.core.scale_down(self.stride)] = (
                tile_words[tile.core_in_window.scale_down(self.stride)].short().cpu()
            )
        return words

    def _compute_descriptors(self, features: ImageFeatures, stride: int) -> Tensor:
        """Return h×w×D descriptors: SIFT, followed by the mean colour of the cell at its centre."""
        images = features.pixels[None]
        weights = (
            [LIGHTNESS_WEIGHT, CHROMA_WEIGHT, CHROMA_WEIGHT] if images.shape[1] == 3 else [LIGHTNESS_WEIGHT]
        )
        colours = to_lab(F.avg_pool2d(images, stride, ceil_mode=True))[0]
        colours *= self.colour_weight * colours.new_tensor(weights)[:, None, None]
        return concatenate_tensors(
            [compute_dense_sift(to_greyscale(images), self.bin_size, stride)[0], colours]
        ).movedim(0, -1)
