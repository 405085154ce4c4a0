import numpy as np

from jcas_torch.field.learning.training import select_strengths
from jcas_torch.metrics import compute_gain_lower_bound


def make_confusions(error_counts):
    """Return one confusion matrix per entry of `error_counts`, with that many errors per 100-pixel class."""
    return np.array(
        [
            [[100 - error_count, error_count], [error_count, 100 - error_count]]
            for error_count in error_counts
        ],
        float,
    )


def test_gain_lower_bound_is_positive_only_for_consistent_gain():
    baseline = make_confusions([20] * 6)
    assert compute_gain_lower_bound(make_confusions([19] * 6), baseline) > 0
    assert compute_gain_lower_bound(make_confusions([0, 23, 23, 23, 23, 22]), baseline) < 0


INITIAL_STRENGTHS = {"pairwise": 1.0, "label_costs": 1.0, "words": 1.0}
KIND_GROUPS = [[kind] for kind in INITIAL_STRENGTHS]


def compute_consistent_confusions(strengths):
    return make_confusions(
        [5 + abs(strengths["pairwise"] - 4) + abs(strengths["label_costs"] - 0.25) + strengths["words"]] * 3
    )


def test_search_finds_optimal_strength_per_kind():
    strengths, confusions = select_strengths(INITIAL_STRENGTHS, KIND_GROUPS, compute_consistent_confusions)
    assert strengths == {"pairwise": 4, "label_costs": 0.25, "words": 0}
    assert (confusions == make_confusions([5] * 3)).all()


def test_max_strength_of_one_allows_only_decreases():
    assert select_strengths(
        INITIAL_STRENGTHS, KIND_GROUPS, compute_consistent_confusions, max_strength=1
    ).strengths == {"pairwise": 1, "label_costs": 0.25, "words": 0}


def test_min_gain_rejects_small_consistent_gains():
    strengths, _ = select_strengths(INITIAL_STRENGTHS, KIND_GROUPS, compute_consistent_confusions, min_gain=1)
    assert strengths == {"pairwise": 4, "label_costs": 1, "words": 0}


def test_initial_strengths_are_retained_if_only_one_image_improves():
    assert (
        select_strengths(
            INITIAL_STRENGTHS,
            KIND_GROUPS,
            lambda strengths: make_confusions(
                [10 + 4 * strengths["pairwise"], 20, 20, 21 - strengths["pairwise"]]
            ),
        ).strengths
        == INITIAL_STRENGTHS
    )
