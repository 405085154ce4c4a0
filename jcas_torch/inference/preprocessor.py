"""Preprocessing of an input image to features, in a model's intensity units and pixel size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from jcas_torch.data.reference_metadata import ReferenceMetadata
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.extractor import FeatureExtractor
from jcas_torch.features.slice_context import build_slice_context, compute_layer_edges, compute_layer_means
from jcas_torch.geometry import FULL_IMAGE_BOX, NormalizedBox, Tiling, subsample_pixels
from jcas_torch.inference.resampling import resize_image, sharpen_for_upsampling
from jcas_torch.io.image import NO_METADATA, ImageMetadata
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.io.volume import Volume, select_sample_indices
from jcas_torch.preprocessing.intensity import IntensityScale, as_float
from jcas_torch.preprocessing.nodata import fill_nodata, find_nodata_mask
from jcas_torch.preprocessing.scaled_image import ScaledImage
from jcas_torch.preprocessing.tone import (
    MAX_TONE_SAMPLE_PIXELS,
    ToneCorrection,
    ToneNormalizer,
    compute_quantiles,
    is_white_noise,
)
from jcas_torch.preprocessing.validation import (
    check_unit_interval,
    collapse_pseudocolour,
    validate_image,
)
from jcas_torch.runtime.transfers import get_host_value, read_buffer


@dataclass(frozen=True)
class Preprocessor:
    """A view of the model components that precede the unary: normalisation, resampling and extractors."""

    standard: ReferenceMetadata
    tone: ToneNormalizer
    scale: IntensityScale
    shrink: Tensor
    extractors: Mapping[str, FeatureExtractor]
    tiling: Tiling
    styles: tuple[str, ...]

    def extract_features(
        self,
        image: Tensor,
        style: str | None = None,
        metadata: ImageMetadata = NO_METADATA,
        crop_box: NormalizedBox | None = None,
    ) -> ImageFeatures:
        """Validate a C×H×W `image` and return its features. If `style` is unknown, the style is inferred.

        If `crop_box` is given, `image` is a crop that may be blank or dark, so its intensity range is
        not checked.
        """
        source = self.scale_image(image, metadata, check_range=crop_box is None)
        layers = self.compute_context_layers(image, metadata)
        return self.build_features(source, style, crop_box or FULL_IMAGE_BOX, layers)

    def standardise_image(self, image: Tensor, metadata: ImageMetadata) -> Tensor:
        """Convert a C×H×W `image` to the training units and pixel size, and fill its no-data pixels."""
        size = compute_resampled_size(image.shape[1:], metadata.pixel_size, self.standard.pixel_size)
        image = self.standard.convert_units(fill_nodata(image), metadata)
        return resize_image(sharpen_for_upsampling(image, size) if self.standard.sharpen else image, size)

    def compute_context_layers(self, image: Tensor, metadata: ImageMetadata) -> list[Tensor]:
        """Return the standardised means of the layers on both sides of a slice.

        The list is empty unless the model was trained on volumes and `image` has neighbouring slices.
        """
        if not (metadata.slice and self._layer_edges) or len(metadata.slice.volume.slices) == 1:
            return []
        width = compute_resampled_size(image.shape[1:], metadata.pixel_size, self.standard.pixel_size)[1]
        step = metadata.slice.volume.aspect_ratio * width / image.shape[2] / read_buffer(self.shrink)
        means = compute_layer_means(
            as_float(fill_nodata(image)), metadata.slice, [edge / step for edge in self._layer_edges]
        )
        return [self.standardise_image(self._match_channels(mean), metadata) for mean in means]

    def sample_tone(self, image: Tensor, standardised: Tensor, metadata: ImageMetadata) -> Tensor | None:
        """Return a C×h×w sample of the whole image or volume that contains `image`, in the model's units.

        Return None for an empty frame or volume. It has no tone, and matching its histogram would amplify its
        noise. `standardised` is the result of `standardise_image` for `image`.
        """
        if (sample := metadata.whole_sample) is not None:
            return self._sample_image_tone(
                sample, lambda: self.standardise_image(self._match_channels(sample), metadata), metadata
            )
        if metadata.slice and len(metadata.slice.volume.slices) > 1:
            return self._sample_volume_tone(metadata.slice.volume, metadata)
        return self._sample_image_tone(image, lambda: standardised, metadata)

    def estimate_tone(
        self, image: Tensor, standardised: Tensor, metadata: ImageMetadata
    ) -> ToneCorrection | None:
        """Return the correction of the whole image or volume that contains `image`. See `sample_tone`."""

        def compute_correction() -> ToneCorrection | None:
            sample = self.sample_tone(image, standardised, metadata) if self.tone.is_enabled else None
            return None if sample is None else self.tone(compute_quantiles(sample))

        if metadata.parent is None:
            return compute_correction()
        return get_host_value((self.tone, metadata.parent), compute_correction)

    def _sample_volume_tone(self, volume: Volume, metadata: ImageMetadata) -> Tensor | None:
        # The pixels of the volume's sample are not adjacent, so the slices are tested for noise.
        if all(is_white_noise(volume.slices[index]) for index in select_sample_indices(len(volume.slices))):
            return None
        return self._sample_in_model_units(volume.sample, metadata)

    def _sample_image_tone(
        self, image: Tensor, get_standardised: Callable[[], Tensor], metadata: ImageMetadata
    ) -> Tensor | None:
        if is_white_noise(image):
            return None
        if not self._is_upsampled(image, metadata) or find_nodata_mask(image) is not None:
            return self._sample_in_model_units(image, metadata)
        # Sharpening restores the contrast that larger pixels lose, so the gain must not restore it too.
        return self.scale.match_channels(
            subsample_pixels(get_standardised().detach(), MAX_TONE_SAMPLE_PIXELS)
        )

    def _sample_in_model_units(self, image: Tensor, metadata: ImageMetadata) -> Tensor:
        """Subsample a C×H×W `image` and convert its units and channels. No-data pixels remain NaN."""
        if not metadata.units and find_nodata_mask(image) is None:
            # The sample may miss the small objects that reveal the bit depth.
            metadata = metadata._replace(units=self.standard.infer_tensor_units(image))
        sample = subsample_pixels(image.detach(), MAX_TONE_SAMPLE_PIXELS)
        nodata_mask = find_nodata_mask(sample)
        sample = self._match_channels(sample if nodata_mask is None else sample.nan_to_num())
        sample = self.scale.match_channels(as_float(self.standard.convert_units(sample, metadata)))
        return sample if nodata_mask is None else sample.masked_fill(nodata_mask, torch.nan)

    def _is_upsampled(self, image: Tensor, metadata: ImageMetadata) -> bool:
        size = compute_resampled_size(image.shape[1:], metadata.pixel_size, self.standard.pixel_size)
        return size[0] * size[1] > image[0].numel()

    @property
    def _layer_edges(self) -> list[float]:
        step = self.standard.slice_step
        return compute_layer_edges(step / read_buffer(self.shrink)) if step else []

    def _match_channels(self, image: Tensor) -> Tensor:
        return collapse_pseudocolour(image) if len(self.scale.low) == 1 else image

    def scale_image(self, image: Tensor, metadata: ImageMetadata, check_range: bool = True) -> ScaledImage:
        original = validate_image(image, channel_count=len(self.scale.low))
        nodata_mask = find_nodata_mask(original)
        image = self.standardise_image(self._match_channels(fill_nodata(original)), metadata)
        tone = self.estimate_tone(original, image, metadata)
        model_units = self.standard.units[0] if self.standard.units else None
        if check_range and self.scale.is_unit_interval:
            check_unit_interval(original, metadata.units, model_units)
        # An error reports raw values, unless the caller passed a float tensor.
        units = model_units if metadata.units or not original.is_floating_point() else None
        if check_range and metadata.slice:
            # A single slice may be blank or dark, so check the intensity range of a volume sample.
            volume = metadata.slice.volume

            def check_volume() -> None:
                sample = self._match_channels(fill_nodata(volume.sample))
                self.scale.check_image(self.standard.convert_units(sample, metadata), units, tone)

            get_host_value((self.scale, volume), check_volume)
        elif check_range and (nodata_mask is None or not nodata_mask.all()):
            self.scale.check_image(image, units, tone)
        return ScaledImage(image, self.scale, read_buffer(self.shrink), original.shape[1:], nodata_mask, tone)

    def build_features(
        self,
        source: ScaledImage,
        style: str | None = None,
        crop_box: NormalizedBox = FULL_IMAGE_BOX,
        layers: Sequence[Tensor] = (),
    ) -> ImageFeatures:
        style_index = self.styles.index(style) if style in self.styles else None
        means = [ScaledImage(mean, self.scale, read_buffer(self.shrink), tone=source.tone) for mean in layers]
        slice_context = build_slice_context(source, means, self._layer_edges)
        return ImageFeatures(source, self.extractors, self.tiling, style_index, crop_box, slice_context)
