import numpy as np
import torch
from sklearn.svm import SVC

from jcas_torch.field.potentials.top_down import compute_intersection_kernel, fit_one_vs_rest


def test_chunked_kernel_equals_sum_of_minima():
    left, right = torch.randint(9, (2, 7, 3), generator=torch.Generator().manual_seed(0))
    expected = [[sum(map(min, a, b)) for b in right] for a in left]
    assert compute_intersection_kernel(left, right, max_chunk_elements=50).tolist() == expected


def test_kernel_stays_on_input_device():
    histograms = torch.empty(7, 3, device="meta")
    assert compute_intersection_kernel(histograms, histograms).is_meta


def test_non_negative_costs_preserve_svm_decisions():
    rng = np.random.default_rng(0)
    classes = np.arange(60) % 3
    histograms = torch.from_numpy(rng.poisson(1 + 9 * np.eye(3, 5)[classes])).float()
    training_kernel, test_kernel = compute_intersection_kernel(histograms, histograms[:30]).split(30)
    svms = (
        SVC(kernel="precomputed", class_weight="balanced").fit(training_kernel, classes[:30] == label)
        for label in range(3)
    )
    # The absent class 3 has a constant decision value.
    decisions = np.column_stack([*(svm.decision_function(test_kernel) for svm in svms), np.full(30, -1)])
    costs = fit_one_vs_rest(histograms[:30], classes[:30], num_classes=4)
    test_costs = np.c_[test_kernel, np.ones(30)] @ costs.T
    assert costs.min() >= 0
    assert (test_costs.argsort() == (-decisions).argsort()).all()
    assert (test_costs.argmin(1) == classes[30:]).mean() > 0.9
