"""Selection of a working device, of the same type on every rank."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

import torch

from jcas_torch.errors import InputError, summarize_error
from jcas_torch.inference.errors import translate_memory_errors
from jcas_torch.runtime.distributed import (
    DistributedContext,
    get_local_rank,
    is_distributed_launch,
    join_process_group,
)
from jcas_torch.runtime.heap import retain_heap
from jcas_torch.runtime.scheduler import CPU, assume_cpu_inputs


def select_device(name: str) -> torch.device:
    """Return the device for `device=name` after a test computation. `auto` falls back to the CPU."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return CPU
    gpu = _parse_gpu_name(name)
    try:
        # On an unsupported GPU, torch emits a multi-line warning before it raises.
        with warnings.catch_warnings(action="ignore"):
            _run_probe_kernels(gpu)
    except Exception as error:  # The type depends on the library that fails, and on torch's version.
        message = f"{gpu} cannot be used ({summarize_error(error)})"
        if name != "auto":
            raise InputError(f"device: {message}; use device=cpu") from None
        warnings.warn(f"{message}, so this runs on the CPU", stacklevel=1)
        return CPU
    return gpu


def _parse_gpu_name(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("device: torch finds no CUDA device; use device=cpu")
    if name in ("auto", "cuda"):
        return torch.device(
            f"cuda:{get_local_rank() % torch.cuda.device_count()}" if is_distributed_launch() else "cuda"
        )
    if name not in (f"cuda:{index}" for index in range(torch.cuda.device_count())):
        raise InputError(f"device: expected auto, cpu, cuda or a GPU such as cuda:0, not {name!r}")
    return torch.device(name)


def _run_probe_kernels(device: torch.device) -> None:
    """Run a torch kernel, cuBLAS and cuDNN on `device`, as each can fail alone. `item()` synchronises.

    `torch.cuda.is_available()` is also true for a GPU that is busy, out of memory or too old for this build.
    """
    ones = torch.ones(1, 1, 8, 8, device=device)
    torch.conv2d(ones @ ones, ones).item()


@contextmanager
def use_device(name: str) -> Iterator[tuple[torch.device, DistributedContext]]:
    """Yield the device for `name` and the distributed context. Only rank 0 keeps its standard output."""
    retain_heap()
    device = select_device(name)
    with translate_memory_errors():
        ranks = join_process_group(device)
        device = _unify_device_type(device, name, ranks)
        with (
            redirect_stdout(io.StringIO()) if ranks.rank else nullcontext(),
            assume_cpu_inputs() if device == CPU else nullcontext(),
        ):
            yield device, ranks


def _unify_device_type(device: torch.device, name: str, ranks: DistributedContext) -> torch.device:
    """Return a device of the same type on every rank: if one rank falls back to the CPU, all do.

    CPU and GPU ranks cannot take part in the same all-reduce.
    """
    rank_choices = ranks.gather_values((device.type, name))
    if len({device_type for device_type, _ in rank_choices}) == 1:
        return device
    if any(device_type != "cpu" and requested_name != "auto" for device_type, requested_name in rank_choices):
        raise InputError("device: some of the job's processes are on a GPU and some are not; use device=auto")
    if device != CPU:
        warnings.warn("another process of the job has no working GPU, so all run on the CPU", stacklevel=1)
    return CPU
