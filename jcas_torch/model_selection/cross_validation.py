"""Cross-validation folds and out-of-fold models."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from jcas_torch.features.examples import ExampleSet, TrainingExample


class Fold(NamedTuple):
    training: ExampleSet
    held_out: ExampleSet


@dataclass(frozen=True)
class OutOfFoldModels[M: nn.Module]:
    """Labelled examples, each mapped to the model of the fold that held it out."""

    examples: ExampleSet
    models: Mapping[TrainingExample, M]
    is_out_of_sample: bool
    """False if there were too few images to hold any out, so that the model was trained on `examples`."""

    def select_examples(self, selected: Container[TrainingExample]) -> "OutOfFoldModels[M]":
        return replace(
            self,
            examples=self.examples.make_subset(example for example in self.examples if example in selected),
        )

    def find_learnable_classes(self, training: ExampleSet) -> dict[TrainingExample, Tensor]:
        """Return, for each example, a boolean mask of the classes in its model's training data."""

        @cache
        def find_trained_classes(model: nn.Module) -> Tensor:
            fold_training = (
                example
                for example in training
                if not self.is_out_of_sample or self.models.get(example) is not model
            )
            return training.make_subset(fold_training).class_pixel_counts.any(0)

        return {example: find_trained_classes(model) for example, model in self.models.items()}

    def map_examples[R](self, function: Callable[[M, TrainingExample], R], title: str) -> list[R]:
        return self.examples.map_examples(lambda example: function(self.models[example], example), title)


def cross_validate[M: nn.Module](
    fit: Callable[[ExampleSet], M], folds: Sequence[Fold], final: M | None = None
) -> OutOfFoldModels[M]:
    """Fit one model per fold. A single fold trains on all training images, so it reuses `final` if given."""
    return assign_fold_models(
        [fit(fold_training) if final is None or len(folds) > 1 else final for fold_training, _ in folds],
        folds,
    )


def assign_fold_models[M: nn.Module](models: Sequence[M], folds: Sequence[Fold]) -> OutOfFoldModels[M]:
    """Synchronise each fold's model across ranks, and map the fold's held-out examples to it."""
    model_by_example: dict[TrainingExample, M] = {}
    for model, (_, held_out) in zip(models, folds, strict=True):
        held_out.ranks.broadcast_state(model)
        model_by_example |= dict.fromkeys(held_out, model)
    fold_training, held_out = folds[0]
    return OutOfFoldModels(
        held_out.make_subset(model_by_example), model_by_example, set(fold_training).isdisjoint(held_out)
    )


def split_folds(examples: ExampleSet, fold_count: int, generator: torch.Generator) -> list[Fold]:
    """Split `examples` into class-stratified folds that hold out each labelled example once.

    Near-duplicates are held out together. If `fold_count` is 1 or there are too few images, a single fold
    holds out the validation examples that duplicate no training example or, if there are none, its own
    training examples.
    """
    examples = examples.labelled
    training, groups = examples.training, examples.get_groups()
    validation_groups = [group for group in groups if all(example.is_validation for example in group)]
    training_groups = [group for group in groups if not all(example.is_validation for example in group)]
    group_areas = [examples.make_subset(group).training.class_pixel_counts for group in training_groups]
    has_class = torch.stack([counts.any(0) for counts in group_areas])
    # Cross-validation requires at least two classes that each occur in at least two groups.
    if fold_count == 1 or (has_class.sum(0) > 1).sum() < 2:
        return [Fold(training, examples.make_subset(list(chain(*validation_groups)) or training))]
    fold_count = min(fold_count, len(training_groups))
    fold_by_example = assign_folds(training_groups, group_areas, fold_count, generator)
    for index, group in enumerate(validation_groups):
        fold_by_example |= dict.fromkeys(group, index % fold_count)
    return [
        Fold(
            examples.make_subset(example for example in training if fold_by_example[example] != fold),
            examples.make_subset(example for example in examples if fold_by_example[example] == fold),
        )
        for fold in range(fold_count)
    ]


def assign_folds[T](
    groups: Sequence[Sequence[T]], group_areas: Sequence[Tensor], fold_count: int, generator: torch.Generator
) -> dict[T, int]:
    """Map each item of `groups` to a fold index, so that the folds have similar sizes and classes.

    A group stays in one fold. `group_areas` has each group's images×classes pixel counts.
    """
    image_counts = torch.stack([(counts > 0).sum(0) for counts in group_areas])
    pixel_counts = torch.stack([counts.sum(0) for counts in group_areas])
    image_fractions = image_counts / image_counts.sum(0).clamp(min=1)
    # Sort groups by their largest fraction of a class's images, then of its pixels; break ties at random.
    # The folds are then invariant to the file order and to replicating every file.
    priorities = [
        fractions.amax(1).tolist()
        for fractions in (image_fractions, pixel_counts / pixel_counts.sum(0).clamp(min=1))
    ]
    order = torch.randperm(len(group_areas), generator=generator).tolist()
    order.sort(key=lambda group: (priorities[0][group], priorities[1][group]), reverse=True)
    fold_by_item: dict[T, int] = {}
    fold_fractions = torch.zeros(fold_count, image_counts.shape[1])
    fold_sizes = torch.zeros(fold_count)
    for group in order:
        # Only the smallest folds are eligible.
        fold = int(
            (fold_fractions @ image_fractions[group])
            .masked_fill(fold_sizes > fold_sizes.min(), torch.inf)
            .argmin()
        )
        fold_by_item |= dict.fromkeys(groups[group], fold)
        fold_fractions[fold] += image_fractions[group]
        fold_sizes[fold] += len(group_areas[group])
    return fold_by_item
