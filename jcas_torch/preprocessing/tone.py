"""Correction of each image's exposure, contrast and colour balance to those of the training images.

An image's histogram depends on its tone and on its content. To separate the two, the histogram is matched to
exemplars: windows of the training images, from whole images to small ones that show a single class. An image
that resembles some window needs little correction, so an empty frame stays empty.
"""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jcas_torch.geometry import subsample_pixels
from jcas_torch.runtime.transfers import read_array_buffer
from jcas_torch.serialization.module import ResizableModule, StateChecks

QUANTILE_LEVELS = np.array([0.02, 0.08, 0.2, 0.35, 0.5, 0.65, 0.8, 0.92, 0.98])
"""They describe a histogram. Objects under 2 % of the area, however bright, do not affect the correction."""

MAX_SAMPLED_PIXELS = 1 << 14
"""The approximate maximum number of pixels from which a window's quantiles are computed."""

MAX_TONE_SAMPLE_PIXELS = 4 * MAX_SAMPLED_PIXELS
"""The approximate maximum pixel count of the sample of an image from which its windows are cropped."""

WINDOW_COUNTS = 1, 8, 16, 24, 32
WINDOW_LEVELS = np.repeat(np.arange(len(WINDOW_COUNTS)), WINDOW_COUNTS)
"""For each exemplar of an image, the number of times that the image's height and width are halved."""

WINDOW_LOG_PRIORS = -WINDOW_LEVELS - np.log(WINDOW_COUNTS)[WINDOW_LEVELS]
"""Each level is e times less probable than the previous one."""

LOG_GAIN_STD, OFFSET_STD_SPREADS = 0.4, 1.5
"""The prior standard deviations of a correction's log gain, and of its change of the mean."""

WINDOW_PRECISIONS = 2.0**WINDOW_LEVELS
"""Divides those variances. A small window resembles too many images to justify a large correction."""

MEAN_SPREAD_FRACTION = 0.15
"""The fraction of the mean that is added to the spread in that prior: exposure moves a flat histogram too."""

SPREAD_FLOOR_FRACTION = 0.05
"""Histograms narrower than this fraction of a training image's are indistinguishable."""

MISFIT_EXPONENT, MISFIT_FLOOR = 3, 0.01
"""An exemplar's likelihood is (misfit + floor) ** -exponent. The misfit is a fraction of its variance."""

NOVEL_CONTENT_LOG_WEIGHT = -1.4
"""The log posterior weight of no correction, which wins if no exemplar fits."""

RESCALING_LOG_PENALTY = 7.0
"""The log penalty of a gain of any size, as between MRI scans. It requires a good fit to a whole image."""


NOISE_STANDARD_ERRORS = 4
"""A correlation between adjacent pixels within this many standard errors of zero is noise."""


class ToneCorrection(NamedTuple):
    """The map `gain * value + offset`, with one gain and offset for each channel."""

    gain: NDArray
    offset: NDArray

    def correct_values(self, values: NDArray) -> NDArray:
        """Apply the map to …×C×N `values`."""
        return values * self.gain[:, None] + self.offset[:, None]


class ToneNormalizer(ResizableModule):
    """Estimates each image's `ToneCorrection`. Without exemplars, the model uses absolute intensities."""

    ADDED_BUFFERS: ClassVar = {"exemplars": ()}

    def __init__(self) -> None:
        super().__init__()
        self.exemplars: Tensor = nn.Buffer(torch.empty(0))
        """The quantiles of the corrected training images, as images×windows×channels×levels."""

    @property
    def is_enabled(self) -> bool:
        return bool(len(self.exemplars))

    def forward(self, quantiles: NDArray | None) -> ToneCorrection | None:
        """Return the correction of an image with the C×Q `quantiles`, or None if it is used unchanged."""
        if quantiles is None or not self.is_enabled:
            return None
        return estimate_correction(quantiles, read_array_buffer(self.exemplars))

    def check_state(self, num_classes: int) -> StateChecks:
        shape = self.exemplars.shape
        yield "exemplars", shape == (0,) or shape[1::2] == (len(WINDOW_LEVELS), len(QUANTILE_LEVELS))
        yield "exemplars", len(shape) <= 4 and self.exemplars.isfinite().all()


def is_white_noise(image: Tensor) -> bool:
    """Return whether the adjacent pixels of a C×H×W `image` are uncorrelated, as in an empty frame."""
    if image.shape[2] < 2:
        return True
    left, right = (subsample_pixels(part, MAX_SAMPLED_PIXELS) for part in (image[..., :-1], image[..., 1:]))
    pairs = torch.stack([left, right]).detach().flatten(2).cpu().double().numpy().sum(1)
    if not (pairs := pairs[:, np.isfinite(pairs).all(0)]).size:
        return True
    # Hot pixels hide the correlation of the raw values, and clipping hides that of rare objects.
    return _are_uncorrelated(pairs) and _are_uncorrelated(
        pairs.clip(*np.quantile(pairs, QUANTILE_LEVELS[[0, -1]]))
    )


def _are_uncorrelated(pairs: NDArray) -> bool:
    pairs = pairs - pairs[:, :1]  # Exactly zero for a constant image, whose mean has a rounding error.
    pairs -= pairs.mean(1, keepdims=True)
    # `np.dot` would wake the BLAS threads, whose busy-waiting then stalls torch's.
    covariance, variance = pairs.prod(0).sum(), np.square(pairs).sum() / 2
    return bool(abs(covariance) * pairs.shape[1] ** 0.5 <= NOISE_STANDARD_ERRORS * variance)


def compute_quantiles(image: Tensor) -> NDArray | None:
    """Return the C×Q quantiles of a float C×H×W `image` without its NaN pixels, or None if all are NaN."""
    return _select_quantiles(subsample_pixels(image.detach(), MAX_SAMPLED_PIXELS).flatten(1).cpu().numpy())


def _select_quantiles(values: NDArray) -> NDArray | None:
    """Return the C×Q quantiles of the finite columns of C×N `values`, or None if there are none."""
    values = np.sort(values.compress(np.isfinite(values).all(0), 1))
    return values[:, (QUANTILE_LEVELS * values.shape[1]).astype(int)].astype(float) if values.size else None


def compute_window_quantiles(image: Tensor) -> NDArray | None:
    """Return the K×C×Q quantiles of the windows at `WINDOW_LEVELS`, or None if `image` has no data."""
    if (whole_quantiles := compute_quantiles(image)) is None:
        return None
    image, quantiles = subsample_pixels(image.detach(), MAX_TONE_SAMPLE_PIXELS).cpu(), [whole_quantiles]
    for level, window_count in enumerate(WINDOW_COUNTS[1:], 1):
        windows = image
        for axis in 1, 2:
            length = min(image.shape[axis], max(4, image.shape[axis] >> level))
            windows = windows.unfold(axis, length, max(1, length // 2))
        windows = windows.movedim(0, 2).flatten(0, 1)
        # Windows at evenly spaced ranks include the darkest and the brightest, which show the purest classes.
        means = windows.nanmean((1, 2, 3))
        ranked_indices = means.argsort(stable=True)[: max(1, int(means.isfinite().sum()))]
        ranks = np.linspace(0, len(ranked_indices) - 1, window_count).round().astype(int)
        for values in subsample_pixels(windows, 1024)[ranked_indices[ranks]].flatten(2).numpy():
            window_quantiles = _select_quantiles(values)
            quantiles.append(whole_quantiles if window_quantiles is None else window_quantiles)
    return np.stack(quantiles)


def estimate_correction(quantiles: NDArray, exemplars: NDArray) -> ToneCorrection:
    """Return the posterior mean correction of C×Q `quantiles`, given N×K×C×Q `exemplars`.

    Three channels are assumed to be RGB and share a gain. Otherwise each channel is corrected independently.
    """
    channel_count = exemplars.shape[2]
    group_shape = (1, 3, -1) if channel_count == 3 else (channel_count, 1, -1)
    quantiles = np.broadcast_to(quantiles, exemplars.shape[2:]).reshape(group_shape)
    exemplars = exemplars.astype(float).reshape(*exemplars.shape[:2], *quantiles.shape)
    gain, offset, evidence = _match_exemplars(quantiles, exemplars)

    magnitudes = np.median(np.abs(exemplars[:, 0]).mean((2, 3)), 0), np.abs(quantiles).mean((1, 2))
    factor = np.divide(*magnitudes, out=np.ones(len(gain)), where=np.minimum(*magnitudes) > 0)[:, None]
    rescaled_gain, rescaled_offset, rescaled_evidence = _match_exemplars(
        factor[..., None] * quantiles, exemplars[:, :1]
    )
    novel_evidence = np.exp(NOVEL_CONTENT_LOG_WEIGHT)
    is_rescaled = (rescaled_evidence - novel_evidence) * np.exp(-RESCALING_LOG_PENALTY) > evidence
    gain = np.where(is_rescaled, factor * rescaled_gain, gain)
    offset = np.where(is_rescaled, rescaled_offset, offset)
    return ToneCorrection(np.broadcast_to(gain, offset.shape).flatten(), offset.flatten())


def _match_exemplars(quantiles: NDArray, exemplars: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Match the moments of G×c×Q `quantiles` to those of each of the N×K×G×c×Q `exemplars`.

    Return the posterior mean G×1 gain and G×c offset, and the G×1 evidence.
    """
    mean, exemplar_means = quantiles.mean(-1), exemplars.mean(-1)
    centred, centred_exemplars = quantiles - mean[..., None], exemplars - exemplar_means[..., None]
    variance, variances = np.square(centred).mean((-2, -1)), np.square(centred_exemplars).mean((-2, -1))
    training_variance = variances[:, 0].mean(0)
    mean_variance = (MEAN_SPREAD_FRACTION * exemplar_means[:, 0].mean((0, 2))) ** 2
    floor = SPREAD_FLOOR_FRACTION**2 * training_variance + 1e-8 * mean_variance + 1e-30
    gains = np.sqrt((variances + floor) / (variance + floor))
    covariances = np.einsum("nkgcq,gcq->nkg", centred_exemplars, centred) / centred[0].size
    misfits = (gains**2 * variance - 2 * gains * covariances + variances) / (variances + floor)
    mean_changes = exemplar_means - mean
    offset_variance = OFFSET_STD_SPREADS**2 * (training_variance + mean_variance + floor)
    squared_distances = (
        np.square(np.log(gains) / LOG_GAIN_STD) + np.square(mean_changes).mean(-1) / offset_variance
    )
    windows = slice(exemplars.shape[1])
    log_priors = WINDOW_LOG_PRIORS[windows, None] - WINDOW_PRECISIONS[windows, None] * squared_distances / 2
    weights = np.exp(log_priors) * (misfits + MISFIT_FLOOR) ** -MISFIT_EXPONENT / len(exemplars)
    evidence = weights.sum((0, 1)) + np.exp(NOVEL_CONTENT_LOG_WEIGHT)
    weights /= evidence
    gain = np.exp((weights * np.log(gains)).sum((0, 1)))[:, None]
    return gain, (1 - gain) * mean + (weights[..., None] * mean_changes).sum((0, 1)), evidence[:, None]


def align_exemplars(window_quantiles: Sequence[NDArray]) -> NDArray:
    """Correct the K×C×Q `window_quantiles` of N images to a common tone, and return N×K×C×Q exemplars."""
    unaligned = np.stack(np.broadcast_arrays(*window_quantiles))
    aligned = unaligned.copy()
    # Start from the most typical image, so that separate batches cannot each align only among themselves.
    order = compute_shape_distances(unaligned[:, 0]).sum(1).argsort(kind="stable")
    first_pass = [(index, order[:position]) for position, index in enumerate(order)]
    second_pass = [(index, order[order != index]) for index in order]
    for index, other_indices in first_pass + second_pass:
        if len(other_indices):
            correction = estimate_correction(unaligned[index, 0], aligned[other_indices])
            aligned[index] = correction.correct_values(unaligned[index])
    return aligned


def compute_shape_distances(quantiles: NDArray) -> NDArray:
    """Return the N×N root-mean-square distances between N×C×Q `quantiles`, after standardising each."""
    centred = quantiles - quantiles.mean(2, keepdims=True)
    axes = (1, 2) if quantiles.shape[1] == 3 else (2,)
    shapes = centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + 1e-30)
    return np.sqrt(np.square(shapes[:, None] - shapes).mean((2, 3)))
