"""The report's axes, confusion matrix and image sampling."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jcas_torch.reporting.html_report import MAX_MATRIX_CLASSES, ChartAxis, ConfusionTable
from jcas_torch.reporting.sampling import order_extremes_first, shuffle_by_style, take_items


@given(st.integers(0, 50_000), st.integers(0, 50_000))
def test_axis_covers_range_with_two_to_seven_ticks(start, length):
    axis = ChartAxis.from_range(low := start / 10, high := (start + length) / 10)
    assert 0 <= axis.to_percent(low) <= axis.to_percent(high) <= 100
    assert 2 <= len(axis.ticks) <= 7


def test_ticks_are_round_integers():
    assert ChartAxis.from_range(0, 1900).ticks == [0, 500, 1000, 1500, 2000]
    assert ChartAxis.from_range(100, 100).ticks == [99, 100]


def test_confusion_table_has_true_class_rows_and_predicted_class_columns():
    matrix = ConfusionTable.from_counts(
        torch.tensor([[6, 0, 1, 3], [0, 0, 0, 0], [0, 0, 5, 0], [0, 0, 0, 0]])
    )
    assert matrix == ([0, 2, 3], {0: [60, 10, 30], 2: [0, 100, 0]}, 0, [(0, 3, 75), (0, 2, 25)])


def test_confusion_table_truncates_to_classes_with_most_errors(generator):
    counts = torch.randint(3, (200, 200), generator=generator)
    counts[199, 150] = 1000
    matrix = ConfusionTable.from_counts(counts)
    assert len(matrix.labels) == MAX_MATRIX_CLASSES == 200 - matrix.omitted_count
    assert {150, 199} <= set(matrix.labels)
    assert [sum(row) for row in matrix.rows.values()] == pytest.approx([100] * MAX_MATRIX_CLASSES)
    assert matrix.top_errors[0][:2] == (199, 150)


@given(st.lists(st.integers(0, 99), min_size=1, unique=True))
def test_order_is_permutation_with_extremes_first(ranked):
    order = order_extremes_first(ranked, 3)
    assert sorted(order) == sorted(ranked)
    assert set(order[:6]) == {*ranked[:3], *ranked[-3:]}
    assert set(order[:2]) == {ranked[0], ranked[-1]}


def test_rare_style_is_sampled_in_first_cycle():
    assert 50 in shuffle_by_style(["common"] * 50 + ["rare"])[:2]


@pytest.mark.parametrize(("cost", "expected_count"), [(30, 3), (50, 2), (500, 2)])
def test_budget_consumes_only_yielded_items(cost, expected_count):
    items = iter([SimpleNamespace(cost=cost)] * 10)
    assert len(take_items(items, 100, min_count=2)) == expected_count == 10 - len(list(items))
