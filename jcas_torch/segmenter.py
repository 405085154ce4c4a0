"""The public model class: training, prediction, saving and loading."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from jcas_torch import presets
from jcas_torch.constants import UNLABELLED
from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.errors import InputError
from jcas_torch.features.appearance import get_appearance_descriptor_length
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.grid import CellGrid
from jcas_torch.field.random_field import RandomField
from jcas_torch.geometry import NormalizedBox, Tiling
from jcas_torch.inference.batch import open_source
from jcas_torch.inference.novelty import NoveltyDetector
from jcas_torch.inference.predictor import Prediction, PredictionDetail, PredictionRequest, Predictor
from jcas_torch.inference.preprocessor import Preprocessor
from jcas_torch.inference.resampling import resize_labels
from jcas_torch.inference.source import SegmentationOptions
from jcas_torch.inference.volume import SliceRequestFactory
from jcas_torch.io.image import NO_METADATA, ImageMetadata
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.model_selection.calibration import ProbabilityCalibrator
from jcas_torch.preprocessing.intensity import IntensityScale
from jcas_torch.preprocessing.tone import ToneNormalizer
from jcas_torch.preprocessing.validation import (
    ImageMaskPairs,
    convert_strokes_to_mask,
    read_array,
    validate_pixel_size,
    validate_volume,
)
from jcas_torch.presets import ModelSettings
from jcas_torch.runtime.precision import Float32Module, use_full_precision
from jcas_torch.serialization import checkpoint
from jcas_torch.serialization.migrations import FORMAT_3_RESAMPLING
from jcas_torch.serialization.module import MAX_SPATIAL_SIZE, ResizableModule, StateChecks, validate_state
from jcas_torch.settings import MODEL_FILE_CONTEXT, Settings
from jcas_torch.training import steps
from jcas_torch.utils.filesystem import add_path_to_errors

EXTRA_STATE_KEY = "_extra_state"
"""The `state_dict` key under which torch stores the result of `get_extra_state`."""


class ModelHeader(Settings):
    """The non-tensor state of a model."""

    settings: ModelSettings
    legend: Legend
    styles: tuple[str, ...]
    origin: str
    """A digest of the data and settings, if the model was trained from the command line."""
    standard: ReferenceMetadata = ReferenceMetadata()


class Segmenter(Float32Module, ResizableModule):
    """A semantic segmentation model that is trained on a few labelled images.

    Create one with `preset` and `fit`, or with `load`. In shapes, B is the number of images, C of channels
    and L of classes, and D, H and W are depth, height and width. Labels start at 0, in the order of
    `classes`. A pixel that is NaN in the image is `UNLABELLED`. The methods' examples continue this one.

    Example:
        >>> from jcas_torch import FolderDataset, Segmenter
        >>> data = FolderDataset("my_data")
        >>> model = Segmenter.preset("hybrid").fit(data)
        >>> image, mask = data[0]
        >>> labels = model(image[None])[0]
        >>> labels.shape == mask.shape
        True
    """

    shrink: Tensor

    @use_full_precision()
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.standard = ReferenceMetadata()
        self.tiling = Tiling(settings.tile)
        self.tone = ToneNormalizer()
        self.scale = IntensityScale()
        self.register_buffer("shrink", torch.tensor(1))
        self.extractors = cast(dict[str, FeatureExtractor], nn.ModuleDict(settings.unary.build_extractors()))
        self.unary = settings.unary.build_unary()
        self.novelty = NoveltyDetector()
        self.initialize_classes(Legend.from_classes(1), ())

    def check_state(self, num_classes: int) -> StateChecks:
        yield "shrink", self.shrink.ndim == 0 and 1 <= self.shrink <= MAX_SPATIAL_SIZE
        yield "tone.exemplars", self.tone.exemplars.shape[2:3] in ((), self.scale.low.shape)
        yield "styles", self.unary.supports_style_count(len(self.styles))
        yield (
            "novelty.known",
            self.novelty.known.shape[1] in (0, get_appearance_descriptor_length(len(self.scale.low))),
        )

    @property
    def classes(self) -> list[str]:
        """The class names, indexed by label."""
        return list(self.legend.names)

    @property
    def channel_names(self) -> list[str]:
        """The names of the channels, in the order that a tensor must have. Empty if the files had none."""
        return list(self.standard.channel_names)

    @property
    def device(self) -> torch.device:
        return self.shrink.device

    @property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(
            self.standard, self.tone, self.scale, self.shrink, self.extractors, self.tiling, self.styles
        )

    @classmethod
    def preset(cls, name: str = "hybrid", **changes: Any) -> Self:
        """Create an untrained "hybrid", "dino", "jcas" or "stypboost". `changes` nest as in the configs.

        Example:
            >>> untrained = Segmenter.preset("hybrid", memory=4, unary={"stride": 2})
        """
        return cls(presets.load_preset(name).copy_with_overrides(changes))

    @classmethod
    @use_full_precision()
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a model that `save` or train.py wrote onto the CPU. Use `to("cuda")` to move it.

        Example:
            >>> trained = Segmenter.load("runs/mine/model.safetensors")
        """
        raw_header, tensors = checkpoint.read_checkpoint(Path(path))
        try:
            header = ModelHeader.from_mapping(raw_header)
            model = cls(header.settings)
            model.initialize_classes(header.legend, header.styles)
            model.origin, model.standard = header.origin, header.standard
            model.load_state_dict(tensors | {EXTRA_STATE_KEY: model.get_extra_state()})
            model._require_fitted()
            validate_state(model, len(model.classes))
        except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, MemoryError) as error:
            raise InputError(f"{path}: is damaged: {' '.join(str(error).split())[:300]}") from error
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trained model to the file `path`, which infer.py can also load.

        Example:
            >>> model.save("model.safetensors")
        """
        self._require_fitted()
        tensors = {name: tensor for name, tensor in self.state_dict().items() if name != EXTRA_STATE_KEY}
        checkpoint.write_checkpoint(
            Path(path), self._build_header().model_dump(mode="json", context=MODEL_FILE_CONTEXT), tensors
        )

    def get_extra_state(self) -> Tensor:
        """Return the header as uint8, so that a `state_dict` includes the classes but holds only tensors."""
        return torch.tensor(list(self._build_header().model_dump_json().encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        header = ModelHeader.model_validate_json(bytes(state.tolist()))
        if (header.legend, header.styles) != (self.legend, self.styles):
            self.initialize_classes(header.legend, header.styles)
        self.origin, self.standard = header.origin, header.standard
        if "sharpen" not in self.standard.model_fields_set:
            self.standard = self.standard.model_copy(update=FORMAT_3_RESAMPLING)

    @use_full_precision()
    def fit(self, data: ImageMaskPairs, validation: ImageMaskPairs | None = None, *, seed: int = 0) -> Self:
        """Train on all of `data`, on the model's device, and return the model.

        Args:
            data: A `FolderDataset`, or any sequence of a C×H×W image and its H×W integer mask. A mask holds
                labels from 0, or `UNLABELLED`. The sequence's attribute `classes` may name the labels, and
                `styles` each image's style.
            validation: Further pairs. They are used only for tuning, together with folds of `data`.
            seed: The seed of all random number generators.

        Example:
            >>> from_one_image = Segmenter.preset("hybrid").fit([(image, mask)], seed=1)
        """
        # Train a new instance, so that invalid input or an interruption leaves `self` unchanged.
        model = Segmenter(self.settings).to(self.device)
        examples = model.prepare_training_examples(data, validation)
        model.fit_field(model.fit_unary(examples, seed), seed)
        self.load_state_dict(model.state_dict())
        return self

    def forward(
        self,
        images: Tensor,
        styles: Sequence[str | None] | None = None,
        *,
        pixel_size: float | Sequence[float] | None = None,
    ) -> Tensor:
        """Predict B×H×W int64 labels for B×C×H×W `images`.

        Args:
            images: They must be preprocessed in the same way as the training images.
            styles: For each image, one of the model's `styles`, or None to have it inferred.
            pixel_size: In micrometres, as one number or as (height, width). If it differs from that of the
                training files, the images are resampled, and the labels are resized back to H×W.

        Example:
            >>> labels = model(image[None], pixel_size=0.5)
        """
        labels = [
            prediction.labels["full"]
            for prediction in self._predict_batch(images, styles, pixel_size, "labels")
        ]
        return torch.stack(labels).to(images.device, torch.int64)

    @use_full_precision()
    def predict(
        self,
        image: np.ndarray,
        strokes: np.ndarray | None = None,
        *,
        pixel_size: float | Sequence[float] | None = None,
    ) -> np.ndarray:
        """Predict H×W zero-based labels for an H×W or H×W×C `image`, as `imread` returns it.

        `strokes` are H×W, as in scribbles/: 0 where nothing is drawn, and elsewhere a label plus 1. They are
        hard constraints on the result, and the random field propagates them to neighbouring pixels.

        Example:
            >>> from skimage.io import imread
            >>> labels = model.predict(imread("photos/train0.png"))
        """
        self._require_fitted()
        pixels, metadata = read_array(image, "image", len(self.scale.low))
        metadata = metadata._replace(pixel_size=validate_pixel_size(pixel_size).pixel_size)
        request = self.prepare_request(pixels, None, metadata)
        if strokes is None:
            return next(self.stream_predictions([request])).labels["full"].cpu().numpy()
        mask = convert_strokes_to_mask(strokes, pixels.shape[1:], len(self.classes))
        size = compute_resampled_size(mask.shape, metadata.pixel_size, self.standard.pixel_size)
        fixed_labels = CellGrid(int(self.shrink)).downsample_labels(resize_labels(mask, size))
        (prediction,) = self.stream_predictions([request._replace(fixed_labels=fixed_labels)])
        # Downsampling loses stroke pixels, so apply the strokes again at full resolution.
        return mask.where(mask != UNLABELLED, prediction.labels["full"].cpu()).numpy()

    def probabilities(
        self,
        images: Tensor,
        styles: Sequence[str | None] | None = None,
        *,
        pixel_size: float | Sequence[float] | None = None,
    ) -> Tensor:
        """Predict B×L×H×W class probabilities, calibrated on held-out images. Arguments are as in `forward`.

        Example:
            >>> uncertainty = 1 - model.probabilities(image[None]).amax(1)  # B×H×W
        """
        probabilities = [
            prediction.probabilities
            for prediction in self._predict_batch(images, styles, pixel_size, "probabilities")
        ]
        return torch.stack(probabilities).to(images.device)

    @use_full_precision()
    def label_volume(self, volume: Tensor, voxel_size: Sequence[float] | None = None) -> Tensor:
        """Predict D×H×W labels for a C×D×H×W `volume`.

        `voxel_size` is (depth, height, width) in micrometres. It defaults to that of the training volumes.

        Example:
            >>> volume = image[:, None].repeat(1, 4, 1, 1)
            >>> len(model.label_volume(volume, voxel_size=(2.0, 0.5, 0.5)))
            4
        """
        slice_metadata = validate_volume(volume, voxel_size, self.standard.slice_step or 1)
        requests = map(
            SliceRequestFactory(self.prepare_request), volume.unbind(1), repeat(None), slice_metadata
        )
        slice_labels = [prediction.labels["full"] for prediction in self.stream_predictions(requests)]
        return torch.stack(slice_labels).to(volume.device, torch.int64)

    @use_full_precision()
    def label_file(
        self,
        path: str | os.PathLike[str],
        style: str | None = None,
        *,
        resample: bool = True,
        match_channels: bool = True,
    ) -> LazyArray:
        """Predict zero-based uint8 labels for an image file of any size that infer.py can read.

        The result is H×W or, for a stack, N×H×W with its slices in order of time and then depth. An image
        that is too large to decode whole is read in blocks, and its labels may be a compressed Zarr array.
        Index the result to read a window of it, or use `[...]` for all of it.

        Args:
            path: The file's own intensity units, pixel size and no-data value are applied. One of
                several series or wells is named as in infer.py's results, such as `scan@1.ome.tif`.
            style: One of the model's `styles`, or None to have it inferred.
            resample: If false, the file's pixel size is ignored.
            match_channels: If false, channels are taken in order, whatever names the file gives them.

        Example:
            >>> corner = model.label_file("photos/train0.png")[:16, :16]
            >>> corner.shape
            (16, 16)
        """
        self._require_fitted()
        self._validate_style(style, "style")
        with add_path_to_errors(path := Path(path)):
            source = open_source(
                self, path, style, SegmentationOptions(resample=resample, match_channels=match_channels)
            )
            return source.segment_image().labels

    @use_full_precision()
    def novelties(
        self, images: Tensor, *, pixel_size: float | Sequence[float] | None = None
    ) -> list[float | None]:
        """Return a novelty score for each of the B×C×H×W `images`; above 1 means unlike the training images.

        A model from release 0.2.0 or earlier gives None. `pixel_size` is as in `forward`.

        Example:
            >>> model.novelties(image[None])[0] > 1
            False
        """
        return [
            self.novelty(request.features) for request in self._prepare_requests(images, None, pixel_size)
        ]

    # The steps of `fit`, as methods.
    prepare_training_examples = steps.prepare_training_examples
    build_examples = steps.build_examples
    fit_unary = steps.fit_unary
    fit_field = steps.fit_field

    def extract_features(
        self, image: Tensor, style: str | None = None, metadata: ImageMetadata = NO_METADATA
    ) -> ImageFeatures:
        return self.preprocessor.extract_features(image, style, metadata)

    @use_full_precision()
    def prepare_request(
        self,
        image: Tensor,
        style: str | None = None,
        metadata: ImageMetadata = NO_METADATA,
        crop_box: NormalizedBox | None = None,
    ) -> PredictionRequest:
        """Validate a C×H×W `image` for `stream_predictions`. It is copied only to fill or convert it."""
        self._require_fitted()
        return PredictionRequest(
            self.preprocessor.extract_features(image, style, metadata, crop_box), self.unary
        )

    def stream_predictions(
        self,
        requests: Iterable[PredictionRequest],
        stages: Sequence[str] = ("full",),
        detail: PredictionDetail = "labels",
    ) -> Iterator[Prediction]:
        """Yield a prediction for each of `requests` in order, prefetching only a few."""
        predictor = Predictor(self.unary, self.field, self.confidence, self.novelty, stages, detail)
        return predictor.stream_predictions(requests)

    @use_full_precision()
    def initialize_classes(self, legend: Legend, styles: Iterable[str]) -> None:
        self.legend, self.styles, self.origin = legend, tuple(styles), ""
        self.field = RandomField(len(legend.names), self.settings.field).to(self.device)
        self.confidence = ProbabilityCalibrator().to(self.device)

    def _require_fitted(self) -> None:
        if not len(self.scale.low):
            raise InputError("the model is not fitted; call fit, or Segmenter.load")

    @use_full_precision()
    def _predict_batch(
        self,
        images: Tensor,
        styles: Sequence[str | None] | None,
        pixel_size: float | Sequence[float] | None,
        detail: PredictionDetail,
    ) -> list[Prediction]:
        return list(
            self.stream_predictions(self._prepare_requests(images, styles, pixel_size), detail=detail)
        )

    def _prepare_requests(
        self, images: Tensor, styles: Sequence[str | None] | None, pixel_size: float | Sequence[float] | None
    ) -> Iterator[PredictionRequest]:
        if not isinstance(images, Tensor) or images.ndim != 4 or not len(images):
            raise InputError("images: expected a B×C×H×W tensor; for one image, pass image[None]")
        if styles is not None and (isinstance(styles, str) or len(styles) != len(images)):
            raise InputError(f"styles: expected a list with a name for each of the {len(images)} images")
        for style in styles or ():
            self._validate_style(style, "styles")
        metadata = repeat(validate_pixel_size(pixel_size))
        return map(self.prepare_request, images, styles or repeat(None), metadata)

    def _validate_style(self, style: str | None, name: str) -> None:
        if style is not None and style not in self.styles:
            raise InputError(f"{name}: the model knows {', '.join(self.styles) or 'none'}, and not {style!r}")

    def _build_header(self) -> ModelHeader:
        return ModelHeader(
            settings=self.settings,
            legend=self.legend,
            styles=self.styles,
            origin=self.origin,
            standard=self.standard,
        )
