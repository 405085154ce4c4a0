"""Huge-page tensor allocation and glibc heap tuning."""

import ctypes
import math
import platform
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MIN_HUGE_PAGE_BYTES = 1 << 22
"""NumPy requests huge pages for allocations of at least this size."""

ALIGNMENT_BYTES = 64
"""The alignment that torch uses. The rounding of its matrix products depends on it."""

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def allocate_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialised CPU tensor. A large one uses huge pages, which fill several times faster."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < MIN_HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype)
    buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)
    start = -buffer.ctypes.data % ALIGNMENT_BYTES
    return torch.from_numpy(buffer[start : start + byte_count]).view(dtype).view(shape)


def concatenate_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate float32 `tensors` along axis 0, using huge pages for a large CPU result."""
    if not tensors[0].is_cpu:
        return torch.cat(list(tensors))
    return torch.cat(list(tensors), out=allocate_tensor(sum(map(len, tensors)), *tensors[0].shape[1:]))


def retain_heap() -> None:
    """Make glibc retain freed memory for the next image, which saves 10% of the run time in page faults.

    The setting is process-wide, so only the command-line programs apply it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(M_TOP_PAD, 64 << 20)


def trim_heap() -> None:
    """Return free heap memory to the system. Fragmentation otherwise adds gigabytes over a long job."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
