"""SIMD vectors in Numba, and their logarithms and powers."""

import numpy as np
import pytest
from numba import njit

from jcas_torch.runtime.simd import load_padded_vector, store_first_lanes
from jcas_torch.runtime.simd_math import compute_exp2, compute_log2


@njit
def compute_logs_and_powers(values, logs, powers):
    for offset in range(0, len(values), 16):
        vector = load_padded_vector(values, offset, 16)
        store_first_lanes(logs, offset, compute_log2(vector), len(values) - offset)
        store_first_lanes(powers, offset, compute_exp2(0 - vector), len(values) - offset)


@pytest.mark.parametrize("count", [1, 16, 1003])
def test_log2_and_exp2_match_numpy_without_writing_out_of_bounds(count):
    values, (logs, powers) = np.geomspace(1e-30, 1e6, count, dtype="f4"), np.full((2, count + 16), 7, "f4")
    compute_logs_and_powers(values, logs, powers)
    np.testing.assert_allclose(logs[:count], np.log2(values), rtol=5e-7, atol=1e-7)
    np.testing.assert_allclose(powers[:count], np.exp2(-values), rtol=5e-7, atol=1e-37)
    assert (logs[count:] == 7).all()
    assert (powers[count:] == 7).all()
