import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import binary_dilation

from jcas_torch.unary.svm.classifier import compute_neighbourhood_histograms


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(1, 9),
    st.integers(1, 9),
    st.integers(1, 3),
    st.lists(st.integers(0, 4), min_size=1, max_size=2),
)
def test_histograms_match_region_dilation_reference(height, width, stride, hops):
    rng = np.random.default_rng(0)
    superpixel_ids = np.unique(rng.integers(60, size=(height, width)), return_inverse=True)[1]
    words = rng.integers(5, size=(-(-height // stride), -(-width // stride)))
    y, x = np.indices(superpixel_ids.shape) // stride

    def compute_reference_histogram(superpixel, radius):
        region = superpixel_ids == superpixel
        for _ in range(radius):
            region = np.isin(superpixel_ids, superpixel_ids[binary_dilation(region)])
        return np.bincount(words[y, x][region], minlength=5) / region.sum() / len(hops)

    expected = [
        np.concatenate([compute_reference_histogram(i, radius) for radius in hops])
        for i in range(superpixel_ids.max() + 1)
    ]
    actual = compute_neighbourhood_histograms(
        torch.tensor(superpixel_ids), torch.tensor(words), stride, 5, hops
    )
    assert actual.dtype == torch.float32
    np.testing.assert_allclose(actual, expected, atol=1e-6)
