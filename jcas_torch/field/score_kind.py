"""Detection of probabilities that are passed to a field fitted on logits, and of the reverse."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import islice

from torch import Tensor

from jcas_torch.errors import InputError

SAMPLE_IMAGE_COUNT = 4
"""The number of training images that determine the kind. Their scores may be computed on each read."""

OVERSHOOT_FRACTION = 0.1
"""Scores that leave [0, 1] by less than this fraction of their range may be resampled probabilities."""


class ScoreKind(IntEnum):
    """The kind of a network's output. A `state_dict` stores these values."""

    UNKNOWN = 0
    LOGITS = 1
    PROBABILITIES = 2


def infer_score_kind(scores: Tensor) -> ScoreKind:
    """Infer the kind of one image's `scores` from their range. Invalid or constant scores have no kind."""
    if not isinstance(scores, Tensor) or not scores.numel():
        return ScoreKind.UNKNOWN
    low, high = (bound.item() for bound in scores.detach().float().aminmax())
    if not low < high:
        return ScoreKind.UNKNOWN
    if (overshoot := max(-low, high - 1)) <= 0:
        return ScoreKind.PROBABILITIES
    return ScoreKind.LOGITS if overshoot >= OVERSHOOT_FRACTION * (high - low) else ScoreKind.UNKNOWN


def infer_common_kind(batch: Iterable[Tensor]) -> ScoreKind:
    """Return the kind on which the first images' scores in `batch` agree, or `UNKNOWN`."""
    known_kinds = set(map(infer_score_kind, islice(batch, SAMPLE_IMAGE_COUNT))) - {ScoreKind.UNKNOWN}
    return known_kinds.pop() if len(known_kinds) == 1 else ScoreKind.UNKNOWN


def check_score_kind(scores: Tensor, expected_kind: ScoreKind) -> None:
    """Raise `InputError` if one image's `scores` are of the other kind than `expected_kind`."""
    if not expected_kind or infer_score_kind(scores) in (expected_kind, ScoreKind.UNKNOWN):
        return
    raise InputError(
        "logits: all values are in [0, 1], like probabilities, but the field was fitted on logits; "
        "pass the network's output before its sigmoid or softmax"
        if expected_kind == ScoreKind.LOGITS
        else "logits: some values are far outside [0, 1], but the field was fitted on probabilities; "
        "pass probabilities, or fit the field again on logits"
    )
