"""One StyP-Boost model over word maps: its channels, its styles and its booster."""

import math
from collections.abc import Sequence
from statistics import median_low

import torch
from torch import Tensor, nn

from jcas_torch.boosting.booster import Booster, BoostingSamples, BoostSettings
from jcas_torch.boosting.kernels.backend import WordChannels, WordMaps, get_backend
from jcas_torch.boosting.rectangle_features import RectangleSamples
from jcas_torch.boosting.subsampled_features import SparseRectangleSamples
from jcas_torch.constants import UNLABELLED
from jcas_torch.features.examples import make_generator_factory
from jcas_torch.features.visual_words.vocabulary import MAX_WORDS
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.serialization.module import ResizableModule, StateChecks, are_indices_in_range
from jcas_torch.unary.stypboost.calibration import BoosterCalibrator
from jcas_torch.unary.stypboost.memory import compute_max_cells, compute_sampling_rates, sample_cells
from jcas_torch.unary.stypboost.styles.inference import StyleHypotheses
from jcas_torch.unary.stypboost.styles.model import StyleHyperparameters, StyleModel
from jcas_torch.unary.stypboost.word_image import WordImage, concatenate_labels_and_logits

MAX_BATCH_CELLS = 1 << 19
"""The maximum total cell count of the images that are scored in one batch when training on a subsample."""


class StyledBooster(ResizableModule):
    """Outputs raw sums of weak learners. `calibration`, fitted on held-out images, maps them to logits."""

    def __init__(self, settings: BoostSettings) -> None:
        super().__init__()
        self.kind: Tensor = nn.Buffer(torch.empty(0, dtype=torch.long))
        self.members: Tensor = nn.Buffer(torch.empty(0, dtype=torch.uint8))
        self.styles = StyleModel()
        self.booster = Booster(settings)
        self.calibration = BoosterCalibrator()

    def fit(
        self,
        images: Sequence[WordImage],
        channels: WordChannels,
        hyperparameters: StyleHyperparameters,
        num_classes: int,
        rounds: int,
        generator: torch.Generator,
        ranks: DistributedContext = SINGLE_PROCESS,
        memory_limit_bytes: float = math.inf,
    ) -> None:
        """Train on `images`. If their cells are too many or exceed `memory_limit_bytes`, subsample each."""
        self.kind, self.members = channels.kind.clone(), channels.members.clone()
        responsibilities = self.styles.fit(images, hyperparameters, num_classes, generator)
        # The ranks sum their histograms, so all must count the same channels under the same styles.
        ranks.broadcast_state(self)
        responsibilities = ranks.gather_values(responsibilities)[0]
        shard_indices = list(ranks.get_shard(range(len(images))))
        # A rank with no images must still take part in every all-reduce, so it gets an unlabelled image.
        unlabelled_image = images[0]._replace(labels=torch.full_like(images[0].labels, UNLABELLED))
        shard_images = [images[i] for i in shard_indices] or [unlabelled_image]
        style_vectors = responsibilities[shard_indices or [0]] @ self.styles.vectors
        dense_samples = self.build_samples(shard_images, images)
        max_cells = compute_max_cells(memory_limit_bytes, num_classes)
        sampled_cells: list[Tensor] = []
        if sum(image.labels.numel() for image in images) > max_cells:
            # The ranks sample different numbers of cells. A separate generator keeps `generator` in sync.
            sampling_rates = compute_sampling_rates(images, num_classes, max_cells / 2)
            cell_generator = make_generator_factory(generator)()
            sampled_cells = [sample_cells(images[i], sampling_rates, cell_generator) for i in shard_indices]
        batch_cells = min(MAX_BATCH_CELLS, math.ceil(max_cells / 2))
        samples: BoostingSamples = (
            SparseRectangleSamples.from_cell_indices(dense_samples, sampled_cells, batch_cells)
            if sampled_cells
            else dense_samples
        )
        labels, initial_logits = concatenate_labels_and_logits(shard_images, sampled_cells)
        self.booster.fit(
            samples, labels, style_vectors, num_classes, rounds, generator, initial_logits, ranks
        )

    def forward(self, images: Sequence[WordImage], rounds: slice = slice(None)) -> list[StyleHypotheses]:
        """Score `images` under every style. Their labels are not read."""
        samples, style_count = self.build_samples(images), len(self.styles.vectors)
        # With a one-hot style vector, the weak learners of other styles are skipped.
        one_hot_styles = torch.eye(style_count, device=self.kind.device)[:, None].expand(-1, len(images), -1)
        scores = torch.stack([self.booster(samples, styles, rounds) for styles in one_hot_styles])
        image_scores = samples.maps.split_by_image(torch.tensordot(self.styles.vectors, scores, 1))
        priors = self.styles(images)
        return [
            StyleHypotheses(*pair, self.styles.labels.log_theta)
            for pair in zip(image_scores, priors, strict=True)
        ]

    def check_state(self, num_classes: int) -> StateChecks:
        """Check the tensors that the kernels use as indices. The kernels clamp box coordinates themselves."""
        booster = self.booster
        yield "kind", self.kind.ndim == 1
        if channel_count := len(self.kind):
            yield "members", self.members.shape == (channel_count, MAX_WORDS)
            yield (
                "features",
                booster.features.shape[1:] == (5,)
                and are_indices_in_range(booster.features[:, 0], channel_count),
            )
            rounds = len(booster.features)
            yield "thresholds", rounds and booster.thresholds.shape == (rounds,)
            yield "votes", booster.base.shape == booster.rise.shape == (rounds, num_classes)
            yield "styles", booster.styles.shape == (rounds, *self.styles.vectors.shape[:1])

    def build_samples(
        self, images: Sequence[WordImage], reference_images: Sequence[WordImage] = ()
    ) -> RectangleSamples:
        """Return the cells of `images` as samples.

        Boxes extend up to the median size of `reference_images`, which defaults to `images`.
        """
        radius = math.sqrt(median_low(image.labels.numel() for image in reference_images or images))
        kernels = get_backend(self.kind.device, self.booster.settings.backend)
        return RectangleSamples(
            WordMaps.from_maps([image.words for image in images]),
            WordChannels(self.kind, self.members),
            kernels,
            radius,
        )
