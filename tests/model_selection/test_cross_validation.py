from itertools import chain

import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.features.examples import group_items
from jcas_torch.model_selection.cross_validation import assign_folds, cross_validate, split_folds
from tests.scenes import make_examples, make_labelled_images
from tests.unary.toy import MeanColourUnary


def get_image_indices(examples):
    return sorted(example.image_index for example in examples)


def test_folds_are_balanced_and_stratified_by_class(generator):
    masks = torch.zeros(11, 1, 4, dtype=torch.long)
    masks[[0, 2], 0, 1], masks[[4, 6], 0, 2], masks[[2, 7, 9], 0, 3] = 1, 2, 3
    examples = make_examples([(mask[None].float(), mask) for mask in masks], num_classes=4)
    for _ in range(10):
        folds = split_folds(examples, 2, generator)
        assert sorted(len(fold.held_out) for fold in folds) == [5, 6]
        assert all(fold.held_out.class_pixel_counts.any(0).all() for fold in folds)


def test_groups_of_indices_stay_in_one_fold_and_rare_class_is_in_both(generator):
    groups = group_items(dict(enumerate([1, None, 1, None, 3, 3, None, None])))
    assert groups == [[0, 2], [1], [3], [4, 5], [6], [7]]
    class_areas = torch.tensor([[9.0, index in (1, 3)] for index in range(8)])
    folds = assign_folds(groups, [class_areas[group] for group in groups], 2, generator)
    assert sorted(folds) == list(range(8))
    assert all(len({folds[index] for index in group}) == 1 for group in groups)
    assert folds[1] != folds[3]


@pytest.mark.parametrize("fold_count", [2, 3, 9])
def test_labelled_images_are_held_out_once_and_validation_is_never_trained_on(generator, fold_count):
    data = make_labelled_images(range(8))
    data[1][1].fill_(UNLABELLED)
    folds = split_folds(make_examples(data[:5], validation=data[5:]), fold_count, generator)
    assert len(folds) == min(fold_count, 4)
    assert get_image_indices(chain(*(fold.held_out for fold in folds))) == [0, 2, 3, 4, 5, 6, 7]
    for training, held_out in folds:
        assert get_image_indices([*training, *held_out.training]) == [0, 2, 3, 4]


def test_single_fold_holds_out_only_validation_images(generator):
    ((training, held_out),) = split_folds(
        make_examples(make_labelled_images(range(3)), validation=make_labelled_images([3])), 1, generator
    )
    assert (get_image_indices(training), get_image_indices(held_out)) == ([0, 1, 2], [3])


def test_each_image_is_scored_by_its_out_of_fold_model(generator):
    def fit_fold(training):
        unary = MeanColourUnary()
        unary.fit(training, generator)
        return unary

    held_out = cross_validate(
        fit_fold, split_folds(make_examples(make_labelled_images(range(6))), 3, generator)
    )
    assert held_out.is_out_of_sample
    assert get_image_indices(held_out.examples) == list(range(6))
    assert len(set(held_out.models.values())) == 3
    assert all(
        len(unary.training_indices) == 4 and example.image_index not in unary.training_indices
        for example, unary in held_out.models.items()
    )
    accuracies = held_out.map_examples(
        lambda unary, example: (unary(example.features).argmax(0) == example.mask).float().mean(), ""
    )
    assert min(accuracies) > 0.95


def test_final_model_uses_all_training_images_and_folds_start_unfitted(generator):
    unary = MeanColourUnary()
    held_out = unary.fit_with_cross_validation(
        make_examples(make_labelled_images(range(4)), validation=make_labelled_images([4])), generator
    )
    assert unary.training_indices == [0, 1, 2, 3]
    assert get_image_indices(held_out.examples) == [0, 1, 2, 3, 4]
    assert all(
        len(fold.training_indices) == 2 and example.image_index not in fold.training_indices
        for example, fold in held_out.models.items()
    )


@pytest.mark.parametrize(("validation", "is_out_of_sample"), [([], False), ([1], True)])
def test_single_image_reuses_final_model_as_fold_model(generator, validation, is_out_of_sample):
    unary = MeanColourUnary()
    held_out = unary.fit_with_cross_validation(
        make_examples(make_labelled_images([0]), validation=make_labelled_images(validation)), generator
    )
    assert list(held_out.models.values()) == [unary]
    assert held_out.is_out_of_sample == is_out_of_sample
