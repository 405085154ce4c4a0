"""The types that every loader returns: datasets of labelled images, and their splits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from jcas_torch.data.labelled_image import SPLIT_NAMES, LabelledImage
from jcas_torch.io.image import (
    ImageMetadata,
)
from jcas_torch.io.legend import Legend


class SegmentationDataset(Dataset[tuple[Tensor, Tensor]], Sequence[tuple[Tensor, Tensor]]):
    """Float32 C×H×W images with int64 H×W masks in 0..L-1 or `UNLABELLED`. Slicing returns a dataset."""

    def __init__(self, samples: Iterable[LabelledImage], legend: Legend) -> None:
        self.samples = list(samples)
        self.legend = legend

    @property
    def classes(self) -> list[str]:
        return list(self.legend.names)

    @property
    def stems(self) -> list[str]:
        return [sample.stem for sample in self.samples]

    @property
    def styles(self) -> list[str | None]:
        return [sample.style for sample in self.samples]

    @property
    def metadata(self) -> list[ImageMetadata]:
        return [sample.image_stats.metadata for sample in self.samples]

    def __len__(self) -> int:
        return len(self.samples)

    @overload
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]: ...
    @overload
    def __getitem__(self, index: slice) -> "SegmentationDataset": ...
    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return SegmentationDataset(self.samples[index], self.legend)
        image, labels = self.samples[index].read_image_and_labels()
        return image, torch.from_numpy(labels.astype(np.int64, order="C"))


@dataclass(frozen=True)
class DatasetSplits:
    train: SegmentationDataset
    val: SegmentationDataset | None
    test: SegmentationDataset | None
    legend: Legend
    notes: tuple[str, ...] = ()
    """Messages to display to the user."""
    warn_on_empty_masks: bool = False
    """Whether to warn that all-background masks may be unannotated frames."""

    @classmethod
    def from_samples(
        cls, samples: Mapping[str, Sequence[LabelledImage]], legend: Legend, notes: Iterable[str] = ()
    ) -> Self:
        """Build the splits from `samples` by split name. An empty validation or test split is None."""
        train, val, test = (SegmentationDataset(samples.get(name, ()), legend) for name in SPLIT_NAMES)
        return cls(train, val or None, test or None, legend, tuple(notes))

    def items(self) -> list[tuple[str, SegmentationDataset]]:
        """Return (name, dataset) for each split that is not None."""
        return [(name, split) for name in SPLIT_NAMES if (split := getattr(self, name)) is not None]
