"""Fitting of a model's intensity mapping: the tone normaliser, and then the scale of the corrected images."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from jcas_torch.inference.preprocessor import Preprocessor
from jcas_torch.io.image import ImageMetadata
from jcas_torch.preprocessing.intensity import check_channel_counts, estimate_range
from jcas_torch.preprocessing.tone import compute_quantiles, compute_window_quantiles
from jcas_torch.preprocessing.tone_selection import (
    MAX_TONE_IMAGES,
    LabelledValues,
    sample_labelled_values,
    select_exemplars,
)


class IntensityStatistics:
    """Summaries of the training images, which are collected in one pass, before any correction is known."""

    def __init__(self, preprocessor: Preprocessor, source_ids: Sequence[Hashable]) -> None:
        """`source_ids` identify the whole images or volumes from which the added images come."""
        self._preprocessor, distinct_ids = preprocessor, list(dict.fromkeys(source_ids))
        indices = np.linspace(0, len(distinct_ids) - 1, min(len(distinct_ids), MAX_TONE_IMAGES)).round()
        self._exemplar_ids = {distinct_ids[int(index)] for index in indices}
        self._ranges: list[tuple[Hashable, Tensor]] = []
        self._quantiles: dict[Hashable, NDArray | None] = {}
        self._window_quantiles: dict[Hashable, NDArray] = {}
        self._samples = defaultdict[Hashable, list[LabelledValues]](list)

    def add_tone(
        self, source_id: Hashable, image: Tensor, standardised_image: Tensor, metadata: ImageMetadata
    ) -> None:
        """Add the histograms of the source of `image`, which is in its file's units."""
        if (
            source_id in self._quantiles
            or (sample := self._preprocessor.sample_tone(image, standardised_image, metadata)) is None
        ):
            return
        self._quantiles[source_id] = compute_quantiles(sample)
        if source_id in self._exemplar_ids and (windows := compute_window_quantiles(sample)) is not None:
            self._window_quantiles[source_id] = windows

    def add_range(self, source_id: Hashable, standardised_image: Tensor) -> None:
        self._ranges.append((source_id, estimate_range(standardised_image).cpu()))

    def add_labels(self, source_id: Hashable, standardised_image: Tensor, mask: Tensor) -> None:
        if source_id in self._window_quantiles:
            self._samples[source_id].append(sample_labelled_values(standardised_image, mask))

    def select_exemplars(self, relative: bool | None) -> Tensor:
        samples = [
            _merge_samples(self._samples[source_id], windows.shape[1])
            for source_id, windows in self._window_quantiles.items()
        ]
        return select_exemplars(list(self._window_quantiles.values()), samples, relative)

    def fit_mapping(self, relative: bool | None) -> None:
        """Fit the preprocessor's `tone` and `scale`. `relative` is the model's setting."""
        channel_count, tone = (
            check_channel_counts(bounds for _, bounds in self._ranges),
            self._preprocessor.tone,
        )
        if len(exemplars := self.select_exemplars(relative)):
            # The exemplars may all be greyscale although another image is RGB.
            exemplars = exemplars.expand(-1, -1, channel_count, -1).contiguous()
        tone.exemplars = exemplars.to(tone.exemplars.device)
        corrections = {source_id: tone(quantiles) for source_id, quantiles in self._quantiles.items()}

        def correct_range(source_id: Hashable, bounds: Tensor) -> Tensor:
            bounds, correction = bounds.expand(channel_count, 2), corrections.get(source_id)
            return (
                torch.from_numpy(correction.correct_values(bounds.numpy())).float() if correction else bounds
            )

        self._preprocessor.scale.fit_ranges([correct_range(*pair) for pair in self._ranges])


def _merge_samples(samples: Sequence[LabelledValues], channel_count: int) -> LabelledValues:
    return LabelledValues(
        np.concatenate([np.empty((channel_count, 0)), *(values for values, _ in samples)], 1),
        np.concatenate([np.empty(0, int), *(labels for _, labels in samples)]),
    )
