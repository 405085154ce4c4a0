"""Backend selection: Triton is checked once per GPU, with a fallback to the reference kernels."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from jcas_torch.boosting.kernels import backend as backend_module
from jcas_torch.boosting.kernels import reference
from jcas_torch.boosting.kernels.backend import check_kernels, get_backend

cuda = pytest.importorskip("jcas_torch.boosting.kernels.cuda")

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def mock_check(monkeypatch):
    """A mock of `check_kernels`, on a mocked machine with GPUs of compute capability 8.6."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(backend_module, "check_kernels", mock := Mock())
    backend_module._is_triton_usable.cache_clear()
    yield mock
    backend_module._is_triton_usable.cache_clear()


def test_triton_kernels_pass_check():
    check_kernels(cuda, GPU if torch.cuda.is_available() else CPU)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_device_selects_triton():
    assert get_backend(GPU) is cuda


@pytest.mark.parametrize(
    ("name", "incorrect_kernel"),
    [
        ("compute_bins", lambda *arguments: 0 * reference.compute_bins(*arguments)),
        (
            "compute_histograms",
            lambda bins, values, bounds: reference.compute_histograms(bins, values * 0.999, bounds),
        ),
        ("add_votes", lambda *arguments: None),
    ],
)
def test_incorrect_kernel_fails_check(name, incorrect_kernel):
    with pytest.raises(RuntimeError, match=f"{name} differs from the reference implementation"):
        check_kernels(SimpleNamespace(**vars(reference) | {name: incorrect_kernel}), CPU)


def test_each_gpu_is_checked_once(mock_check):
    devices = map(torch.device, ["cuda", "cuda:0", "cuda:1"] * 4)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(get_backend, devices)) == {cuda}
    assert sorted(str(call.args[1]) for call in mock_check.call_args_list) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    "error", [RuntimeError("Failed to find C compiler.\nSet CC."), subprocess.CalledProcessError(1, "gcc")]
)
def test_failed_check_falls_back_with_one_line_warning(mock_check, error):
    mock_check.side_effect = error
    with pytest.warns(UserWarning, match="plain torch") as recorded_warnings:
        assert get_backend(GPU) is get_backend(GPU) is reference
    [line] = [str(warning.message) for warning in recorded_warnings]
    assert str(error).splitlines()[0] in line
    assert "\n" not in line


def test_import_error_falls_back_to_reference(mock_check, monkeypatch):
    monkeypatch.setitem(sys.modules, cuda.__name__, None)
    with pytest.warns(UserWarning, match="plain torch"):
        assert get_backend(GPU) is reference


def test_low_compute_capability_skips_check(mock_check, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1))
    with pytest.warns(UserWarning, match="too old"):
        assert get_backend(GPU) is reference
        assert not mock_check.called


def test_out_of_memory_result_is_not_cached(mock_check):
    mock_check.side_effect = [torch.OutOfMemoryError(), None]
    with pytest.raises(torch.OutOfMemoryError):
        get_backend(GPU)
    assert get_backend(GPU) is cuda
