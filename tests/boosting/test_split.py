from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jcas_torch.boosting import split as split_module
from jcas_torch.boosting.kernels import cpu, reference
from jcas_torch.boosting.kernels.backend import BIN_COUNT, LANE_COUNT
from jcas_torch.boosting.split import find_best_split

SAMPLE_COUNT = 120


class RoundProblem:
    """One round's weighted least-squares problem, solved without histograms or closed-form outputs."""

    def __init__(self, seed, num_classes, style_count, bin_count=BIN_COUNT):
        generator = torch.Generator().manual_seed(seed)
        self.bins = torch.randint(bin_count, (1, SAMPLE_COUNT, LANE_COUNT), generator=generator).byte()
        labels = torch.randint(num_classes, (SAMPLE_COUNT,), generator=generator)
        self.z = 2 * torch.eye(num_classes).double()[:, labels] - 1
        self.w = torch.rand(num_classes, SAMPLE_COUNT, generator=generator).double() + 0.05
        self.group_styles = (3 * torch.randn(4, style_count, generator=generator).double()).softmax(1)
        self.p = self.group_styles.repeat_interleave(SAMPLE_COUNT // 4, 0)

    def compute_histograms(self):
        values, group_bounds = torch.cat([self.w * self.z, self.w]), torch.arange(5) * (SAMPLE_COUNT // 4)
        return reference.compute_histograms(self.bins, values, group_bounds)

    def search_split(self, exact=True):
        return find_best_split(self.compute_histograms(), self.group_styles, 1e-12, exact)

    def compute_outputs(self, split):
        above_threshold = self.bins[0, :, split.feature][:, 0] > split.threshold_index
        return (split.base[:, None] + split.rise[:, None] * above_threshold) * (self.p @ split.styles)

    def compute_cost(self, outputs):
        return (self.w * (self.z - outputs).square()).sum().item()

    def solve_least_squares(self, feature, threshold_index, class_subset, style_subset):
        """Return the outputs for the least-squares optimal a, b and κ."""
        shared = (
            torch.tensor([k in class_subset for k in range(len(self.z))]).double()[:, None].expand_as(self.z)
        )
        constants = [(1 - shared) * row[:, None] for row in torch.eye(len(self.z))]
        design = torch.stack([shared * (self.bins[0, :, feature] > threshold_index), shared, *constants], -1)
        design = (design * self.p[:, sorted(style_subset)].sum(1)[:, None]).flatten(0, 1)
        sqrt_weights = self.w.sqrt().flatten()[:, None]
        solution = torch.linalg.lstsq(
            sqrt_weights * design, sqrt_weights * self.z.view(-1, 1), driver="gelsd"
        ).solution
        return (design @ solution).view_as(self.z)

    def compute_greedy_cost(self, feature, threshold_index):
        """Return the lowest cost of the paper's Algorithm 1 for `feature` at `threshold_index`."""

        def search_classes(style_subset):
            all_indices = set(range(len(self.z)))
            return minimise_cost_greedily(
                set(),
                torch.inf,
                lambda subset: [subset | {k} for k in all_indices - subset],
                lambda class_subset: self.compute_cost(
                    self.solve_least_squares(feature, threshold_index, class_subset, style_subset)
                ),
            )

        all_indices = set(range(self.p.shape[1]))
        return minimise_cost_greedily(
            all_indices,
            search_classes(all_indices),
            lambda subset: [subset - {c} for c in subset if len(subset) > 1],
            search_classes,
        )


def minimise_cost_greedily(subset, cost, list_neighbours, compute_cost):
    while (candidates := [(compute_cost(n), n) for n in list_neighbours(subset)]) and min(candidates)[
        0
    ] < cost:
        cost, subset = min(candidates)
    return cost


@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 4))
def test_closed_form_outputs_match_least_squares(seed, classes, styles):
    problem = RoundProblem(seed, classes, styles)
    split = problem.search_split()
    shared = split.rise.nonzero()[:, 0].tolist(), split.styles.nonzero()[:, 0].tolist()
    expected = problem.solve_least_squares(split.feature.item(), split.threshold_index.item(), *shared)
    torch.testing.assert_close(problem.compute_outputs(split), expected, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize(("num_classes", "style_count"), [(2, 1), (4, 1), (3, 2), (3, 4)])
def test_search_matches_paper_algorithm(num_classes, style_count):
    problem = RoundProblem(num_classes + style_count, num_classes, style_count, bin_count=4)
    expected = min(problem.compute_greedy_cost(*choice) for choice in product(range(LANE_COUNT), range(3)))
    assert problem.compute_cost(problem.compute_outputs(problem.search_split())) == pytest.approx(expected)


def test_exact_search_finds_learners_outside_shortlist():
    miss_count = 0
    for seed in range(8):
        problem = RoundProblem(seed, num_classes=11, style_count=4)
        # A single feature has fewer than `SHORTLIST_SIZE` thresholds, so its search is exact.
        feature_splits = [
            find_best_split(single_feature, problem.group_styles, 1e-12)
            for single_feature in problem.compute_histograms().split(1, -1)
        ]
        feature_splits = [
            single_feature._replace(feature=torch.tensor([feature]))
            for feature, single_feature in enumerate(feature_splits)
        ]
        min_cost = min(
            problem.compute_cost(problem.compute_outputs(single_feature)) for single_feature in feature_splits
        )
        assert problem.compute_cost(problem.compute_outputs(problem.search_split())) == pytest.approx(
            min_cost, rel=1e-9
        )
        miss_count += (
            problem.compute_cost(problem.compute_outputs(problem.search_split(exact=False))) > min_cost + 1e-6
        )
    assert miss_count


@given(st.integers(0, 999), st.integers(2, 11), st.integers(1, 4), st.booleans())
def test_cpu_kernel_matches_torch(seed, classes, styles, exact):
    problem = RoundProblem(seed, classes, styles)
    inputs = problem.compute_histograms().float(), problem.group_styles.float(), 0.1, exact
    torch.testing.assert_close(find_best_split(*inputs, cpu.select_learner), find_best_split(*inputs))


@pytest.mark.parametrize("seed", range(4))
def test_early_stopping_preserves_result(seed, monkeypatch):
    problem = RoundProblem(seed, 5, 4)
    early_stopped = problem.search_split()
    monkeypatch.setattr(split_module, "_can_stop_search", lambda flags: False)
    torch.testing.assert_close(problem.search_split(), early_stopped)
