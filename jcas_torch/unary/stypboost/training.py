"""Training of StyP-Boost models on word maps, and out-of-fold scoring."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jcas_torch.boosting.booster import BoostSettings
from jcas_torch.constants import UNLABELLED
from jcas_torch.features.examples import (
    ExampleSet,
    TrainingExample,
    make_generator_factory,
    sample_classes_round_robin,
)
from jcas_torch.features.grid import MAX_TOTAL_CELLS
from jcas_torch.geometry import HORIZONTAL_FLIP_AXES
from jcas_torch.metrics import confusion
from jcas_torch.model_selection.cross_validation import Fold, OutOfFoldModels, assign_fold_models
from jcas_torch.runtime.threads import map_in_threads
from jcas_torch.unary.stypboost.channels import ChannelFamily, build_channels
from jcas_torch.unary.stypboost.input_encoder import BoostingInputEncoder
from jcas_torch.unary.stypboost.memory import compute_max_cells
from jcas_torch.unary.stypboost.model import StyledBooster
from jcas_torch.unary.stypboost.styles.inference import StyleHypotheses
from jcas_torch.unary.stypboost.styles.model import StyleHyperparameters
from jcas_torch.unary.stypboost.word_image import WordImage
from jcas_torch.utils.sequences import LazySequence

TRIAL_SPEEDUP_FACTOR = 3
"""A short trial divides the round count, and multiplies the shrinkage, by this factor."""

MAX_TRIAL_ROUNDS = 768
"""The maximum number of rounds of a trial, summed over its folds."""

MAX_MIRROR_TRIAL_ROUNDS = 96
MIRROR_CONFUSION_THRESHOLD = 0.2
"""Two classes are a left/right pair if mirroring raises both their confusion rates by more than this."""


class BoosterTrainingResult(NamedTuple):
    model: StyledBooster
    """Trained on all training images."""
    out_of_fold: OutOfFoldModels[StyledBooster]
    hypotheses: list[StyleHypotheses]
    """The calibrated logits of the held-out images used for tuning."""


class BoosterTrainer:
    """Trains `StyledBooster` models on labelled examples, which it encodes on the grid of cells."""

    def __init__(
        self,
        examples: ExampleSet,
        encoders: Mapping[TrainingExample, BoostingInputEncoder],
        folds: Sequence[Fold],
        families: Sequence[ChannelFamily],
        settings: BoostSettings,
        generator: torch.Generator,
    ) -> None:
        self.training, self.encoders, self.folds = examples.training, encoders, folds
        self.families, self.settings = families, settings
        # Trials use common random numbers, which greatly reduces the variance of their comparison.
        self.make_generator = make_generator_factory(generator)
        self.rounds = settings.compute_round_count(len(self.training), examples.num_classes)
        self.centres = encoders[examples[0]].get_centres(examples[0].features)
        word_images = examples.map_examples(
            lambda example: encoders[example].encode_example(example), "Encoding labels"
        )
        self.images = dict(zip(examples, word_images, strict=True))
        self.mirrored_images: dict[TrainingExample, WordImage] = {}
        self.tuning_examples = {example for fold in folds for example in fold.held_out}
        """The held-out examples used for model selection and calibration."""

    @property
    def tuning_labels(self) -> list[Tensor]:
        """The labels of `tuning_examples`, in the order of all results."""
        return [labels for fold in self.folds for labels in self._get_learnable_labels(fold)]

    def limit_tuning_examples(self, score_count: int) -> None:
        """Limit `tuning_examples` to those that fit in memory, at `score_count` scores per class and cell."""
        held_out = self.training.make_subset(example for fold in self.folds for example in fold.held_out)
        max_cells = min(
            MAX_TOTAL_CELLS, held_out.memory_limit_bytes / (4 * score_count * held_out.num_classes)
        )
        sizes = torch.tensor([self.images[example].labels.numel() for example in held_out])
        indices = sample_classes_round_robin(
            held_out.class_pixel_counts > 0, sizes, max_cells, self.make_generator()
        )
        self.tuning_examples = {held_out[index] for index in indices}

    def train_model(
        self,
        hyperparameters: StyleHyperparameters,
        training: ExampleSet,
        rounds: int,
        short_trial: bool = False,
    ) -> StyledBooster:
        images = [
            source[example]
            for source in (self.images, self.mirrored_images)
            if source
            for example in training
        ]
        shrinkage = min(1, self.settings.shrinkage * (TRIAL_SPEEDUP_FACTOR if short_trial else 1))
        model = StyledBooster(self.settings.model_copy(update={"shrinkage": shrinkage})).to(training.device)
        generator = self.make_generator()
        channels = build_channels(self.families, self.centres, images, training.num_classes, generator)
        model.fit(
            images,
            channels,
            hyperparameters,
            training.num_classes,
            rounds,
            generator,
            training.ranks,
            training.memory_limit_bytes,
        )
        return model

    def train_final_model(self, hyperparameters: StyleHyperparameters) -> BoosterTrainingResult:
        """Train on all training images, and calibrate on held-out images."""
        # Divide the rounds among the folds. With less data, they are then as confident as the final model.
        rounds, num_classes = max(1, self.rounds // len(self.folds)), self.training.num_classes
        jobs = [(split.training, rounds) for split in self.folds] if len(self.folds) > 1 else []
        model, *fold_models = self._train_models(hyperparameters, [(self.training, self.rounds), *jobs])
        out_of_fold = assign_fold_models(fold_models or [model], self.folds)
        tuning = out_of_fold.select_examples(self.tuning_examples)
        hypotheses = tuning.map_examples(
            lambda fold_model, example: fold_model([self.images[example]])[0], "Scoring held-out images"
        )
        initial_logits = [self.images[example].initial_logits for example in tuning.examples]
        labels = torch.cat([self.images[example].labels.flatten() for example in self.training])
        model.calibration.fit(
            LazySequence(StyleHypotheses.blend_scores, hypotheses),
            initial_logits,
            self.tuning_labels,
            labels.bincount(minlength=num_classes)[:num_classes] > 0,
            self.make_generator(),
        )
        self.training.ranks.broadcast_state(model.calibration)
        for fold_model in out_of_fold.models.values():
            fold_model.calibration = model.calibration
        pairs = zip(hypotheses, initial_logits, strict=True)
        return BoosterTrainingResult(
            model,
            out_of_fold,
            [
                image_hypotheses._replace(scores=model.calibration(image_hypotheses.scores, image_logits))
                for image_hypotheses, image_logits in pairs
            ],
        )

    def run_trial(self, hyperparameters: StyleHyperparameters) -> np.ndarray:
        """Train with few rounds, and return the confusion matrix of each held-out image."""
        rounds = max(1, min(MAX_TRIAL_ROUNDS, self.rounds // TRIAL_SPEEDUP_FACTOR) // len(self.folds))
        models = self._train_models(
            hyperparameters, [(fold.training, rounds) for fold in self.folds], short_trial=True
        )
        out_of_fold = assign_fold_models(models, self.folds).select_examples(self.tuning_examples)
        true_labels = dict(zip(out_of_fold.examples, self.tuning_labels, strict=True))

        def score_example(model: StyledBooster, example: TrainingExample) -> Tensor:
            return _compute_confusion_matrix(
                model, self.images[example]._replace(labels=true_labels[example])
            )

        return torch.stack(out_of_fold.map_examples(score_example, "Trying styles")).numpy()

    def add_flipped_examples_if_valid(self) -> None:
        """Add mirrored training images to all later training, if mirroring leaves their labels valid."""
        training = self.training
        word_images = training.map_examples(
            lambda example: self.encoders[example].encode_example(example.flip_axes(HORIZONTAL_FLIP_AXES)),
            "Mirroring",
        )
        mirrored_images = dict(zip(training, word_images, strict=True))
        model = self.train_model(
            StyleHyperparameters(), training, min(self.rounds, MAX_MIRROR_TRIAL_ROUNDS), short_trial=True
        )

        def compute_error_rates(images: Mapping[TrainingExample, WordImage]) -> Tensor:
            matrix = torch.stack(
                training.map_examples(
                    lambda example: _compute_confusion_matrix(model, images[example]), "Scoring"
                )
            ).sum(0)
            return (matrix / matrix.sum(1, keepdim=True)).fill_diagonal_(0)

        # Mirroring swaps the predictions of two classes that differ only in being left or right.
        error_increase = compute_error_rates(mirrored_images) - compute_error_rates(self.images)
        if not (torch.minimum(error_increase, error_increase.T) > MIRROR_CONFUSION_THRESHOLD).any():
            self.mirrored_images = mirrored_images

    def _train_models(
        self,
        hyperparameters: StyleHyperparameters,
        jobs: Sequence[tuple[ExampleSet, int]],
        short_trial: bool = False,
    ) -> list[StyledBooster]:
        """Train one model for each (examples, rounds) pair in `jobs`.

        One round is too short to saturate the cores, so the models train concurrently if all fit in memory.
        """
        training, images = self.training, [*self.images.values(), *self.mirrored_images.values()]
        cell_count = len(self.folds) * sum(image.labels.numel() for image in images)
        must_run_serially = training.device.type != "cpu" or training.ranks.world_size > 1
        if must_run_serially or cell_count > compute_max_cells(
            training.memory_limit_bytes, training.num_classes
        ):
            return [self.train_model(hyperparameters, *job, short_trial) for job in jobs]
        return map_in_threads(lambda job: self.train_model(hyperparameters, *job, short_trial), jobs)

    def _get_learnable_labels(self, fold: Fold) -> list[Tensor]:
        """Return the held-out labels of `fold`, with classes absent from its training data set unlabelled."""
        absent_classes = (fold.training.class_pixel_counts.sum(0) == 0).nonzero().to(fold.training.device)
        label_maps = (
            self.images[example].labels for example in fold.held_out if example in self.tuning_examples
        )
        return [
            labels.masked_fill(torch.isin(labels, absent_classes.byte()), UNLABELLED) for labels in label_maps
        ]


def _compute_confusion_matrix(model: StyledBooster, image: WordImage) -> Tensor:
    scores = model([image])[0].blend_scores() + (0 if image.initial_logits is None else image.initial_logits)
    return confusion(image.labels, scores.max(0).indices, len(scores))
