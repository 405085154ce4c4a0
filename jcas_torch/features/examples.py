"""Labelled training examples, and parallel iteration over them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.grid import MaskStatistics
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.memory import LazyTensor
from jcas_torch.runtime.scheduler import CPU, WorkEstimate, map_images


@dataclass(eq=False)
class TrainingExample:
    """An image of at most one tile, and its labels."""

    features: ImageFeatures
    labels: Tensor | LazyTensor
    image_index: int = 0
    """The index of the input image that this example is cropped from."""
    is_validation: bool = False
    """Whether the example is excluded from training."""
    group_id: int | None = None
    """The id of its near-duplicate group, or None if near-duplicates have not been searched for."""
    is_sparse: bool = False
    """Whether the labels of the input image are scribbles, and not a full mask."""
    class_pixel_counts: Tensor = field(init=False)
    """The pixel count of each label below `UNLABELLED`."""

    def __post_init__(self) -> None:
        self.class_pixel_counts = self.mask.flatten().bincount(minlength=UNLABELLED)[:UNLABELLED].cpu()

    @property
    def mask(self) -> Tensor:
        """The labels as an H×W int64 tensor."""
        return self.labels[...].long()

    def flip_axes(self, axes: tuple[int, ...]) -> "TrainingExample":
        return replace(self, features=self.features.flip_axes(axes), labels=self.mask.flip(axes).byte())


@dataclass(frozen=True)
class ExampleSet(Sequence[TrainingExample]):
    items: Sequence[TrainingExample]
    num_classes: int
    mask_statistics: MaskStatistics
    """The statistics of all training masks, even if this set is a subset."""
    device: torch.device = CPU
    ranks: DistributedContext = SINGLE_PROCESS
    """The processes that the examples are sharded across."""
    memory_limit_bytes: float = math.inf
    """The memory that a unary may hold while it trains on these examples."""
    is_single_scene: bool = False
    """Whether nearly all examples are near-duplicates, so that their groups are regions of one scene."""

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: Any) -> Any:
        return self.items[index]

    def make_subset(self, items: Iterable[TrainingExample]) -> "ExampleSet":
        return replace(self, items=list(items))

    @property
    def training(self) -> "ExampleSet":
        return self.make_subset(example for example in self if not example.is_validation)

    @property
    def labelled(self) -> "ExampleSet":
        return self.make_subset(example for example in self if example.class_pixel_counts.any())

    @property
    def class_pixel_counts(self) -> Tensor:
        """The labelled pixel counts, as an examples×classes tensor."""
        return torch.stack([example.class_pixel_counts[: self.num_classes] for example in self])

    @property
    def is_sparse(self) -> bool:
        """Whether all labels are scribbles."""
        return all(example.is_sparse for example in self.labelled)

    @cached_property
    def num_styles(self) -> int:
        """The number of user-assigned styles among the training examples."""
        return len({example.features.style for example in self.training} - {None})

    def get_groups(self) -> list[list[TrainingExample]]:
        """Return the examples, grouped with their near-duplicates."""
        return group_items({example: example.group_id for example in self})

    def sample_examples(self, count: int, generator: torch.Generator) -> "ExampleSet":
        return self.make_subset(
            self[i] for i in torch.randperm(len(self), generator=generator)[:count].tolist()
        )

    def sample_covering_classes(self, pixel_count: int, generator: torch.Generator) -> "ExampleSet":
        """Sample examples with about `pixel_count` pixels in total, or more to cover every class."""
        sizes = torch.tensor([math.prod(example.features.size) for example in self])
        return self.make_subset(
            self[index]
            for index in sample_classes_round_robin(
                self.class_pixel_counts > 0, sizes, pixel_count, generator
            )
        )

    def sample_vectors(
        self,
        compute_vectors: Callable[[TrainingExample], Iterable[Tensor]],
        example_count: int,
        vector_count: int,
        generator: torch.Generator,
    ) -> Iterator[Tensor]:
        """Sample up to `vector_count` vectors of each type, equally from up to `example_count` examples.

        `compute_vectors` yields an example's …×D vectors of each type. This yields N×D for each type.
        """
        examples = self.sample_examples(example_count, generator)
        make_generator, quota = make_generator_factory(generator), vector_count // len(examples)

        def sample_example(example: TrainingExample) -> list[Tensor]:
            example_generator = make_generator()
            return [
                sample_rows(vectors.flatten(0, -2), quota, example_generator)
                for vectors in compute_vectors(example)
            ]

        return map(
            torch.cat, zip(*examples.map_examples(sample_example, "Sampling descriptors"), strict=True)
        )

    def map_examples[R](self, function: Callable[[TrainingExample], R], title: str) -> list[R]:
        """Return `function(example)` for each example.

        The calls run on several threads and ranks, so they must not share a generator.
        """
        return list(self._map_batches(lambda batch: list(map(function, batch)), title))

    def cache_feature(self, feature: Callable[[ImageFeatures], Any], title: str) -> None:
        """Compute `feature` for every example, and cache it on all ranks within their memory quota.

        A `BatchedFeature` is computed in batches.
        """
        extract_batch = getattr(feature, "extract_batch", lambda batch: list(map(feature, batch)))
        values = self._map_batches(
            lambda batch: extract_batch([example.features for example in batch]), title
        )
        for example, value in zip(self, values, strict=True):
            example.features.set_feature(feature, value, persistent=True)
            example.features.release_features()

    def _map_batches[R](
        self, function: Callable[[list[TrainingExample]], Sequence[R]], title: str
    ) -> Iterator[R]:
        def process_and_release_batch(batch: list[TrainingExample]) -> Sequence[R]:
            results = function(batch)
            for example in batch:
                example.features.release_features()
            return results

        def estimate_work(example: TrainingExample) -> WorkEstimate:
            return WorkEstimate(example.features.size, self.num_classes, example.features.crop_box)

        return map_images(
            process_and_release_batch, self.items, estimate_work, title, self.device, self.ranks
        )


def group_items[T](group_ids: Mapping[T, int | None]) -> list[list[T]]:
    """Group the keys of `group_ids` by their values. An item whose id is None is a group of its own."""
    groups: dict[object, list[T]] = {}
    for item, group_id in group_ids.items():
        groups.setdefault((item,) if group_id is None else group_id, []).append(item)
    return list(groups.values())


def sample_classes_round_robin(
    class_presence: Tensor, sizes: Tensor, max_total_size: float, generator: torch.Generator
) -> list[int]:
    """Return the indices of images whose `sizes` sum to about `max_total_size`.

    `class_presence` is an images×classes boolean tensor. The classes sample images round-robin, so the images
    of a rare class come early, and every class gets at least one.
    """
    if sizes.sum() <= max_total_size:
        return list(range(len(sizes)))
    order = torch.randperm(len(class_presence), generator=generator)
    round_numbers, sort_indices = (
        torch.where(class_presence[order], class_presence[order].cumsum(0), len(order) + 1)
        .amin(1)
        .sort(stable=True)
    )
    order = order[sort_indices]
    return sorted(order[(sizes[order].cumsum(0) <= max_total_size) | (round_numbers == 1)].tolist())


def sample_rows(rows: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` of the `rows`, or all of them if there are fewer, in random order."""
    return rows[torch.randperm(len(rows), generator=generator)[:count]]


def make_generator_factory(generator: torch.Generator) -> Callable[[], torch.Generator]:
    """Return a factory of identically seeded generators, independent of thread, rank and call order."""
    seed = int(torch.randint(1 << 31, (), generator=generator))
    return lambda: torch.Generator().manual_seed(seed)
