"""Logits and probabilities must not be exchanged between `fit` and prediction."""

import pytest
import torch

from jcas_torch import InputError, RandomField
from tests.field.builders import compute_miou, make_box_scenes

IMAGES, LOGITS, MASKS = make_box_scenes(2, seed=0, num_classes=2, noise=1)
OUTPUTS = {
    "softmax": (LOGITS, LOGITS.softmax(1)),
    "sigmoid": (LOGITS, LOGITS.sigmoid()),
    "one channel": (LOGITS.diff(dim=1), LOGITS.diff(dim=1).sigmoid()),
    "small logits": (LOGITS / 64, LOGITS.softmax(1)),
    "log-probabilities": (LOGITS.log_softmax(1), LOGITS.softmax(1)),
}


@pytest.mark.parametrize(("logits", "probabilities"), OUTPUTS.values(), ids=OUTPUTS)
def test_field_accepts_only_the_kind_that_it_was_fitted_on(logits, probabilities):
    cases = (logits, probabilities, "fitted on logits"), (probabilities, logits, "fitted on probabilities")
    for expected_scores, other_scores, message in cases:
        field = RandomField(2)
        field.load_state_dict(RandomField(2).fit(IMAGES, expected_scores, MASKS).state_dict())
        assert compute_miou(MASKS, field(IMAGES, expected_scores), 2) > 95
        with pytest.raises(InputError, match=message):
            field(IMAGES, other_scores)
        with pytest.raises(InputError, match=message):
            field.hinge_loss(IMAGES, other_scores, MASKS)


def test_constant_logits_are_not_mistaken_for_probabilities():
    labels = RandomField(2).fit(IMAGES, LOGITS, MASKS)(IMAGES, torch.zeros_like(LOGITS))
    assert labels.shape == MASKS.shape
