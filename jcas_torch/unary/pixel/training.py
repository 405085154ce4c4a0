"""Class-balanced batch sampling and feature-noise augmentation for the pixel classifier."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.runtime.jit import compile_kernel

BATCH_SIZE = 384

UNIFORM_BATCH_FRACTION = 0.15
"""The fraction of a batch that is divided equally among the classes, so that even the rarest is learnt."""

AUGMENTATION_TABLE_LENGTH = 4096
"""Generating noise costs more than a step, so each step uses a random slice of tables of this length."""


@dataclass(frozen=True)
class TrainingConfig:
    hidden_layer_count: int
    """1 or 2."""
    steps: int
    weight_decay: float
    balance: float
    """A class is sampled in proportion to `pixel_count ** (1 - balance)`."""
    noise_std: float
    scale_noise_std: float
    """Additional noise on a response of σ = 16. It scales with √σ: wide filters have few distinct samples."""
    swap_probability: float
    """The fraction of samples whose responses above a random σ come from another sample, to hide position."""
    patch_noise_std: float
    """Standard deviation of the noise on the backbone's principal components."""
    learning_rate: float = 0.02


SCRIBBLE_TRAINING_CONFIG = TrainingConfig(
    hidden_layer_count=1,
    steps=300,
    weight_decay=0.3,
    balance=1,
    noise_std=0.2,
    scale_noise_std=0.5,
    swap_probability=0.5,
    patch_noise_std=1.5,
)
MASK_TRAINING_CONFIG = TrainingConfig(
    hidden_layer_count=2,
    steps=600,
    weight_decay=0.1,
    balance=0.5,
    noise_std=0.1,
    scale_noise_std=0.2,
    swap_probability=0.3,
    patch_noise_std=0.5,
)
"""Scribbles cover few locations and no boundaries, so they need more noise and a smaller network."""

FINE_TUNING_CONFIG = replace(
    SCRIBBLE_TRAINING_CONFIG, steps=40, learning_rate=SCRIBBLE_TRAINING_CONFIG.learning_rate / 2
)
"""The configuration for resuming training after a stroke is added."""

PATCH_DROPOUT_RATE, CONTEXT_DROPOUT_RATE = 0.3, 0.2
"""The fractions of samples whose backbone components, and whose context features, are set to zero."""

DEPTH_DROPOUT_RATE = 0.15
"""The fraction of samples whose responses from neighbouring slices are set to zero, as in a 2-D image."""

CONTEXT_NOISE_STD = 0.2

SHARPNESS_GAIN_STD, SHARPNESS_CELL_PIXELS = 0.3, 64
"""The standard deviation of the random high-frequency gain, and the distance over which it varies."""


class BalancedBatchSampler:
    """Samples batches from N pixels with these `labels`, sampled from classes with `class_pixel_counts`."""

    def __init__(self, labels: Tensor, class_pixel_counts: Tensor, config: TrainingConfig) -> None:
        self.labels, self.class_pixel_counts, self.config = labels, class_pixel_counts, config
        self.sample_counts = labels.bincount(minlength=len(class_pixel_counts))
        is_present = self.sample_counts > 0
        class_weights = is_present * class_pixel_counts.float() ** (1 - config.balance)
        self.batch_fractions = (
            1 - UNIFORM_BATCH_FRACTION
        ) * class_weights / class_weights.sum() + UNIFORM_BATCH_FRACTION * is_present / is_present.sum()
        """Each class's fraction of a batch, which a network learns as its class prior."""

    @property
    def prior_offsets(self) -> Tensor:
        """Half the log-ratio of true to batch class priors. Rare classes are less confident on new images."""
        return torch.where(
            self.sample_counts > 0,
            (self.class_pixel_counts / self.class_pixel_counts.sum() / self.batch_fractions).log() / 2,
            0,
        )

    def generate_batches(
        self, rows: Tensor, tables: "AugmentationTables", generator: torch.Generator
    ) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield, for each step, an augmented batch of the N×F input `rows`, and its labels."""
        probabilities, steps = (self.batch_fractions / self.sample_counts)[self.labels], self.config.steps
        batch_indices = probabilities.multinomial(
            steps * BATCH_SIZE, replacement=True, generator=generator
        ).view(steps, BATCH_SIZE)
        table_offsets = torch.randint(AUGMENTATION_TABLE_LENGTH, (steps, 2), generator=generator)
        values = rows.cpu().contiguous().numpy()
        for batch, labels, offsets in zip(
            batch_indices.numpy(), self.labels[batch_indices].numpy(), table_offsets.tolist(), strict=True
        ):
            yield _augment_batch(values, batch, tables, *offsets), labels


class AugmentationTables(NamedTuple):
    """Precomputed random tables, with one column per input feature."""

    swap_mask: NDArray
    """1 where a row takes its value from the previous row of the batch."""
    keep_mask: NDArray
    """0 where a value is dropped."""
    noise: NDArray


def augment_sharpness(image: Tensor, generator: torch.Generator) -> Tensor:
    """Randomly sharpen or blur regions of a C×H×W `image`, since focus and noise vary between images."""
    gains = SHARPNESS_GAIN_STD * torch.randn(
        1, 1, *(size // SHARPNESS_CELL_PIXELS + 2 for size in image.shape[1:]), generator=generator
    )
    gains = F.interpolate(gains.to(image), image.shape[1:], mode="bilinear")[0]
    return torch.addcmul(image, gains, image - apply_gaussian_blur(image, 1.5))


def generate_augmentation_tables(
    sigmas: Tensor,
    is_depth_response: Tensor,
    component_count: int,
    width: int,
    config: TrainingConfig,
    generator: torch.Generator,
) -> AugmentationTables:
    """Generate tables for rows of `width` inputs: responses at `sigmas`, then components, then context."""
    sigmas, length = sigmas.cpu(), AUGMENTATION_TABLE_LENGTH + BATCH_SIZE
    responses, patches = slice(len(sigmas)), slice(len(sigmas), len(sigmas) + component_count)
    context = slice(patches.stop, None)

    def sample_uniform() -> Tensor:
        return torch.rand(length, 1, generator=generator)

    noise = torch.randn(length, width, generator=generator)
    keep_mask, swap_mask = torch.ones_like(noise), torch.zeros_like(noise)
    noise[:, responses] *= config.noise_std + config.scale_noise_std * (sigmas / 16).sqrt()
    noise[:, patches] *= config.patch_noise_std
    noise[:, context] *= CONTEXT_NOISE_STD
    keep_mask[:, patches] = sample_uniform() > PATCH_DROPOUT_RATE
    keep_mask[:, context] = sample_uniform() > CONTEXT_DROPOUT_RATE
    swap_mask[:, responses] = (sample_uniform() < config.swap_probability) & (
        sigmas > 4 * 8 ** sample_uniform()
    )
    if (is_depth_response := is_depth_response.cpu()).any():
        keep_mask[:, responses] = 1 - is_depth_response * (sample_uniform() < DEPTH_DROPOUT_RATE)
    return AugmentationTables(swap_mask.numpy(), keep_mask.numpy(), noise.numpy())


@compile_kernel
def _augment_batch(
    rows: NDArray, batch: NDArray, tables: AugmentationTables, mask_offset: int, noise_offset: int
) -> NDArray:
    """Return `rows[batch]`, augmented with the slices of `tables` at `mask_offset` and `noise_offset`."""
    augmented = np.empty((len(batch), rows.shape[1]), np.float32)
    for i in range(len(batch)):
        current, previous, noise = rows[batch[i]], rows[batch[i - 1]], tables.noise[noise_offset + i]
        swap_mask = tables.swap_mask[mask_offset + i]
        keep_mask = tables.keep_mask[mask_offset + i]
        row = augmented[i]
        for x in range(len(row)):
            row[x] = (current[x] + swap_mask[x] * (previous[x] - current[x]) + noise[x]) * keep_mask[x]
    return augmented
