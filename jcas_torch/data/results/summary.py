"""The summary of one image's prediction."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, Self

from jcas_torch.constants import NOVELTY_THRESHOLD

if TYPE_CHECKING:  # jcas-check uses this module without torch, which takes seconds to import.
    from torch import Tensor


class ImageSummary(NamedTuple):
    """The predicted classes of one image, with their confidence and the image's novelty."""

    image: str
    pixels: dict[int, int]
    """Pixel count of each predicted label, in descending order."""
    expected: dict[int, float]
    """Expected number of correct pixels for each label."""
    novelty: float | None = None
    """None if the model has no novelty score."""
    stable: dict[int, float] | None = None
    """Number of pixels of each label that keep it if the logits are perturbed. None in older manifests."""
    missed: dict[int, float] | None = None
    """Expected number of pixels that belong to each class, predicted or not, but have another label."""

    @classmethod
    def from_labels(
        cls, image: str, labels: Tensor, confidence: Tensor, novelty: float | None = None
    ) -> Self:
        """Summarise H×W `labels`. `confidence` is the 3×L tensor of their `Prediction`."""
        class_count = confidence.shape[1]
        counts = labels.flatten().bincount(minlength=class_count)[:class_count]
        expected_counts, stable_counts = (counts * confidence[:2]).tolist()
        label_counts = Counter(dict(enumerate(counts.tolist())))
        pixels = {label: count for label, count in label_counts.most_common() if count}
        return cls(
            image,
            pixels,
            {label: expected_counts[label] for label in pixels},
            novelty,
            {label: stable_counts[label] for label in pixels},
            dict(enumerate((counts.sum() * confidence[2]).tolist())),
        )

    @classmethod
    def merge_summaries(cls, summaries: Sequence[Self]) -> Self:
        """Merge the `summaries` of one image's tiles or slices. Novelty is averaged, weighted by area."""
        pixels = sum((Counter(summary.pixels) for summary in summaries), Counter[int]())
        expected, stable, missed = (
            {label: sum(counts.get(label, 0) for counts in tile_counts if counts) for label in pixels}
            for tile_counts in zip(
                *((summary.expected, summary.stable, summary.missed) for summary in summaries), strict=True
            )
        )
        weighted_novelties = [
            summary.novelty * sum(summary.pixels.values())
            for summary in summaries
            if summary.novelty is not None
        ]
        novelty = sum(weighted_novelties) / pixels.total() if weighted_novelties else None
        return cls(summaries[0].image, dict(pixels.most_common()), expected, novelty, stable, missed)

    @property
    def is_novel(self) -> bool:
        return self.novelty is not None and self.novelty > NOVELTY_THRESHOLD

    @property
    def uncertainty(self) -> float:
        """Expected fraction of misclassified pixels."""
        return 1 - sum(self.expected.values()) / sum(self.pixels.values()) if self.pixels else 0

    @property
    def expected_miou(self) -> float | None:
        """The mean IoU of the predicted classes, from 0 to 1, if the probabilities are calibrated."""
        if not (self.missed and self.pixels):
            return None
        return fmean(
            self.expected[label] / (count + self.missed[label]) for label, count in self.pixels.items()
        )

    @property
    def stability(self) -> float | None:
        """The fraction of a predicted class's pixels that are stable, averaged over those classes."""
        if not (self.stable and self.pixels):
            return None
        return fmean(self.stable[label] / count for label, count in self.pixels.items())
