"""Slice-by-slice segmentation of volumes. Adjacent slices share logits, so that each is scored once."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from torch import Tensor

from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.errors import InputError
from jcas_torch.field.slice_coupling import SliceLogits
from jcas_torch.geometry import Window
from jcas_torch.inference.predictor import PredictionRequest, SliceNeighbours
from jcas_torch.inference.source import FileSource, Segmentation
from jcas_torch.io.image import DecodedStack, ImageMetadata, load_stack
from jcas_torch.io.limits import get_limits
from jcas_torch.io.volume import VolumeSlice
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.utils.progress import track_progress

RequestFactory = Callable[[Tensor, str | None, ImageMetadata], PredictionRequest]


class SliceLogitCache:
    """Caches a slice's logits and colours by window, until the slice and its neighbours are segmented."""

    def __init__(self, request: PredictionRequest) -> None:
        self.request, self.lock = request, threading.Lock()
        self.entries: dict[Window, SliceLogits] = {}

    def __call__(self, window: Window) -> SliceLogits:
        with self.lock:
            if window not in self.entries:
                crop = self.request.features.crop_window(window)
                self.entries[window] = SliceLogits(self.request.unary(crop), crop.lab)
            return self.entries[window]


class SliceRequestFactory:
    """Wraps a model's `prepare_request` to attach a slice's neighbours.

    Slices should be requested in order, since only the last three are cached.
    """

    def __init__(self, prepare_request: RequestFactory) -> None:
        @lru_cache(maxsize=3)
        def get_logit_cache(style: str | None, metadata: ImageMetadata) -> SliceLogitCache:
            assert metadata.slice
            return SliceLogitCache(prepare_request(metadata.slice.image, style, metadata))

        self.prepare_request, self.get_logit_cache = prepare_request, get_logit_cache

    def __call__(self, image: Tensor, style: str | None, metadata: ImageMetadata) -> PredictionRequest:
        if not metadata.slice or len(metadata.slice.volume.slices) == 1:
            return self.prepare_request(image, style, metadata)
        volume, slice_index = metadata.slice
        caches = {
            neighbour_index: self.get_logit_cache(
                style, metadata._replace(slice=VolumeSlice(volume, neighbour_index))
            )
            for neighbour_index in range(max(0, slice_index - 1), min(len(volume.slices), slice_index + 2))
        }
        current = caches.pop(slice_index)
        step = volume.aspect_ratio * current.request.features.size[1] / image.shape[2]
        return current.request._replace(neighbours=SliceNeighbours(current, list(caches.values()), step))


class StackSource(FileSource):
    """A volume or a time series, with one request for each slice."""

    def check_compatibility(self) -> None:
        self._prepare_slice(self.model.prepare_request, self._load_stack().metadata[0])

    def segment_image(self, ranks: DistributedContext = SINGLE_PROCESS) -> Segmentation:
        stack, request_factory = self._load_stack(), SliceRequestFactory(self.model.prepare_request)
        slice_count = len(stack.metadata)
        labels = np.empty((slice_count, *stack.header.size), np.uint8)
        probabilities = np.empty((self._count_probability_maps(), *labels.shape), np.float32)
        summaries = []
        requests = (self._prepare_slice(request_factory, metadata) for metadata in stack.metadata)
        predictions = self.model.stream_predictions(requests, detail=self.options.detail)
        for index, prediction in enumerate(
            track_progress(predictions, f"Segmenting {self.path.name}", slice_count)
        ):
            result = self.build_segmentation(prediction)
            labels[index] = result.labels[...]
            summaries.append(result.summary)
            if result.probabilities is not None:
                probabilities[:, index] = result.probabilities
        return Segmentation(
            labels,
            ImageSummary.merge_summaries(summaries),
            probabilities if len(probabilities) else None,
        )

    def _prepare_slice(self, request_factory: RequestFactory, metadata: ImageMetadata) -> PredictionRequest:
        assert metadata.slice
        return request_factory(metadata.slice.image, self.style, self.filter_metadata(metadata))

    def _count_probability_maps(self) -> int:
        return len(self.model.legend.names) if self.options.detail == "probabilities" else 0

    def _load_stack(self) -> DecodedStack:
        stack, max_samples = load_stack(self.path), get_limits().max_samples
        if self._count_probability_maps() * len(stack.metadata) * math.prod(stack.header.size) > max_samples:
            raise InputError(
                f"{self.path}: probabilities exceed {max_samples:,} values; set probabilities=false"
            )
        return stack
