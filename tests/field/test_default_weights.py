"""Default weights, for a field with too few labels to learn from."""

import pytest
import torch
from torch.nn import functional as F

from jcas_torch import UNLABELLED, RandomField
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.field.learning import training
from jcas_torch.field.learning.subgradient import Subgradient
from jcas_torch.field.learning.training_graphs import TrainingImage
from jcas_torch.field.settings import FieldSettings
from tests.field.builders import compute_miou, make_box_scenes

IMAGE_SIZE = 96


def make_logits(labels, margin=1.0):
    return margin * F.one_hot(labels, 3).movedim(-1, 1).float()


@torch.no_grad()
def fit_without_groups(field, images, logits, masks, from_folds=False):
    """Fit `field` on distinct images. `RandomField.fit` would group simple scenes as near-duplicates."""
    training_images = [
        TrainingImage(ImageFeatures(image), lambda _, bound=image_logits: bound, mask.byte())
        for image, image_logits, mask in zip(images, logits, masks, strict=True)
    ]
    field.fit_features(training_images, seed=0, from_folds=from_folds)
    return field


@pytest.mark.parametrize("by_width", [True, False])
def test_scribble_fit_denoises_wide_class_and_preserves_thin_class(by_width):
    masks = torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.long)
    masks[..., 48:] = 1
    masks[:, 4:44:8, 4:40] = 2
    predictions, scribbles = masks.clone(), torch.full_like(masks, UNLABELLED)
    predictions[:, 60:64, 70:74] = 0
    # The logits are correct on two thirds of this scribble, so they are calibrated as uncertain.
    scribbles[:, 80, 42:54] = masks[:, 80, 42:54]
    scribbles[:, 80, 48:52] = 0
    images = torch.full((1, 1, IMAGE_SIZE, IMAGE_SIZE), 0.5)
    settings = FieldSettings(by_width=by_width)
    field = RandomField(3, settings).fit(images, make_logits(predictions), scribbles)
    labels = field(images, make_logits(predictions))
    assert (labels[:, 60:64, 70:74] == 1).all()
    assert (labels[masks == 2] == 2).all()
    scales = field.builder.prices
    assert scales[2] < min(0.2, scales[1] / 10) if by_width else not len(scales)


@pytest.mark.parametrize(
    ("image_count", "labelled_row_count", "expected_weight"), [(7, 24, 1.5), (8, 24, 3), (7, 1, 3)]
)
def test_default_smoothing_is_scaled_only_for_few_masks(image_count, labelled_row_count, expected_weight):
    masks = torch.zeros(image_count, 24, 24, dtype=torch.long)
    masks[..., 12:] = 1
    images, logits = masks[:, None].float(), make_logits(masks)
    masks[:, labelled_row_count:] = UNLABELLED
    field = RandomField(3, FieldSettings(few_mask_smoothing=0.5, top_down=None))
    assert fit_without_groups(field, images, logits, masks).model.full[2] == expected_weight


def test_void_outline_bounds_thin_class():
    masks = torch.zeros(1, IMAGE_SIZE, IMAGE_SIZE, dtype=torch.long)
    masks[:, 4:92:8] = 1
    logits, images = make_logits(masks), torch.full((1, 1, IMAGE_SIZE, IMAGE_SIZE), 0.5)
    outlined_masks = masks.clone()
    outlined_masks[:, 3:91:8] = outlined_masks[:, 5:93:8] = UNLABELLED
    scale, outlined_scale = (
        RandomField(3).fit(images, logits, labels).builder.prices[1] for labels in (masks, outlined_masks)
    )
    assert outlined_scale == scale < 0.1


def test_undetected_class_does_not_inflate_temperature():
    images, logits, masks = make_box_scenes(6, seed=0)
    biased_logits = logits.clone()
    biased_logits[:3, 1:] -= 8
    baseline_temperature, biased_temperature = (
        RandomField(3).fit(images, input_logits, masks).builder.temperature
        for input_logits in (logits, biased_logits)
    )
    assert biased_temperature < 1.5 * baseline_temperature


def test_class_bias_of_small_folds_is_not_corrected():
    images, logits, masks = make_box_scenes(6, seed=0)
    logits[:, 0] += 2
    direct_field = fit_without_groups(RandomField(3), images, logits, masks)
    fold_field = fit_without_groups(RandomField(3), images, logits, masks, from_folds=True)
    assert fold_field.strengths["areas"] <= 1
    assert not fold_field.strengths["words"]
    assert direct_field.strengths["areas"] > 1 or direct_field.strengths["words"]


def test_only_top_down_default_is_area_cost_of_common_class():
    field = RandomField(3).fit(*make_box_scenes(3, seed=0))
    blocks = {
        potential.name: field.model.full[block]
        for potential, block in field.model.get_potentials().iter_blocks()
    }
    assert not blocks["label_costs"].any()
    assert blocks["areas"].argmax() == 0
    assert not blocks["words"].any()


def test_learnt_weights_outperform_defaults_with_enough_images():
    def make_ambiguous_scenes(count, seed):
        """Return scenes whose two box classes have equal logits but different colours."""
        images, logits, masks = make_box_scenes(count, seed, size=(24, 32), noise=0.5)
        logits[:, 1:] = logits[:, 1:].amax(1, keepdim=True)
        return images, logits, masks

    images, logits, masks = make_ambiguous_scenes(6, seed=1)
    counts = training.MIN_LEARNER_GROUPS - 1, training.MIN_RELIABLE_GROUPS - 1, training.MIN_RELIABLE_GROUPS
    settings = FieldSettings(words=4, learner=Subgradient(passes=16))
    fields = (
        fit_without_groups(RandomField(3, settings), *make_ambiguous_scenes(count, seed=0))
        for count in counts
    )
    default_miou, *learnt_mious = (compute_miou(masks, field(images, logits)) for field in fields)
    assert min(learnt_mious) > default_miou + 15


def test_weights_are_independent_of_thread_count():
    settings = FieldSettings(validate_strengths=False, top_down=None, learner=Subgradient(passes=25))
    original_thread_count, weights = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            weights.append(RandomField(3, settings).fit(*make_box_scenes(4, 0, (24, 32))).model.full)
    finally:
        torch.set_num_threads(original_thread_count)
    assert weights[0].equal(weights[1])
    assert weights[0][1:].any()


def test_area_costs_are_disabled_with_smoothing():
    masks = (torch.rand(2, 48, 64, generator=torch.Generator().manual_seed(0)) < 0.2).long()
    images, settings = torch.full((2, 1, 48, 64), 0.5), FieldSettings(margin=None, by_width=False)
    logits = make_logits(masks)
    logits[:, :, :8] = logits[:, :, :8].flip(-1)  # Errors keep the calibrated margins small.
    field = fit_without_groups(RandomField(3, settings), images, logits, masks, from_folds=True)
    assert field.strengths["pairwise"] == field.strengths["areas"] == 0
