import os
import sys
import time
from functools import partial

import numba
import pytest
import torch
from numba.extending import is_jitted

from jcas_torch.cli.train import precompilation
from tests.scenes import make_labelled_images, make_small_segmenter


def get_kernel_signatures():
    return {
        (kernel, signature)
        for name, module in sys.modules.copy().items()
        if name.startswith("jcas_torch.")
        for kernel in filter(is_jitted, vars(module).values())
        for signature in kernel.signatures
    }


def test_jobs_compile_only_signatures_that_training_uses():
    make_small_segmenter().fit(make_labelled_images(range(4)))
    training_signatures = get_kernel_signatures()
    for job in precompilation.COMPILATION_JOBS:
        job()
    assert training_signatures
    assert get_kernel_signatures() == training_signatures


def test_cache_miss_runs_jobs_in_worker_process(monkeypatch, tmp_path, three_threads):
    output_directory = tmp_path / "created"
    monkeypatch.setattr(precompilation, "COMPILATION_JOBS", [partial(os.mkdir, output_directory)])
    with precompilation.compile_in_background():
        for _ in range(2):
            numba.njit(lambda: 1)()
        deadline = time.monotonic() + 120
        while not output_directory.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    assert output_directory.exists()


@pytest.mark.parametrize(("thread_count", "has_cache_miss"), [(1, True), (3, False)])
def test_no_worker_starts_without_spare_core_or_cache_miss(monkeypatch, thread_count, has_cache_miss):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(precompilation, "ProcessPool", lambda _: pytest.fail("a worker was started"))
    kernel = numba.njit(lambda: 1)
    if not has_cache_miss:
        kernel()
    with precompilation.compile_in_background():
        assert kernel() == 1
