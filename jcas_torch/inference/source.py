"""Image files as sources of prediction requests, and the result that is built from a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.geometry import NormalizedBox, Window
from jcas_torch.inference.predictor import Prediction, PredictionDetail, PredictionRequest
from jcas_torch.inference.preprocessor import Preprocessor
from jcas_torch.io.image import ImageMetadata, decode_raster, to_tensor_with_metadata
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.io.pixel_size import read_map_pixel_size
from jcas_torch.io.raster import ImageHeader, Raster
from jcas_torch.io.registry import read_header
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext

FULL_WINDOW = Window(())
"""As an index, it selects a whole array."""


class FittedModel(Protocol):
    """The members of a `Segmenter` that segmenting a file requires."""

    legend: Legend

    @property
    def preprocessor(self) -> Preprocessor: ...

    def prepare_request(
        self, image: Tensor, style: str | None, metadata: ImageMetadata, crop_box: NormalizedBox | None = None
    ) -> PredictionRequest: ...

    def stream_predictions(
        self, requests: Iterable[PredictionRequest], *, detail: PredictionDetail
    ) -> Iterator[Prediction]: ...


class SegmentationOptions(NamedTuple):
    detail: PredictionDetail = "labels"
    resample: bool = True
    """Whether an image is resampled from its file's pixel size to that of the training images."""
    match_channels: bool = True
    """Whether channels that the file names are matched with the model's by name, and not by index."""


class Segmentation(NamedTuple):
    """The result for an image file, or for one of its slices or blocks."""

    labels: LazyArray
    """H×W uint8 or, for a stack of N slices, N×H×W."""
    summary: ImageSummary
    """Its image name is empty. With the detail "labels", it lists no classes."""
    probabilities: np.ndarray | None = None


@dataclass
class FileSource(ABC):
    """An image file, which `model` segments in one or more requests."""

    model: FittedModel
    path: Path
    style: str | None
    options: SegmentationOptions

    @abstractmethod
    def check_compatibility(self) -> None:
        """Raise `InputError` if the model rejects the image, without segmenting it."""

    @abstractmethod
    def segment_image(self, ranks: DistributedContext = SINGLE_PROCESS) -> Segmentation:
        """Segment the whole image. An out-of-core image is distributed over `ranks`, which all call this."""

    def convert_raster(self, raster: Raster) -> tuple[Tensor, ImageMetadata]:
        standard = self.model.preprocessor.standard
        # A model without reference metadata, such as a format 1 checkpoint, was trained on display colours.
        use_display_colours = not (standard.units or standard.relative)
        image, metadata = to_tensor_with_metadata(self.path, raster, use_display_colours)
        return image, self.filter_metadata(metadata)

    def filter_metadata(self, metadata: ImageMetadata) -> ImageMetadata:
        """Return `metadata` without what the options or the model's format do not use."""
        if not self.options.match_channels:
            metadata = metadata._replace(channels=metadata.channels._replace(names=()))
        if not self.options.resample:
            return metadata._replace(pixel_size=None)
        if metadata.pixel_size and self.model.preprocessor.standard.map_units and self._header.geotags:
            return metadata._replace(pixel_size=read_map_pixel_size(self.path, on_ground=False))
        return metadata

    @cached_property
    def _header(self) -> ImageHeader:
        return read_header(self.path)

    def build_segmentation(self, prediction: Prediction, core: Window = FULL_WINDOW) -> Segmentation:
        """Return the labels and the summary of the `core` of `prediction`."""
        labels = prediction.labels["full"].cpu()[core].contiguous()
        summary = ImageSummary.from_labels("", labels, prediction.confidence.cpu(), prediction.novelty)
        probabilities = prediction.probabilities.cpu().numpy() if len(prediction.probabilities) else None
        return Segmentation(labels.numpy(), summary, probabilities)


class FlatSource(FileSource):
    """A 2D image that is decoded whole, as a single request."""

    def check_compatibility(self) -> None:
        self.read_request()

    def read_request(self) -> PredictionRequest:
        image, metadata = self.convert_raster(decode_raster(self.path))
        return self.model.prepare_request(image, self.style, metadata)

    def segment_image(self, ranks: DistributedContext = SINGLE_PROCESS) -> Segmentation:
        request = self.read_request()
        (prediction,) = self.model.stream_predictions([request], detail=self.options.detail)
        return self.build_segmentation(prediction)
