"""StyP-Boost: JointBoost whose weak learners are shared between styles as well as classes."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Annotated, Literal, NamedTuple, Protocol

import torch
from pydantic import Field, SerializationInfo, field_serializer
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.boosting.kernels.backend import LANE_COUNT, KernelBackend
from jcas_torch.boosting.kernels.cuda_graph import CudaGraphFunction, TensorFunction
from jcas_torch.boosting.losses import LOSSES
from jcas_torch.boosting.sampling import compute_class_weights, compute_sample_errors, draw_samples
from jcas_torch.boosting.split import find_best_split
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.serialization.module import ResizableModule
from jcas_torch.settings import MODEL_FILE_CONTEXT, Settings, make_choice_validator
from jcas_torch.utils.progress import track_progress

MAX_DEFAULT_ROUNDS = 5000
ROUNDS_PER_RESAMPLE = 32
MAX_CPU_BINS_BYTES = 1 << 28
"""The memory limit for one resample's binned features on the CPU. A GPU uses an eighth of its memory.

A resample is used for fewer than `ROUNDS_PER_RESAMPLE` rounds if they would exceed the limit.
"""

CPU_CHUNK_SAMPLES = 8000
"""The number of samples whose gradients are computed at a time on the CPU, so that they stay in cache."""

LEARNER_BUFFER_NAMES = "features", "thresholds", "base", "rise", "styles"
"""The buffer names, in the order in which `_run_round` returns their rows."""


class BoostSettings(Settings):
    rounds: int | None = Field(default=None, ge=1)
    """The number of boosting rounds. The default grows with the class count and the amount of data."""
    features: int = Field(default=128, ge=LANE_COUNT, multiple_of=LANE_COUNT)
    """The number of random candidate features per round."""
    search: Literal["sampled", "exact"] = "sampled"
    samples: int = Field(default=8000, ge=1)
    """The resample size when `search` is `sampled`."""
    loss: Annotated[str, make_choice_validator(LOSSES)] = "softmax"
    shrinkage: float = Field(default=0.25, gt=0, le=1)
    smoothing: float = Field(default=5e-3, gt=0)
    """Added to the denominators of a, b and κ, as a fraction of the total weight."""
    largest_step: float | None = Field(default=2.0, gt=0)
    """The maximum magnitude of an output. Newton steps overshoot on confidently misclassified samples."""
    balance: float = Field(default=0.5, ge=0, le=1)
    """A class's weight is its frequency to the power of −`balance`."""
    backend: Literal["auto", "torch"] = "auto"
    """`auto` selects the fastest kernels for the device, and `torch` the reference kernels."""

    @field_serializer("backend")
    def _serialize_backend(self, backend: str, info: SerializationInfo) -> str:
        """Serialise `backend` as `auto` in checkpoints: it is a run-time option, not model state."""
        return "auto" if info.context == MODEL_FILE_CONTEXT else backend

    def compute_round_count(self, image_count: float, num_classes: int) -> int:
        return self.rounds or min(
            MAX_DEFAULT_ROUNDS, ROUNDS_PER_RESAMPLE * math.ceil(3 * math.sqrt(image_count * num_classes))
        )


class CandidateFeatures(NamedTuple):
    """T tiles of `LANE_COUNT` candidate features, evaluated on n samples."""

    bins: Tensor
    """T×n×LANE_COUNT, uint8: the number of the feature's thresholds that the sample exceeds."""
    features: Tensor
    """T×LANE_COUNT×P, int64: the parameters that identify each feature to its `BoostingSamples`."""
    thresholds: Tensor
    """T×LANE_COUNT×(BIN_COUNT − 1), ascending."""


class BoostingSamples(Protocol):
    """N samples to classify, and the feature family that can be evaluated on them."""

    kernels: KernelBackend
    style_rows: Tensor
    """Each sample's row index in the matrix of style vectors. For a pixel, this is its image index."""

    def propose_candidates(
        self, sample_indices: Tensor, tile_count: int, generator: torch.Generator
    ) -> CandidateFeatures:
        """Return `tile_count` tiles of random features, evaluated on the samples at `sample_indices`."""

    def add_votes(
        self, scores: Tensor, features: Tensor, thresholds: Tensor, votes: Tensor, gates: Tensor
    ) -> None:
        """Add R×L `votes` to the L×N `scores` where each of R `features` exceeds its threshold.

        `gates` has a row of R factors for each style row, which multiply the votes.
        """


class Booster(ResizableModule):
    """A sum of R weak learners: H = Σ p′·(base + rise·[feature > threshold])."""

    features: Tensor
    thresholds: Tensor
    base: Tensor
    rise: Tensor
    styles: Tensor

    def __init__(self, settings: BoostSettings) -> None:
        super().__init__()
        self.settings = settings
        self.register_buffer("features", torch.empty(0, dtype=torch.long))
        for name in LEARNER_BUFFER_NAMES[1:]:
            self.register_buffer(name, torch.empty(0))

    @use_single_thread()
    def fit(
        self,
        samples: BoostingSamples,
        labels: Tensor,
        styles: Tensor,
        num_classes: int,
        round_count: int,
        generator: torch.Generator,
        initial_scores: Tensor | None = None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        """Fit to N `labels`, which may include `UNLABELLED`, and `styles`, a C-vector for each style row.

        Given L×N `initial_scores`, the learners fit the residual. Each rank of `distributed` passes its own
        samples, and all ranks get the same model.
        """
        settings, labels = self.settings, labels.long()
        weights = compute_class_weights(labels, num_classes, settings.balance, distributed)[labels]
        # Unlabelled samples have zero weight, so their class index is arbitrary.
        labels = labels.clamp(max=num_classes - 1)
        scores = weights.new_zeros(num_classes, len(labels))
        if initial_scores is not None:
            scores.copy_(initial_scores)
        group_styles, group_by_row = _find_distinct_styles(styles, distributed)
        labelled_indices = weights.nonzero()[:, 0]
        labelled_count = sum(distributed.gather_values(len(labelled_indices)))
        exact = settings.search == "exact" or labelled_count <= settings.samples
        resample_size = labelled_count if exact else settings.samples
        memory_limit_bytes = min(distributed.gather_values(_get_bins_memory_limit(scores.device)))
        rounds_per_resample = max(
            1, min(ROUNDS_PER_RESAMPLE, memory_limit_bytes // (resample_size * settings.features))
        )
        tile_count = settings.features // LANE_COUNT
        run_round = self._make_round_function(samples.kernels, scores, distributed)

        def sort_by_group(sample_indices: Tensor, sample_weights: Tensor) -> tuple[Tensor, ...]:
            """Sort samples by style group, and return their indices and the inputs of `_run_round`."""
            groups, order = group_by_row[samples.style_rows[sample_indices]].sort(stable=True)
            sample_indices = sample_indices[order]
            sample_weights = sample_weights[order] / distributed.sum_over_ranks(
                sample_weights.sum(dtype=torch.float64)
            )
            group_bounds = torch.searchsorted(
                groups, torch.arange(len(group_styles) + 1, device=groups.device)
            )
            return (
                sample_indices,
                labels[sample_indices],
                sample_weights,
                group_styles[groups].T,
                group_bounds,
            )

        if exact:  # The rounds update every labelled sample's scores, so `scores` is not read again.
            sample_indices, *round_inputs = sort_by_group(labelled_indices, weights[labelled_indices])
            resample_scores = scores.index_select(1, sample_indices)
        for completed_rounds in track_progress(range(0, round_count, rounds_per_resample), "Boosting"):
            if not exact:
                sample_errors = compute_sample_errors(LOSSES[settings.loss], scores, labels)
                sample_indices, *round_inputs = sort_by_group(
                    *draw_samples(sample_errors, weights, resample_size, generator, distributed)
                )
                resample_scores = scores.index_select(1, sample_indices)
            candidates = samples.propose_candidates(
                sample_indices,
                min(rounds_per_resample, round_count - completed_rounds) * tile_count,
                generator,
            )
            learners = []
            for bins, features, thresholds in zip(
                *(tensor.split(tile_count) for tensor in candidates), strict=True
            ):
                resample_scores, *learner = run_round(
                    resample_scores, *round_inputs, group_styles, bins, features, thresholds
                )
                learners.append(learner)
            for name, *buffer_rows in zip(LEARNER_BUFFER_NAMES, *learners, strict=True):
                setattr(
                    self,
                    name,
                    torch.cat([getattr(self, name), *buffer_rows] if completed_rounds else buffer_rows),
                )
            if not exact and completed_rounds + rounds_per_resample < round_count:
                self._add_scores(scores, samples, styles, slice(completed_rounds, None))

    def forward(self, samples: BoostingSamples, styles: Tensor, rounds: slice = slice(None)) -> Tensor:
        """Return the L×N scores of the learners in `rounds`.

        Scores are linear in `styles`, and additive over disjoint slices of `rounds`.
        """
        scores = self.base.new_zeros(self.base.shape[1], len(samples.style_rows))
        self._add_scores(scores, samples, styles, rounds)
        return scores

    def _add_scores(self, scores: Tensor, samples: BoostingSamples, styles: Tensor, rounds: slice) -> None:
        style_masks, style_count = self.styles[rounds], styles.shape[1]
        # The `base` terms are summed into one extra learner per style, with threshold −inf.
        features = torch.cat([self.features[rounds], self.features[rounds][:1].expand(style_count, -1)])
        thresholds = F.pad(self.thresholds[rounds], (0, style_count), value=-torch.inf)
        votes = torch.cat([self.rise[rounds], style_masks.T @ self.base[rounds]])
        samples.add_votes(scores, features, thresholds, votes, torch.cat([styles @ style_masks.T, styles], 1))

    def _make_round_function(
        self, kernels: KernelBackend, scores: Tensor, distributed: DistributedContext
    ) -> TensorFunction:
        run_round = partial(self._run_round, kernels, distributed)
        return (
            CudaGraphFunction(run_round)
            if scores.is_cuda and kernels.SUPPORTS_CUDA_GRAPH and distributed.world_size == 1
            else run_round
        )

    @torch.inference_mode()  # Avoids autograd overhead on a round's many small operations.
    def _run_round(
        self,
        kernels: KernelBackend,
        distributed: DistributedContext,
        scores: Tensor,
        labels: Tensor,
        weights: Tensor,
        styles: Tensor,
        group_bounds: Tensor,
        group_styles: Tensor,
        *candidates: Tensor,
    ) -> Sequence[Tensor]:
        """Run one boosting round on n samples with C×n `styles`, without synchronising with the device.

        `group_bounds` partitions the samples into groups, one for each row of `group_styles`. Returns the
        updated `scores`, and a row for each buffer in `LEARNER_BUFFER_NAMES`.
        """
        settings, (bins, features, thresholds) = self.settings, candidates
        histograms = distributed.sum_over_ranks(
            self._compute_histograms(kernels, scores, labels, weights, group_bounds, bins)
        )
        total_weight = histograms[:, len(scores) :, :, 0].sum()
        smoothing = settings.smoothing * total_weight + 1e-20
        is_exact = settings.search == "exact"
        split = find_best_split(histograms, group_styles, smoothing, is_exact, kernels.select_learner)
        max_output = settings.largest_step or math.inf
        output_below, output_above = torch.stack([split.base, split.base + split.rise]).clamp(
            -max_output, max_output
        )
        outputs = settings.shrinkage * torch.stack([output_below, output_above - output_below])
        tile, lane = split.feature // LANE_COUNT, split.feature % LANE_COUNT
        gate, above_threshold = split.styles @ styles, bins[tile, :, lane][0] > split.threshold_index
        scores = scores.addmm(outputs.T, torch.stack([gate, gate * above_threshold]))
        stump = features[tile, lane], thresholds[tile, lane, split.threshold_index]
        return scores, *stump, *outputs.split(1), split.styles[None]

    def _compute_histograms(
        self,
        kernels: KernelBackend,
        scores: Tensor,
        labels: Tensor,
        weights: Tensor,
        group_bounds: Tensor,
        bins: Tensor,
    ) -> Tensor:
        """Return the gradient and curvature histograms. The CPU sums chunks whose gradients fit in cache."""
        loss = LOSSES[self.settings.loss]
        chunk_size = CPU_CHUNK_SAMPLES if scores.is_cpu else max(1, len(labels))

        def compute_chunk_histograms(start: int) -> Tensor:
            chunk = slice(start, start + chunk_size)
            negative_gradients = loss.negative_gradient(scores[:, chunk], labels[chunk])
            values = negative_gradients.new_empty(2, *negative_gradients.shape)
            torch.mul(negative_gradients, weights[chunk], out=values[0])
            torch.mul(loss.curvature(negative_gradients.abs_()), weights[chunk], out=values[1])
            chunk_bounds = (group_bounds - start).clamp_(0, negative_gradients.shape[1])
            return kernels.compute_histograms(bins[:, chunk], values.flatten(0, 1), chunk_bounds)

        return reduce(Tensor.add_, map(compute_chunk_histograms, range(0, max(1, len(labels)), chunk_size)))


def _find_distinct_styles(styles: Tensor, distributed: DistributedContext) -> tuple[Tensor, Tensor]:
    """Return the distinct style vectors of all ranks, and the index among them of each row of `styles`.

    Rows with equal vectors share a histogram, so a style adds a small matrix product, not a data pass.
    """
    styles_by_rank = distributed.gather_values(styles)
    group_styles, group_by_row = torch.cat(styles_by_rank).unique(dim=0, return_inverse=True)
    return group_styles, group_by_row.split(list(map(len, styles_by_rank)))[distributed.rank]


def _get_bins_memory_limit(device: torch.device) -> int:
    return (
        torch.cuda.get_device_properties(device).total_memory // 8
        if device.type == "cuda"
        else MAX_CPU_BINS_BYTES
    )
