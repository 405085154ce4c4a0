"""A per-pixel classifier, which resolves the detail that the booster's rectangle features cannot."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import torch
from pydantic import PositiveInt
from torch import Tensor

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample, make_generator_factory
from jcas_torch.features.filter_bank import PYRAMID_PERIOD
from jcas_torch.geometry import subsample_pixels
from jcas_torch.model_selection.calibration import estimate_class_priors
from jcas_torch.model_selection.cross_validation import OutOfFoldModels, assign_fold_models, split_folds
from jcas_torch.runtime.threads import map_in_threads
from jcas_torch.serialization.module import StateChecks
from jcas_torch.settings import Settings
from jcas_torch.unary.base import Unary
from jcas_torch.unary.pixel.inputs import (
    PixelInputNormalizer,
    PixelInputs,
    extract_context_features,
    interpolate_grid,
)
from jcas_torch.unary.pixel.network import MultilayerPerceptron, compute_pixel_logits
from jcas_torch.unary.pixel.training import (
    FINE_TUNING_CONFIG,
    MASK_TRAINING_CONFIG,
    SCRIBBLE_TRAINING_CONFIG,
    BalancedBatchSampler,
    TrainingConfig,
    augment_sharpness,
    generate_augmentation_tables,
)
from jcas_torch.utils.sampling import sample_by_class

TRAINING_PIXEL_COUNT = 60_000
"""Approximate number of labelled pixels sampled for training."""

MIXED_PIXELS_PER_CLASS, MIXED_SCRIBBLE_COPIES = 5000, 2
"""Beside full masks: the maximum scribbled pixels of a class, and the number of augmented copies of each."""

SCRIBBLE_PRIOR_EXPONENT = 1.5
"""Scribbles lie inside regions, so boundary pixels go to the rarer class. A stronger prior offsets that."""

PRIOR_SAMPLE_PIXEL_COUNT = 20_000
"""Approximate number of pixels, labelled or not, sampled to estimate the class priors."""

MAX_SAMPLED_IMAGE_PIXELS = 1 << 23
"""Approximate total pixel count of the sampled images, whose coarse grids stay in memory during training."""

CONTEXT_MARGIN_PIXELS = 48
"""Context read around a window. The widest filters extend further, but with little weight."""

ABSENT_CLASS_BIAS = -30.0
"""The bias of a class without labelled pixels."""


class PixelSettings(Settings):
    steps: PositiveInt | None = None
    """Training steps per network. The default depends on whether the labels are scribbles or masks."""


@dataclass
class PixelSample[S]:
    """The training data sampled from one image or tile."""

    source: S
    """The argument from which the image's context features are computed."""
    coordinates: Tensor
    """N×2 coordinates of labelled pixels."""
    rows: Tensor
    """The N×F inputs of those pixels."""
    labels: Tensor
    prior_rows: Tensor
    """The inputs of `subsample_grid(coarse_grid, prior_cell_count)`, whose cells need not be labelled."""
    prior_cell_count: int
    context_rows: tuple[Tensor, ...] = ()
    """The context features that extend `rows` and `prior_rows`. Training computes them if this is empty."""


class PixelClassifier(Unary):
    """Two multilayer perceptrons on filter responses and, if the model has it, the `patches` feature.

    `first` classifies a coarse grid. `second` classifies every pixel, with context features computed from
    the output of `first` as additional inputs.
    """

    def __init__(self, steps: int | None = None) -> None:
        super().__init__()
        self.steps = steps
        self.scale = PixelInputNormalizer()
        self.first = MultilayerPerceptron()
        self.second = MultilayerPerceptron()

    def fit(self, examples: ExampleSet, generator: torch.Generator) -> None:
        self._fit_samples(self._sample_pixels(examples, generator), examples, generator)

    def fit_with_cross_validation(
        self, examples: ExampleSet, generator: torch.Generator
    ) -> OutOfFoldModels[Unary]:
        folds = split_folds(examples, self.fold_count, generator)
        samples = self._sample_pixels(examples.training, generator, [fold.training for fold in folds])
        is_sparse, training_sets = examples.training.is_sparse, {self: examples.training}
        # From scribbles, the folds divide the steps, so that each takes as many per pixel as the final model.
        scribble_steps = max(1, self._select_training_config(is_sparse=True).steps // len(folds))
        for fold in folds if len(folds) > 1 else ():
            classifier = PixelClassifier(scribble_steps if is_sparse else self.steps)
            classifier.scale, training_sets[classifier] = self.scale, fold.training

        def fit_classifier(classifier: PixelClassifier) -> None:
            training, members = training_sets[classifier], set(training_sets[classifier])
            # Each classifier sets the `context_rows` of its own copies.
            copies = {example: replace(sample) for example, sample in samples.items() if example in members}
            classifier._fit_samples(copies, training, generator.clone_state() if is_sparse else generator)

        # A network trains on one core. Scribbles have few pixels, so all their copies fit in memory at once.
        if is_sparse and examples.device.type == "cpu":
            map_in_threads(fit_classifier, list(training_sets))
        else:
            for classifier in training_sets:
                fit_classifier(classifier)
        return assign_fold_models(list(training_sets)[-len(folds) :], folds)

    def partial_fit[S](
        self,
        samples: Collection[PixelSample[S]],
        get_context_features: Callable[[S], Tensor],
        generator: torch.Generator,
        resume: bool,
    ) -> None:
        """Train the networks on `samples` of scribbles. `scale` must already be fitted.

        Args:
            samples: all samples so far. Class i is the i-th smallest of their distinct labels.
            get_context_features: returns `compute_context_features` of a sample's `source`. It is called only
                after `first` is trained.
            resume: fine-tune the networks of the previous call, which must have had the same classes, and
                reuse the `context_rows` that are set. Otherwise train from scratch.
        """
        _, labels = torch.cat([sample.labels for sample in samples]).unique(return_inverse=True)
        config = FINE_TUNING_CONFIG if resume else self._select_training_config(is_sparse=True)
        sampler = BalancedBatchSampler(labels, labels.bincount(), config)
        # The stride keeps the latency of prior estimation independent of the number of samples.
        self._train_networks(samples, sampler, get_context_features, generator, len(samples), resume)

    def forward(self, features: ImageFeatures) -> Tensor:
        padded = features.crop_window(
            features.window.add_margin(CONTEXT_MARGIN_PIXELS, features.full_image.size)
            .scale_down(PYRAMID_PERIOD)
            .scale_up(PYRAMID_PERIOD)
        )
        inputs = self.scale(padded)
        logits = self.compute_fine_logits(inputs, self.compute_context_features(inputs.coarse_grid))
        return logits[features.window.make_relative_to(padded.window)]

    def check_state(self, num_classes: int) -> StateChecks:
        yield "first", len(self.first.first) == len(self.scale.centre) + self.scale.component_count + 1

    def compute_context_features(self, coarse_grid: Tensor) -> Tensor:
        """Compute the context features for `second` by running `first` on an F×h×w `coarse_grid`."""
        return extract_context_features(
            self.first(coarse_grid.flatten(1).T).T.unflatten(1, coarse_grid.shape[1:]).contiguous()
        )

    def compute_fine_logits(self, inputs: PixelInputs, context_features: Tensor) -> Tensor:
        """Compute the L×H×W logits of `second`.

        Its first layer is linear, so applying it to the coarse grid before upsampling is exact and cheaper.
        """
        coarse_inputs, layer = torch.cat([inputs.coarse, context_features]), self.second.first
        hidden = torch.addmm(layer[-1], coarse_inputs.flatten(1).T, layer[len(inputs.fine) : -1])
        return compute_pixel_logits(self.second, inputs.fine, hidden.unflatten(0, coarse_inputs.shape[1:]))

    def _select_training_config(self, is_sparse: bool) -> TrainingConfig:
        config = SCRIBBLE_TRAINING_CONFIG if is_sparse else MASK_TRAINING_CONFIG
        return replace(config, steps=self.steps or config.steps)

    def _sample_pixels(
        self, examples: ExampleSet, generator: torch.Generator, folds: Sequence[ExampleSet] = ()
    ) -> dict[TrainingExample, PixelSample[Tensor]]:
        """Fit `scale`, and sample labelled pixels from images that cover every class of each of `folds`.

        The `source` of a sample is the image's F×h×w coarse grid, in float16.
        """
        subsets = (
            subset.sample_covering_classes(MAX_SAMPLED_IMAGE_PIXELS // max(1, len(folds)), generator)
            for subset in folds or [examples.labelled]
        )
        selected = examples.make_subset(dict.fromkeys(example for subset in subsets for example in subset))
        self.scale.fit(selected, generator)
        examples.ranks.broadcast_state(self.scale)
        make_generator = make_generator_factory(generator)
        pixel_counts = selected.class_pixel_counts.sum(0).double()
        balance = self._select_training_config(examples.is_sparse).balance
        sampling_rates = pixel_counts.clamp(min=1) ** -balance
        sampling_rates *= TRAINING_PIXEL_COUNT / (sampling_rates @ pixel_counts)
        prior_cell_count = PRIOR_SAMPLE_PIXEL_COUNT // len(selected) + 1

        def sample_example(example: TrainingExample) -> PixelSample[Tensor]:
            mask, example_generator = example.mask.cpu(), make_generator()
            class_pixel_counts = example.class_pixel_counts[: examples.num_classes]
            if example.is_sparse and not examples.is_sparse:
                # Scribbles have far fewer pixels than masks, but they show other images.
                max_counts = class_pixel_counts.clamp(max=MIXED_PIXELS_PER_CLASS // len(selected) + 1)
                indices = sample_by_class(mask, max_counts, example_generator).repeat(MIXED_SCRIBBLE_COPIES)
            else:
                indices = sample_by_class(mask, sampling_rates * class_pixel_counts, example_generator)
            inputs = self.scale(
                example.features, augment_sharpness(example.features.values, example_generator)
            )
            coordinates = torch.stack([indices // mask.shape[1], indices % mask.shape[1]], 1).to(
                examples.device
            )
            coarse_grid = inputs.coarse_grid.half()
            return PixelSample(
                source=coarse_grid,
                coordinates=coordinates,
                rows=self.scale.augment_tone(inputs.gather_pixels(coordinates), example_generator),
                labels=mask.flatten()[indices],
                prior_rows=subsample_grid(coarse_grid, prior_cell_count),
                prior_cell_count=prior_cell_count,
            )

        return dict(zip(selected, selected.map_examples(sample_example, "Sampling pixels"), strict=True))

    def _fit_samples(
        self,
        samples: dict[TrainingExample, PixelSample[Tensor]],
        examples: ExampleSet,
        generator: torch.Generator,
    ) -> None:
        is_sparse = examples.is_sparse
        sampler = BalancedBatchSampler(
            torch.cat([sample.labels for sample in samples.values()]),
            examples.make_subset(samples).class_pixel_counts.sum(0),
            self._select_training_config(is_sparse),
        )
        self._train_networks(
            samples.values(),
            sampler,
            lambda coarse_grid: self.compute_context_features(coarse_grid.float()),
            generator,
            prior_stride=1 if is_sparse else None,
        )

    def _train_networks[S](
        self,
        samples: Collection[PixelSample[S]],
        sampler: BalancedBatchSampler,
        get_context_features: Callable[[S], Tensor],
        generator: torch.Generator,
        prior_stride: int | None,
        resume: bool = False,
    ) -> None:
        """Train `first`, compute the context features of `samples` with it, and train `second` on them.

        The class priors are estimated from every `prior_stride`-th of the samples' `prior_rows`. If it is
        None, the labels are dense, and the priors are their class frequencies.
        """
        scale, config = self.scale, sampler.config

        def train_network(
            network: MultilayerPerceptron, rows: Tensor, prior_rows: Tensor, prior_exponent: float = 1
        ) -> None:
            tables = generate_augmentation_tables(
                scale.sigmas, scale.deep, scale.component_count, rows.shape[1], config, generator
            )
            batches = sampler.generate_batches(rows, tables, generator)
            network.fit(batches, rows[0], len(sampler.class_pixel_counts), config, generator, resume)
            if (is_absent := sampler.batch_fractions == 0).any():  # The upload synchronises a GPU.
                network.last[-1] += (is_absent * ABSENT_CLASS_BIAS).to(rows)
            network.add_prior_offsets(
                prior_exponent * estimate_class_priors(network(prior_rows[::prior_stride])).log()
                if prior_stride
                else sampler.prior_offsets.to(rows)
            )

        rows = torch.cat([sample.rows for sample in samples])
        prior_rows = torch.cat([sample.prior_rows for sample in samples]).float()
        train_network(self.first, rows, prior_rows)
        for sample in samples:
            if not (resume and sample.context_rows):
                context_features = get_context_features(sample.source)
                sample.context_rows = (
                    interpolate_grid(context_features, sample.coordinates),
                    subsample_grid(context_features, sample.prior_cell_count),
                )
        rows = torch.cat([rows, torch.cat([sample.context_rows[0] for sample in samples])], 1)
        prior_rows = torch.cat([prior_rows, torch.cat([sample.context_rows[1] for sample in samples])], 1)
        train_network(self.second, rows, prior_rows, SCRIBBLE_PRIOR_EXPONENT)


def subsample_grid(coarse_grid: Tensor, count: int) -> Tensor:
    """Return the feature vectors of about `count` evenly spaced cells of an F×h×w `coarse_grid`."""
    return subsample_pixels(coarse_grid, count).flatten(1).T.clone()
