import torch
from sklearn.svm import SVC
from torch.nn import functional as F

from jcas_torch.unary.svm.kernel_svm import LOGIT_SCALE, KernelMatrix, compute_chi_squared, embed_histograms


def make_samples(count, seed):
    """Return `count` histograms from three overlapping classes, and their labels."""
    labels = torch.arange(count) % 3
    values = torch.rand(count, 8, generator=torch.Generator().manual_seed(seed))
    return F.normalize(values + 0.5 * F.one_hot(labels, 8), p=1), labels


def test_subset_fit_matches_sklearn_svms():
    histograms, labels = make_samples(90, 0)
    folds = torch.arange(90) // 45
    matrix = KernelMatrix(histograms, labels, 3)
    for sample_mask in folds == 0, folds == 1:
        model = matrix.fit(sample_mask, 2.0)
        kernel = torch.exp(
            -model.gamma
            * compute_chi_squared(embed_histograms(histograms), embed_histograms(histograms[sample_mask]))
        )
        svms = [
            SVC(C=2, kernel="precomputed").fit(kernel[sample_mask], labels[sample_mask] == label)
            for label in range(3)
        ]
        expected = torch.stack([torch.tensor(svm.decision_function(kernel)).float() for svm in svms], 1)
        torch.testing.assert_close(model(histograms) / LOGIT_SCALE, expected, atol=0.01, rtol=0)


def test_class_absent_from_training_subset_is_not_predicted():
    histograms, labels = make_samples(30, 0)
    for excluded_class in range(3):
        model = KernelMatrix(histograms, labels, 4).fit(labels != excluded_class, 1.0)
        assert model(histograms).softmax(1)[:, [excluded_class, 3]].max() < 1e-6


def test_identical_histograms_give_finite_logits():
    histograms = torch.full((6, 4), 0.25)
    model = KernelMatrix(histograms, torch.arange(6) % 2, 2).fit(torch.ones(6, dtype=torch.bool), 1.0)
    assert model(histograms).isfinite().all()
