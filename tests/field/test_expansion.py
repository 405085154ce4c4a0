import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcas_torch import InputError
from jcas_torch.field.solver.expansion import ExpansionState, minimise_energy, run_expansion_sweeps
from tests.field.builders import enumerate_labellings, make_random_energy, to_dense


@st.composite
def draw_energy_and_labels(draw, label_count_range=(2, 4)):
    """Draw an energy, and a labelling at which it is finite."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    energy = make_random_energy(
        rng, draw(st.integers(1, 7)), draw(st.integers(*label_count_range)), draw(st.integers(0, 3))
    )
    initial_labels = np.where(np.isinf(energy.unary), -1, rng.random(energy.unary.shape)).argmax(0)
    return energy, initial_labels.astype(np.uint8)


def apply_expansion(energy, labels, alpha):
    state = ExpansionState.from_labels(energy, labels)
    run_expansion_sweeps(energy, state, np.array([alpha]), 1)
    for actual, expected in zip(state, ExpansionState.from_labels(energy, state.labels), strict=True):
        assert (actual == expected).all(), "the work buffers must be reset after a move"
    return state.labels


def compute_best_move_energy(energy, labels, alpha):
    return min(
        energy.compute_value(np.where(y, alpha, labels).astype(np.uint8))
        for y in enumerate_labellings(len(labels), 2)
    )


@given(draw_energy_and_labels())
@settings(derandomize=True, deadline=None)
def test_energy_value_matches_formula(energy_and_labels):
    energy, x = energy_and_labels
    affinity = to_dense(energy.neighbours, len(x))
    mass = to_dense(energy.members, len(energy.knot_offsets) - 1)
    total = sum(energy.unary[x[i], i] for i in range(len(x)))
    for i, j in zip(*np.triu_indices(len(x)), strict=True):
        total += affinity[i, j] * (x[i] != x[j])
    for group in range(mass.shape[1]):
        for k in range(energy.knot_offsets[group], energy.knot_offsets[group + 1]):
            for label, slope in enumerate(energy.slopes[k]):
                total += slope * min(mass[x == label, group].sum(), energy.knots[k])
    assert energy.compute_value(x) == pytest.approx(total)


@given(draw_energy_and_labels())
@settings(derandomize=True, deadline=None, max_examples=300)
def test_move_is_optimal_and_never_increases_energy(energy_and_labels):
    energy, labels = energy_and_labels
    for alpha in range(len(energy.unary)):
        new_labels = apply_expansion(energy, labels, alpha)
        assert energy.compute_value(new_labels) == pytest.approx(
            compute_best_move_energy(energy, labels, alpha)
        )
        assert energy.compute_value(new_labels) < energy.compute_value(labels) or (new_labels == labels).all()
        labels = new_labels


@given(draw_energy_and_labels())
@settings(derandomize=True, deadline=None)
def test_result_is_local_minimum_under_expansion(energy_and_labels):
    energy, _ = energy_and_labels
    labels = minimise_energy(energy)
    for alpha in range(len(energy.unary)):
        assert compute_best_move_energy(energy, labels, alpha) == pytest.approx(energy.compute_value(labels))


@given(draw_energy_and_labels(label_count_range=(2, 2)))
@settings(derandomize=True, deadline=None)
def test_two_labels_are_solved_exactly(energy_and_labels):
    energy, initial_labels = energy_and_labels
    assert energy.compute_value(minimise_energy(energy)) == pytest.approx(
        min(map(energy.compute_value, enumerate_labellings(len(initial_labels), 2)))
    )


@pytest.mark.parametrize(("name", "value"), [("slopes", -1), ("slopes", np.nan), ("unary", np.nan)])
def test_negative_or_nan_terms_are_rejected(name, value):
    energy = make_random_energy(np.random.default_rng(0), 5, 3, 4)
    getattr(energy, name).flat[0] = value
    with pytest.raises(InputError, match="NaN"):
        minimise_energy(energy)
