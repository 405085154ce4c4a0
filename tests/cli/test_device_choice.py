"""Device selection, with `torch.cuda` mocked to report available GPUs."""

import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from jcas_torch import InputError
from jcas_torch.cli import devices
from jcas_torch.cli.devices import select_device, use_device
from jcas_torch.runtime.scheduler import WorkEstimate, parallel_map

CUDA_ERRORS = [
    RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging..."),
    RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nFor debugging..."),
    torch.OutOfMemoryError("CUDA out of memory."),
    torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization"),
]


@pytest.fixture
def mock_probe(monkeypatch):
    """A mock of `_run_probe_kernels`, on a simulated machine with two GPUs."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(devices, "_run_probe_kernels", probe := Mock())
    return probe


@pytest.mark.parametrize(
    ("name", "expected_device"), [("auto", "cuda"), ("cuda", "cuda"), ("cuda:1", "cuda:1")]
)
def test_working_gpu_is_probed_and_selected(mock_probe, name, expected_device):
    assert select_device(name) == torch.device(expected_device)
    mock_probe.assert_called_once_with(torch.device(expected_device))


def test_rank_probes_gpu_of_local_rank(mock_probe, monkeypatch):
    for variable, value in {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(variable, value)
    assert select_device("auto") == torch.device("cuda:1")
    mock_probe.assert_called_once_with(torch.device("cuda:1"))


def test_cpu_device_skips_gpu_probe(mock_probe):
    assert select_device("cpu") == torch.device("cpu")
    assert not mock_probe.called


@pytest.mark.parametrize("error", CUDA_ERRORS)
def test_auto_falls_back_to_cpu_with_one_line_warning(mock_probe, error):
    def raise_cuda_error(device):
        warnings.warn("Found GPU0, whose capability is too low.\nPlease install...", stacklevel=1)
        raise error

    mock_probe.side_effect = raise_cuda_error
    with pytest.warns(UserWarning, match="runs on the CPU") as recorded_warnings:
        assert select_device("auto") == torch.device("cpu")
    [line] = [str(warning.message) for warning in recorded_warnings]
    assert str(error).splitlines()[0] in line
    assert "\n" not in line


def test_explicit_gpu_is_rejected_if_probe_fails(mock_probe):
    mock_probe.side_effect = CUDA_ERRORS[0]
    with pytest.raises(InputError, match=r"cuda cannot be used \(.*no kernel image.*\); use device=cpu"):
        select_device("cuda")


def test_probe_succeeds_on_working_device(device):
    devices._run_probe_kernels(device)


def test_probe_fails_on_meta_device():
    with pytest.raises(RuntimeError, match="meta"):
        devices._run_probe_kernels(torch.device("meta"))


def test_cpu_fallback_does_not_access_failed_gpu(mock_probe, monkeypatch):
    mock_probe.side_effect = CUDA_ERRORS[1]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", Mock(side_effect=CUDA_ERRORS[1]))

    def run_stream():
        return list(parallel_map(lambda batch: batch, range(3), lambda _: WorkEstimate((1, 1))))

    with pytest.warns(UserWarning, match="runs on the CPU"), use_device("auto"):
        assert run_stream() == [0, 1, 2]
    # Through the Python API, a CPU model may receive CUDA tensors, so it must synchronise with their stream.
    with pytest.raises(RuntimeError, match="busy"):
        run_stream()


def mock_second_rank(monkeypatch, *other_choice):
    """Simulate rank 0 of two ranks. `other_choice` is the device type and the requested name of rank 1."""
    ranks = SimpleNamespace(rank=0, gather_values=lambda local_choice: [local_choice, other_choice])
    monkeypatch.setattr(devices, "join_process_group", lambda _: ranks)


def test_ranks_use_gpus_if_all_probes_succeed(mock_probe, monkeypatch):
    mock_second_rank(monkeypatch, "cuda", "auto")
    with use_device("auto") as (device, _):
        assert device.type == "cuda"


def test_all_ranks_fall_back_to_cpu_if_one_gpu_fails(mock_probe, monkeypatch):
    mock_second_rank(monkeypatch, "cpu", "auto")
    with pytest.warns(UserWarning, match="all run on the CPU"), use_device("auto") as (device, _):
        assert device.type == "cpu"


@pytest.mark.parametrize(("local_device", "remote_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_mixed_explicit_devices_are_rejected_on_all_ranks(
    mock_probe, monkeypatch, local_device, remote_device
):
    mock_second_rank(monkeypatch, remote_device, remote_device)
    with pytest.raises(InputError, match="some are not"), use_device(local_device):
        pass
