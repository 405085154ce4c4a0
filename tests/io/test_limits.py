"""Overriding of the size limits."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jcas_torch.io.limits import DEFAULT_LIMITS, SizeLimits, get_limits, use_limits


def test_limits_reach_existing_threads_and_new_processes():
    script = "from jcas_torch.io.limits import get_limits; print(get_limits().max_pixels)"
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_limits).result() == DEFAULT_LIMITS
        with use_limits(SizeLimits(max_pixels=7)):
            assert executor.submit(get_limits).result().max_pixels == 7
            assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "7"


def test_previous_limits_are_restored_after_error():
    with use_limits(SizeLimits(max_pixels=7)):
        with pytest.raises(KeyError), use_limits(SizeLimits(max_slices=3)):
            raise KeyError
        assert get_limits() == SizeLimits(max_pixels=7)
    assert get_limits() == DEFAULT_LIMITS
