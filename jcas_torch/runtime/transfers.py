"""Transfers between a device and Python that avoid synchronising with the device's queued work."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

HostValueCache = dict[Hashable, Any]

_HOST_VALUE_CACHE: ContextVar[HostValueCache | None] = ContextVar("host_value_cache", default=None)


@contextmanager
def cache_host_values(cache: HostValueCache) -> Iterator[None]:
    """Let `read_buffer` and `get_host_value` use `cache`. The model must not change in this context."""
    token = _HOST_VALUE_CACHE.set(cache)
    try:
        yield
    finally:
        _HOST_VALUE_CACHE.reset(token)


def read_buffer(buffer: Tensor) -> Any:
    """Return a small `buffer` as Python numbers. Under `cache_host_values`, a device is read only once."""
    return read_array_buffer(buffer).tolist()


def read_array_buffer(buffer: Tensor) -> NDArray:
    """Return `buffer` as a NumPy array, which must not be modified. It is cached as in `read_buffer`."""
    if buffer.is_cpu:
        return buffer.detach().numpy()
    return get_host_value(buffer, lambda: buffer.detach().cpu().numpy())


def get_host_value[T](key: Hashable, compute_value: Callable[[], T]) -> T:
    """Return `compute_value()`. Under `cache_host_values`, it is called only once for each `key`."""
    if (cache := _HOST_VALUE_CACHE.get()) is None:
        return compute_value()
    if key not in cache:
        cache[key] = compute_value()
    return cache[key]


def copy_to_device(values: Any, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`. torch does not wait for a copy from the CPU; CUDA may."""
    tensor = torch.as_tensor(values)
    if tensor is not values and tensor.is_floating_point():
        tensor = tensor.float()
    # Pinned memory would still be read after this call returns.
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "cpu" and not tensor.is_pinned())


def iter_tensors(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in `value`, searching nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(element)
