"""The memory budget of training, and the quota, cache and spool that keep data within their part of it."""

import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from jcas_torch.utils.filesystem import guard_file_write

RESERVED_MEMORY_GIB = 2
"""The memory that training needs for any dataset: the libraries, one tile's descriptors, and the field."""

MASK_SPOOL_BYTES = 1 << 27
"""The part of the reserved memory for compressed masks. The mask of a photograph takes a few kilobytes."""


class TrainingMemoryBudget(NamedTuple):
    """Byte limits for the data that grows with the dataset. Each consumer has a fallback at its limit."""

    image_bytes: float
    """Images over this limit are reloaded from the dataset, or spilled to disk.

    Before any feature is computed, decoded files are cached up to the same limit.
    """
    feature_bytes: float
    """Features and logits over this limit are recomputed."""
    unary_bytes: float
    """Over this limit, the unary is trained on a subsample of each image."""

    @classmethod
    def from_gib(cls, memory_gib: float) -> Self:
        available_bytes = (memory_gib - RESERVED_MEMORY_GIB) * 2**30
        return cls(
            image_bytes=available_bytes / 8,
            feature_bytes=available_bytes * 3 / 8,
            unary_bytes=available_bytes / 2,
        )


def compute_max_cached_logits(unary_bytes: float) -> float:
    """Return how many float32 logits may be cached between steps: as many as fill a sixth of `unary_bytes`.

    They are charged to the quota of `feature_bytes`, and this limit keeps them from filling it.
    """
    return unary_bytes / 6 / torch.float32.itemsize


class MemoryQuota:
    """A thread-safe quota of `memory_limit_bytes`. Reservations are never released."""

    def __init__(self, memory_limit_bytes: float) -> None:
        self.remaining_bytes = memory_limit_bytes
        self._reserved_ids: set[int] = set()
        self._lock = threading.Lock()

    def try_reserve(self, value: Any) -> bool:
        """Reserve memory for the tensors and arrays in `value`, and return whether they fit in the quota.

        A buffer that is shared by several values is counted once.
        """
        with self._lock:
            bytes_by_id = {
                id(buffer): buffer.nbytes
                for buffer in _iter_buffers(value)
                if id(buffer) not in self._reserved_ids
            }
            if sum(bytes_by_id.values()) > self.remaining_bytes:
                return False
            self.remaining_bytes -= sum(bytes_by_id.values())
            self._reserved_ids.update(bytes_by_id)
            return True


def _iter_buffers(value: Any) -> Iterator[Tensor | np.ndarray]:
    """Yield the tensors and arrays in nested containers and dataclasses. A NumPy view yields its base."""
    if isinstance(value, Tensor | np.ndarray):
        yield value.base if isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray) else value
    elif is_dataclass(value):
        yield from _iter_buffers(vars(value))
    elif isinstance(value, tuple | list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from _iter_buffers(element)


class QuotaCache:
    """Memoises the values that fit in `quota`, which caches may share. Without a quota, it is disabled."""

    def __init__(self) -> None:
        self.disable_caching()

    def get_value[T](self, key: str, compute_value: Callable[[], T]) -> T:
        """Return the value cached under `key`, or else `compute_value()`. Callers must not modify it."""
        if (value := self._values.get(key)) is None:
            value = compute_value()
            if self.quota and self.quota.try_reserve(value):
                self._values[key] = value
        return value

    def disable_caching(self) -> None:
        """Drop the quota and the cached values."""
        self.quota: MemoryQuota | None = None
        self._values: dict[str, Any] = {}


class LazyTensor:
    """A tensor that is loaded whenever it is indexed, with the shape, device and dtype of `template`."""

    def __init__(self, template: Tensor, load_values: Callable[[], Tensor]) -> None:
        self.shape, self.device, self.dtype = template.shape, template.device, template.dtype
        self.load_values = load_values

    def __getitem__(self, index: Any) -> Tensor:
        return self.load_values().view(self.shape)[index].to(self.device).to(self.dtype)


class TensorSpool:
    """A thread-safe tensor store. Its file is unnamed, so it is removed however the process exits."""

    def __init__(self, memory_limit_bytes: float) -> None:
        self.memory_limit_bytes, self.size_bytes = memory_limit_bytes, 0
        self.lock = threading.Lock()
        self.file = tempfile.SpooledTemporaryFile(max(1, int(memory_limit_bytes)))  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def has_capacity(self, image: Tensor) -> bool:
        """Return whether the spool is guaranteed to stay in memory after `image` is stored."""
        return self.size_bytes + 2 * image.numel() <= self.memory_limit_bytes

    def put_image(self, image: Tensor) -> LazyTensor:
        """Store `image` in half precision, or in one byte per value if it has at most 256 distinct values."""
        codes = image.cpu().half().contiguous().numpy().view(np.uint16).ravel()
        distinct_codes = np.flatnonzero(np.bincount(codes)).astype(np.uint16)
        if len(distinct_codes) > 256:
            return self._append_bytes(
                image, codes.tobytes(), lambda data: np.frombuffer(data, np.float16).copy()
            )
        levels, level_by_code = distinct_codes.view(np.float16), np.zeros(1 << 16, np.uint8)
        level_by_code[distinct_codes] = np.arange(len(distinct_codes))
        return self._append_bytes(
            image, level_by_code[codes].tobytes(), lambda data: levels[np.frombuffer(data, np.uint8)]
        )

    def put_mask(self, mask: Tensor) -> LazyTensor:
        """Store `mask` as zlib-compressed uint8."""
        compressed = zlib.compress(mask.cpu().byte().numpy().tobytes(), level=1)
        return self._append_bytes(
            mask, compressed, lambda data: np.frombuffer(zlib.decompress(data), np.uint8).copy()
        )

    def _append_bytes(self, tensor: Tensor, data: bytes, decode: Callable[[bytes], np.ndarray]) -> LazyTensor:
        with self.lock, guard_file_write(Path(tempfile.gettempdir(), "tiles")):
            start, length = self.file.seek(0, os.SEEK_END), self.file.write(data)
            self.size_bytes += length
            self.file.flush()

        def read_values() -> Tensor:
            with self.lock:
                self.file.seek(start)
                stored_bytes = self.file.read(length)
            return torch.from_numpy(decode(stored_bytes))

        return LazyTensor(tensor, read_values)
