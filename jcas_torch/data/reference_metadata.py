"""The reference intensity units and pixel size, taken from the training images, for all later inputs."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median_low
from typing import Self

import torch
from pydantic import PositiveFloat
from torch import Tensor

from jcas_torch.errors import InputError
from jcas_torch.io.channels import IDENTITY_SCALING, BandScaling, ChannelNames, select_common_names
from jcas_torch.io.image import ImageMetadata
from jcas_torch.io.units import IntensityUnits, infer_number_type
from jcas_torch.io.volume import compute_foreground_mean
from jcas_torch.settings import Settings


class ReferenceMetadata(Settings):
    units: tuple[IntensityUnits, ...] = ()
    """The brightest image's units for each `kind`, by descending frequency. The model uses the first."""
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None = None
    """The median pixel height and width of the training images, in micrometres."""
    slice_step: PositiveFloat | None = None
    """The median slice spacing of the training volumes, in multiples of the reference pixel width."""
    relative: bool = False
    """Whether each image is divided by its foreground mean, as some models up to format 3 require."""
    channel_names: ChannelNames = ()
    """The channels in the model's order, if the training files name them."""
    scaling: BandScaling = ()
    """The band scaling of the files from which `units` are taken."""
    map_units: bool = False
    """Whether a GeoTIFF's `pixel_size` is in its projection, as up to format 3, and not on the ground."""
    sharpen: bool = True
    """Whether an image is sharpened before it is upsampled to `pixel_size`, as since format 4."""

    @classmethod
    def from_metadata(
        cls,
        metadata: Sequence[ImageMetadata],
        resample: bool = True,
        match_channels: bool = True,
    ) -> Self:
        """Summarise the training images' `metadata`."""
        pixel_sizes = [
            image_metadata.pixel_size for image_metadata in metadata if image_metadata.pixel_size and resample
        ]
        pixel_size = median_low(pixel_sizes) if pixel_sizes else None
        slice_spacings = [
            image_metadata.slice.volume.aspect_ratio
            * (
                image_metadata.pixel_size[1] / pixel_size[1]
                if pixel_size and image_metadata.pixel_size
                else 1
            )
            for image_metadata in metadata
            if image_metadata.slice and len(image_metadata.slice.volume.slices) > 1
        ]
        channels = [image_metadata.channels for image_metadata in metadata]
        channel_names = select_common_names(names for names, _ in channels if match_channels)
        # A file with another channel order has its scaling in that order.
        scalings = Counter(
            scaling
            for names, scaling in channels
            if scaling and (names in (channel_names, ()) or not channel_names)
        )
        scaling = max(scalings, key=lambda key: (key != IDENTITY_SCALING, scalings[key]), default=())
        units = (
            image_metadata.units
            for image_metadata in metadata
            if set(image_metadata.channels.scaling) in (set(scaling), set())
        )
        return cls(
            units=_select_brightest_per_kind(units),
            channel_names=channel_names,
            scaling=scaling,
            pixel_size=pixel_size,
            slice_step=median_low(slice_spacings) if slice_spacings else None,
        )

    def apply_inferred_units(self, inferred_units: Iterable[IntensityUnits | None]) -> Self:
        """Return a copy with `inferred_units`, for a dataset of tensors without metadata.

        Such tensors are used for training without conversion, so the units must all be of one `kind`.
        Otherwise return `self`.
        """
        units = _select_brightest_per_kind(inferred_units)
        return self.model_copy(update={"units": units}) if len(units) == 1 else self

    def get_conversion_factor(self, units: IntensityUnits) -> float:
        """Return the factor that converts values in `units` to the model's units."""
        for training_units in self.units:
            if training_units.kind == units.kind:
                # A dark image does not reveal its bit depth, so use the training units of the same `kind`.
                return training_units.compute_conversion_factor(self.units[0], may_be_dark=False)
        return units.compute_conversion_factor(self.units[0], may_be_dark=True)

    def check_metadata(self, metadata: ImageMetadata) -> None:
        """Raise `InputError` if `convert_units` cannot convert an image that has `metadata`."""
        indices = metadata.channels.find_indices(self.channel_names)
        channels = metadata.channels.select_channels(indices) if indices else metadata.channels
        if metadata.units and self.units and not self._needs_rescaling(channels.scaling, metadata.units):
            self.get_conversion_factor(metadata.units)

    def _needs_rescaling(self, scaling: BandScaling, units: IntensityUnits) -> bool:
        """Return whether stored values with `scaling` are converted through their physical values.

        If only the image or only the model has a scaling, the other side holds either physical values, or
        stored values whose tags were lost. It is the latter if both have one integer type, and otherwise the
        peaks tell which.
        """
        if not (scaling and self.scaling and self.units):
            return False
        if scaling == self.scaling:
            return scaling != IDENTITY_SCALING and units.kind != self.units[0].kind
        if IDENTITY_SCALING not in (scaling, self.scaling):
            return True

        def compute_log_distance(factor: float) -> float:
            return abs(math.log((abs(factor * units.peak) or 1) / (abs(self.units[0].peak) or 1)))

        gain = scaling[0][0] / self.scaling[0][0]
        has_same_integers = units.number_type == self.units[0].number_type != "float"
        if gain == 1 or (not has_same_integers and compute_log_distance(gain) < compute_log_distance(1)):
            return True
        if any(offset for _, offset in (*scaling, *self.scaling)):
            raise InputError(
                f"images: has {_format_scaling(scaling)}, but the training images have "
                f"{_format_scaling(self.scaling)}, so the offset of one side is unknown; state both "
                "in the files that lack them, with gdal_edit -scale SCALE -offset OFFSET"
            )
        return False

    def infer_tensor_units(self, image: Tensor) -> IntensityUnits | None:
        """Return the units of a C×H×W `image` without metadata, if its bit depth differs from the model's."""
        number_type = self.units[0].number_type if self.units else None
        if number_type in ("uint8", "uint16") and infer_number_type(image) != number_type:
            return IntensityUnits.infer_from_tensor(image)
        return None

    def convert_units(self, image: Tensor, metadata: ImageMetadata) -> Tensor:
        """Convert a C×H×W `image` to the model's channel order and units. It is copied only if needed."""
        units, channels = metadata.units, metadata.channels
        if (indices := channels.find_indices(self.channel_names)) and len(image) == len(channels.names):
            image, channels = image[indices], channels.select_channels(indices)
        # With a wrong channel count, the intensity scale reports the error.
        has_scaling_per_channel = {len(channels.scaling), len(self.scaling)} <= {1, len(image)}
        if units and has_scaling_per_channel and self._needs_rescaling(channels.scaling, units):
            source, target = (
                torch.tensor(scaling, dtype=torch.float64)[..., None, None]
                for scaling in (channels.scaling, self.scaling)
            )
            gain, bias = source[:, 0] / target[:, 0], (source[:, 1] - target[:, 1]) / target[:, 0]
            values = units.to_raw_values(image)
            return self.units[0].from_raw_values(values * gain.to(values) + bias.to(values))
        if self.relative:
            values = units.to_raw_values(image) if units else image.float()
            return values / (
                metadata.slice.volume.foreground_mean.to(values)
                if metadata.slice
                else compute_foreground_mean(values)
            )
        if not self.units:
            return image
        model_units, units = self.units[0], units or self.infer_tensor_units(image)
        if not units or units.kind == model_units.kind:
            return image
        return model_units.from_raw_values(units.to_raw_values(image) * self.get_conversion_factor(units))


def _format_scaling(scaling: BandScaling) -> str:
    if scaling == IDENTITY_SCALING:
        return "no band scale or offset"
    return "the band scale {:g} and offset {:g}".format(*max(scaling, key=lambda pair: abs(pair[1])))


def _select_brightest_per_kind(image_units: Iterable[IntensityUnits | None]) -> tuple[IntensityUnits, ...]:
    sorted_units = sorted(filter(None, image_units), key=lambda units: units.peak)
    brightest = {units.kind: units for units in sorted_units}
    return tuple(brightest[kind] for kind, _ in Counter(units.kind for units in sorted_units).most_common())
