"""Inputs of the pixel classifier: normalised filter responses, backbone components and context features."""

import math
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.errors import InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample, make_generator_factory, sample_rows
from jcas_torch.features.filter_bank import (
    COARSE_STRIDE,
    compute_filter_responses,
    halve_resolution,
    upsample_maps,
)
from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.features.grid import CellGrid
from jcas_torch.features.stencils import compute_local_shape
from jcas_torch.runtime.jit import compile_kernel, inline_function
from jcas_torch.runtime.simd import load_padded_vector, store_first_lanes
from jcas_torch.runtime.simd_math import VectorOrTensor
from jcas_torch.runtime.threads import MIN_PIXELS_PER_THREAD, launch_kernel
from jcas_torch.runtime.transfers import copy_to_device, read_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks

PRINCIPAL_COMPONENT_COUNT = 64
"""The number of principal components retained of a backbone's patch embeddings."""

SAMPLE_IMAGE_COUNT, SAMPLE_PIXEL_COUNT = 8, 10_000
"""Size of the sample from which the normalisation and the principal components are estimated."""

MAX_LOG_CONTRAST, BRIGHTNESS_STD, COLOUR_STD = 0.25, 0.04, 0.03
"""The strength of `augment_tone`. The last two are fractions of the training images' range."""

SIMD_LANE_COUNT = 32


class PixelInputs(NamedTuple):
    fine: Tensor
    """n×H×W."""
    coarse: Tensor
    """m×h×w on the coarse grid: the coarse responses, followed by any backbone components."""

    @property
    def coarse_grid(self) -> Tensor:
        """All inputs at the cells of the coarse grid: (n + m)×h×w."""
        rows, columns = (
            (COARSE_STRIDE * torch.arange(cell_count, device=self.fine.device) + COARSE_STRIDE // 2).clamp(
                max=size - 1
            )
            for cell_count, size in zip(self.coarse.shape[1:], self.fine.shape[1:], strict=True)
        )
        return torch.cat([self.fine[:, rows[:, None], columns], self.coarse])

    def gather_pixels(self, coordinates: Tensor) -> Tensor:
        """Return the N×(n + m) inputs at N×2 pixel `coordinates`."""
        return torch.cat(
            [
                self.fine[:, coordinates[:, 0], coordinates[:, 1]].T,
                interpolate_grid(self.coarse, coordinates),
            ],
            1,
        )


class PixelInputNormalizer(ResizableModule):
    """Centres each filter response, compresses it logarithmically, and scales it to unit variance.

    A rare extreme value therefore stays distinguishable without reducing the contrast of the other values.
    """

    ADDED_BUFFERS: ClassVar = {"extended": False}

    def __init__(self) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.empty(0))
        self.knee: Tensor = nn.Buffer(torch.empty(0))
        self.gain: Tensor = nn.Buffer(torch.empty(0))
        self.sigmas: Tensor = nn.Buffer(torch.empty(0))
        self.deep: Tensor = nn.Buffer(torch.empty(0))
        """1 for each response computed from neighbouring slices. For a 2-D image those responses are zero."""
        self.basis: Tensor = nn.Buffer(torch.empty(0))
        """(D + 1)×`PRINCIPAL_COMPONENT_COUNT`, with the bias last. Empty if the model has no backbone."""
        self.extended: Tensor = nn.Buffer(torch.tensor(True))
        """Whether the responses include those that format 4 added."""
        self.level_indices = range(0), range(0)
        """`FilterResponses.level_indices`, which only training needs."""

    @property
    def component_count(self) -> int:
        return self.basis.shape[1] if len(self.basis) else 0

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        selected = examples.sample_examples(SAMPLE_IMAGE_COUNT, generator)
        make_generator = make_generator_factory(generator)
        pixels_per_image = SAMPLE_PIXEL_COUNT // len(selected)

        def sample_responses(example: TrainingExample) -> tuple[Any, ...]:
            fine, coarse, *layout = compute_filter_responses(example.features)
            rows = PixelInputs(fine, coarse).coarse_grid.flatten(1).T
            return sample_rows(rows, pixels_per_image, make_generator()), *layout

        rows, sigmas, is_depth_response, level_indices = zip(
            *selected.map_examples(sample_responses, "Sampling responses"), strict=True
        )
        values = torch.cat(rows).T
        self.sigmas, self.centre = values.new_tensor(sigmas[0]), values.median(1).values
        self.deep, self.level_indices = values.new_tensor(is_depth_response[0]), level_indices[0]
        mean_deviation = (values - self.centre[:, None]).abs().mean(1)
        self.knee = mean_deviation.clamp(min=1e-4 * mean_deviation.max().item() + 1e-20)
        self.gain = torch.ones_like(mean_deviation)
        scaled = self._compress_responses(values[..., None].contiguous(), slice(None))
        self.gain = 1 / scaled.std((1, 2), correction=0).clamp(min=0.1)
        if "patches" in selected[0].features.extractors:
            (vectors,) = examples.sample_vectors(
                lambda example: [example.features["patches"].vectors],
                4 * SAMPLE_IMAGE_COUNT,
                SAMPLE_PIXEL_COUNT,
                generator,
            )
            self.basis = _compute_pca_basis(vectors.float())

    def forward(self, features: ImageFeatures, image: Tensor | None = None) -> PixelInputs:
        """The window of `features` must be aligned to the coarse grid. `image` overrides its intensities."""
        fine, coarse, *_ = compute_filter_responses(features, image, read_buffer(self.extended))
        fine = self._compress_responses(fine, slice(len(fine)))
        coarse = self._compress_responses(coarse, slice(len(fine), None))
        if features.slice_context and not features.slice_context.is_from_volume:
            in_plane_mask = 1 - self.deep[:, None, None]
            fine, coarse = fine * in_plane_mask[: len(fine)], coarse * in_plane_mask[len(fine) :]
        if len(self.basis):
            components = features.full_image.get_feature(self._project_patches)
            coarse = torch.cat(
                [
                    coarse,
                    CellGrid(COARSE_STRIDE).sample_maps(
                        components, features.full_image.size, features.window.scale_down(COARSE_STRIDE)
                    ),
                ]
            )
        return PixelInputs(fine, coarse)

    def augment_tone(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Give each of the N×F input `rows` a random contrast, brightness and colour cast.

        Around one pixel, any smooth change of tone is affine, so this also covers gamma and vignetting.
        """
        pixel_levels, blurred_levels = (slice(indices.start, indices.stop) for indices in self.level_indices)
        scaled, others = rows.split([len(self.centre), rows.shape[1] - len(self.centre)], 1)
        responses = self.centre + (self.knee * (scaled.abs() / self.gain).expm1()).copysign(scaled)
        # Some rows change very little, so that absolute values are still learnt where nothing else is a cue.
        strengths = 2 * torch.rand(len(rows), 1, generator=generator)
        noise = torch.randn(len(rows), 1 + pixel_levels.stop, generator=generator)
        noise = copy_to_device(strengths * noise, rows.device)
        # The gain is bounded, so that dim and bright objects do not overlap in contrast.
        gains = (MAX_LOG_CONTRAST * noise[:, :1].clamp(-1, 1)).exp()
        brightness = responses[:, blurred_levels][:, :1]
        offsets = torch.cat(
            [BRIGHTNESS_STD * noise[:, 1:2] + (1 - gains) * brightness, COLOUR_STD * noise[:, 2:]], 1
        )
        responses *= gains
        responses[:, pixel_levels] += offsets
        responses[:, blurred_levels] += offsets
        return torch.cat([_compress_values(responses, self.centre, self.knee, self.gain), others], 1)

    def check_state(self, num_classes: int) -> StateChecks:
        yield "centre", self.centre.ndim == 1 and self.centre.shape == self.knee.shape == self.gain.shape
        yield "extended", self.extended.ndim == 0
        yield "deep", self.deep.shape == self.centre.shape

    def _compress_responses(self, maps: Tensor, channel_slice: slice) -> Tensor:
        return compress_responses(
            maps, self.centre[channel_slice], self.knee[channel_slice], self.gain[channel_slice]
        )

    def _project_patches(self, features: ImageFeatures) -> Tensor:
        return features["patches"].project_vectors(self.basis)


def extract_context_features(logits: Tensor) -> Tensor:
    """Compute each class's local mean probability at four scales, and its local shape at two.

    `logits` is L×h×w, on the coarse grid.
    """
    level, step, previous_sigma, feature_maps = logits.softmax(0), 1, 0, []
    for sigma in 4, 8, 16, 32:
        if sigma > 8:
            level, step = halve_resolution(level), 2 * step
        level = apply_gaussian_blur(level, math.sqrt(sigma**2 - previous_sigma**2) / (COARSE_STRIDE * step))
        previous_sigma = sigma
        # The constants scale both kinds of feature to about unit variance.
        maps = [0.7 * (level + 0.02).log() + 1.3]
        if sigma in (8, 16):
            _, valley, ridge = compute_local_shape(level, sigma / (COARSE_STRIDE * step))
            maps.append(5 * (valley - ridge))
        feature_maps.append(upsample_maps(torch.cat(maps), step, logits.shape[1:]))
    return torch.cat(feature_maps)


def interpolate_grid(maps: Tensor, coordinates: Tensor) -> Tensor:
    """Interpolate m×h×w coarse-grid `maps` at N×2 pixel `coordinates`, and return N×m values."""
    normalized_coordinates = (coordinates + 0.5) / (COARSE_STRIDE * coordinates.new_tensor(maps.shape[1:]))
    grid = (2 * normalized_coordinates - 1).flip(1)[None, None]
    return F.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)[0, :, 0].T


def _compute_pca_basis(vectors: Tensor) -> Tensor:
    """Return a half-whitened PCA basis, so that leading components have a higher signal-to-noise ratio."""
    mean = vectors.mean(0)
    variances, eigenvectors = torch.linalg.eigh((vectors - mean).T @ (vectors - mean) / len(vectors))
    variances = variances[-PRINCIPAL_COMPONENT_COUNT:].clamp(min=1e-6)
    eigenvectors = eigenvectors[:, -PRINCIPAL_COMPONENT_COUNT:]
    basis = eigenvectors * (variances * variances.mean()) ** -0.25
    return torch.cat([basis, -(mean @ basis)[None]])


def compress_responses(maps: Tensor, centres: Tensor, knees: Tensor, gains: Tensor) -> Tensor:
    """Return ±gain·ln(1 + |value − centre| / knee) for contiguous n×H×W `maps`, which may be overwritten."""
    if len(centres) != len(maps):
        raise InputError(f"images: the model expects {len(centres)} filter responses, not {len(maps)}")
    if not maps.is_cpu:
        return _compress_values(maps, *(parameter[:, None, None] for parameter in (centres, knees, gains)))
    rows = maps.view(len(maps), -1)
    launch_kernel(
        _compress_maps,
        len(rows),
        rows,
        centres,
        knees,
        gains,
        grain_size=MIN_PIXELS_PER_THREAD // rows.shape[1],
    )
    return maps


@compile_kernel
def _compress_maps(
    start: int, stop: int, maps: NDArray, centres: NDArray, knees: NDArray, gains: NDArray
) -> None:
    pixel_count = maps.shape[1]
    for i in range(start, stop):
        centre, knee, gain = centres[i], knees[i], gains[i]
        for pixel in range(0, pixel_count, SIMD_LANE_COUNT):
            values = load_padded_vector(maps, i * pixel_count + pixel, SIMD_LANE_COUNT)
            store_first_lanes(
                maps,
                i * pixel_count + pixel,
                _compress_values(values, centre, knee, gain),
                pixel_count - pixel,
            )


@inline_function
def _compress_values(
    values: VectorOrTensor, centre: VectorOrTensor, knee: VectorOrTensor, gain: VectorOrTensor
) -> VectorOrTensor:
    offsets = values - centre
    magnitudes = gain * (1 + offsets.abs() * (1 / knee)).log()
    return magnitudes.where(offsets > 0, 0 - magnitudes)
