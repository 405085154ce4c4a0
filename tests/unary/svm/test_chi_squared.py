import pytest
import torch
from torch.nn import functional as F

from jcas_torch.unary.svm.kernel_svm import compute_chi_squared, embed_histograms


def compute_approximate_distances(first, second):
    return compute_chi_squared(embed_histograms(first), embed_histograms(second))


def make_histograms(count, bin_count, exponent, seed=0):
    values = torch.rand(count, bin_count, generator=torch.Generator().manual_seed(seed))
    return F.normalize(values**exponent * (values > 0.3), p=1)


def compute_exact_distances(first, second):
    return ((first[:, None] - second) ** 2 / (first[:, None] + second)).nansum(2)


@pytest.mark.parametrize("bin_count", [20, 400])
@pytest.mark.parametrize("exponent", [1, 3, 8])
def test_distances_are_within_three_percent_of_exact(bin_count, exponent):
    first, second = make_histograms(30, bin_count, exponent), make_histograms(20, bin_count, exponent, seed=1)
    torch.testing.assert_close(
        compute_approximate_distances(first, second),
        compute_exact_distances(first, second),
        rtol=0.03,
        atol=0,
    )


def test_distances_of_equal_and_disjoint_histograms_are_exact():
    disjoint = torch.block_diag(*make_histograms(4, 10, 2))
    torch.testing.assert_close(
        compute_approximate_distances(disjoint, disjoint), 2 - 2 * torch.eye(4), atol=1e-5, rtol=0
    )


def test_kernel_is_positive_definite():
    samples = make_histograms(80, 12, 6).double()
    assert torch.linalg.eigvalsh(torch.exp(-compute_approximate_distances(samples, samples))).min() > -1e-9


def test_chunk_size_does_not_change_embedding():
    histograms = make_histograms(11, 9, 2)
    torch.testing.assert_close(embed_histograms(histograms, chunk_size=3), embed_histograms(histograms))
