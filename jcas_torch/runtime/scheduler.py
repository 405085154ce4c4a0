"""Scheduling work on many images in bounded memory.

A small image cannot saturate several cores, so each runs on one thread. For a GPU, images are batched
first, and while one thread's batch is on the device, the other threads run their graph cuts.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from itertools import chain, count, repeat
from typing import NamedTuple

import torch

from jcas_torch.geometry import Tile
from jcas_torch.runtime.distributed import SINGLE_PROCESS, DistributedContext
from jcas_torch.runtime.heap import trim_heap
from jcas_torch.runtime.threads import imap_in_threads
from jcas_torch.runtime.transfers import HostValueCache, cache_host_values, iter_tensors
from jcas_torch.utils.progress import track_progress

CPU_MEMORY_LIMIT_BYTES = 2 << 30
"""The memory limit of all in-flight jobs on the CPU. On a GPU, the limit is a quarter of its memory."""

LARGE_JOB_MEMORY_FRACTION = 1 / 4
"""A job above this fraction of the memory limit runs exclusively, on every core and without prefetching."""

MAX_BATCH_PIXELS = 1 << 20
"""The approximate maximum pixel count of a batch."""

MIN_ESTIMATED_PIXELS = 1 << 16
"""A smaller image is counted at this size: a backbone upsamples it, and it has as many superpixels."""

BYTES_PER_PIXEL, BYTES_PER_LOGIT = 400, 12
"""Working memory: the descriptors of a pixel, and the copies of each of its logits."""

ITEMS_PER_HEAP_TRIM = 64
"""The heap is trimmed after this many items, since their small results would pin freed memory."""

CPU = torch.device("cpu")

_ALLOW_GPU_INPUTS = ContextVar("gpu_inputs", default=True)
_THREAD_STATE = threading.local()


class WorkEstimate(NamedTuple):
    """The estimated cost of processing an item. Only items with equal estimates share a batch."""

    size: Sequence[int]
    """The height and width of the image."""
    class_count: int = 0
    batch_key: Hashable = None
    independent: bool = False
    """Whether the job reads no other job's output, and only its return value is read afterwards."""

    @property
    def pixel_count(self) -> int:
        return max(MIN_ESTIMATED_PIXELS, self.size[0] * self.size[1])

    @property
    def memory_bytes(self) -> int:
        return self.pixel_count * (BYTES_PER_PIXEL + BYTES_PER_LOGIT * self.class_count)


@contextmanager
def assume_cpu_inputs() -> Iterator[None]:
    """Declare that no input is on a GPU. This skips the CUDA stream query, which fails on a faulty GPU."""
    token = _ALLOW_GPU_INPUTS.set(False)
    try:
        yield
    finally:
        _ALLOW_GPU_INPUTS.reset(token)


def map_images[T, R](
    function: Callable[[list[T]], Sequence[R]],
    items: Sequence[T],
    estimate_work: Callable[[T], WorkEstimate],
    title: str,
    device: torch.device = CPU,
    ranks: DistributedContext = SINGLE_PROCESS,
) -> Iterator[R]:
    """Run `parallel_map` sharded across `ranks`, with a progress bar. Every rank receives every result."""
    results = ranks.map_items(lambda shard: parallel_map(function, shard, estimate_work, device), items)
    return iter(track_progress(results, title, len(items)))


def parallel_map[T, R](
    function: Callable[[list[T]], Sequence[R]],
    items: Iterable[T],
    estimate_work: Callable[[T], WorkEstimate],
    device: torch.device = CPU,
) -> Iterator[R]:
    """Yield a result for each item, by `imap_in_threads` on batches. `function` takes a batch."""
    gpu_device = device if device.type == "cuda" else None
    memory_limit_bytes = (
        torch.cuda.get_device_properties(device).total_memory // 4 if gpu_device else CPU_MEMORY_LIMIT_BYTES
    )
    max_batch_bytes = LARGE_JOB_MEMORY_FRACTION * memory_limit_bytes
    # A CPU job may receive tensors that the caller's CUDA stream is still writing.
    may_use_gpu = _ALLOW_GPU_INPUTS.get() and torch.cuda.is_initialized()
    stream = torch.cuda.current_stream(gpu_device) if may_use_gpu else None

    host_values: HostValueCache = {}
    # Reading an item may preprocess it with a model's buffers. `map` ends when `next` raises StopIteration.
    items = map(cache_host_values(host_values)(next), repeat(iter(items)))
    batch_indices = count()

    def get_cost(batch: list[T]) -> float:
        batch_bytes = len(batch) * estimate_work(batch[0]).memory_bytes
        # The first job runs exclusively: lazy imports, construction and compilation are not thread-safe.
        is_exclusive = not next(batch_indices) or batch_bytes > max_batch_bytes
        return math.inf if is_exclusive else batch_bytes / memory_limit_bytes

    def run_batch(batch: list[T]) -> Sequence[R]:
        with cache_host_values(host_values), torch.cuda.stream(stream) if stream else nullcontext():
            if gpu_device and estimate_work(batch[0]).independent:
                return _run_on_thread_stream(function, batch)
            return function(batch)

    batches = _iter_batches(
        items, estimate_work, 0 if device.type == "cpu" else MAX_BATCH_PIXELS, max_batch_bytes
    )
    yield from chain.from_iterable(imap_in_threads(run_batch, batches, get_cost))


def map_tiles[R](
    function: Callable[[Tile], R], tiles: Sequence[Tile], device: torch.device, class_count: int = 0
) -> Iterator[R]:
    """Yield `function(tile)` for the `tiles` of one image in order, from several threads on the CPU.

    The first tile runs exclusively, so that it caches the whole image's features for the others.
    """

    def get_cost(tile: Tile) -> float:
        # The second of two tiles would have no other to overlap with.
        if tile is tiles[0] or len(tiles) == 2 or device.type != "cpu":
            return math.inf
        return WorkEstimate(tile.window.size, class_count).memory_bytes / CPU_MEMORY_LIMIT_BYTES

    return imap_in_threads(function, tiles, get_cost)


def _run_on_thread_stream[T, R](function: Callable[[list[T]], Sequence[R]], batch: list[T]) -> Sequence[R]:
    """Run `function` on this thread's CUDA stream, so that it does not wait for other threads' kernels."""
    caller_stream = torch.cuda.current_stream()
    streams = vars(_THREAD_STATE).setdefault("streams", {})
    if caller_stream.device not in streams:
        streams[caller_stream.device] = torch.cuda.Stream()
    thread_stream = streams[caller_stream.device]
    thread_stream.wait_stream(caller_stream)
    try:
        with torch.cuda.stream(thread_stream):
            results = function(batch)
    finally:
        thread_stream.synchronize()  # The caller owns `batch` and frees it next.
    # This stream must not reuse a result's memory while the caller's stream still reads it.
    for result in iter_tensors(results):
        if result.is_cuda:
            result.record_stream(caller_stream)
    return results


def _iter_batches[T](
    items: Iterable[T], estimate_work: Callable[[T], WorkEstimate], max_pixels: int, max_bytes: float
) -> Iterator[list[T]]:
    """Yield runs of items with equal estimates. Only a single item may exceed `max_pixels` or `max_bytes`."""
    batch: list[T] = []
    batch_estimate = None
    item_counts = count(1)  # `enumerate` would hold the previous item while the next is read.
    for item in items:
        if next(item_counts) % ITEMS_PER_HEAP_TRIM == 0:
            trim_heap()
        if (estimate := estimate_work(item)) != batch_estimate and batch:
            yield batch
            batch = []
        batch, batch_estimate = [*batch, item], estimate
        del item
        if len(batch) + 1 > min(max_pixels / estimate.pixel_count, max_bytes / estimate.memory_bytes):
            yield batch
            batch = []
    if batch:
        yield batch
