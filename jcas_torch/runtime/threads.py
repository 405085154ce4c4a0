"""Parallel loops and maps with dynamic scheduling, for machines that other programs also load.

OpenMP partitions work statically and waits for the slowest thread, so one contended core stalls every small
operation. Here idle threads, including the calling thread, take the next chunk of tasks.
"""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import chain
from operator import length_hint
from threading import Event, Lock
from typing import Any

import torch
from torch import Tensor

from jcas_torch.runtime.precision import use_full_precision
from jcas_torch.utils.progress import track_progress

CHUNKS_PER_THREAD = 2
"""Tasks are split into this many chunks per thread, so that a slow thread can process fewer chunks."""

MIN_PIXELS_PER_THREAD = 1 << 17
"""A lightweight kernel gains nothing from a second thread below twice this pixel count."""

_THREAD_LIMIT = ContextVar("thread_limit", default=1)
"""The thread count of torch before `use_single_thread` was entered."""

_CANCEL_EVENT: ContextVar[Event | None] = ContextVar("cancel_event", default=None)

_THREAD_COUNT_LOCKS: dict[int, Lock] = {}
"""By process id, since a fork may copy a lock that another thread holds."""


@contextmanager
def use_single_thread(limit_kernels: bool = False) -> Iterator[None]:
    """Limit torch to one thread, for many tiny operations.

    `parallel_for` and `imap_in_threads` keep their thread count, unless `limit_kernels` is set.
    """
    with _limit_torch_threads(1, limit_kernels):
        yield


@contextmanager
def _limit_torch_threads(limit: int, limit_kernels: bool = False) -> Iterator[None]:
    thread_count = _set_local_thread_count(limit)
    token = _THREAD_LIMIT.set(limit if limit_kernels else max(thread_count, _THREAD_LIMIT.get()))
    try:
        yield
    finally:
        _THREAD_LIMIT.reset(token)
        _set_local_thread_count(thread_count)


def _set_local_thread_count(thread_count: int) -> int:
    """Set torch's thread count for the calling thread alone, and return its previous count.

    `torch.set_num_threads` also sets the process's default, which a thread adopts when it first uses torch.
    A new thread therefore reads that default beforehand, and restores it afterwards.
    """
    with _THREAD_COUNT_LOCKS.setdefault(os.getpid(), Lock()):
        if (previous_count := torch.get_num_threads()) != thread_count:
            with ThreadPoolExecutor(1) as executor:
                default_count = executor.submit(torch.get_num_threads).result()
                try:
                    torch.set_num_threads(thread_count)
                finally:
                    executor.submit(torch.set_num_threads, default_count)
    return previous_count


def parallel_for(function: Callable[[int, int], object], task_count: int, grain_size: int = 1) -> None:
    """Call `function(start, stop)` on chunks that cover `task_count` tasks.

    At most one thread runs per `grain_size` tasks. A `function` that uses torch requires `use_single_thread`.
    """
    if (cancel_event := _CANCEL_EVENT.get()) and cancel_event.is_set():
        raise CancelledError
    thread_count = min(_get_thread_count(), task_count // max(1, grain_size))
    if thread_count <= 1:
        function(0, task_count)
        return
    chunk_size = -(-task_count // (CHUNKS_PER_THREAD * thread_count))
    remaining_starts = iter(range(chunk_size, task_count, chunk_size))

    def run_chunks(chunk_starts: Iterator[int]) -> None:
        try:
            for start in chunk_starts:
                function(start, min(start + chunk_size, task_count))
        finally:
            deque(remaining_starts, maxlen=0)  # After an error or Ctrl-C, no thread starts another chunk.

    futures = [
        _get_kernel_pool(os.getpid()).submit(run_chunks, remaining_starts) for _ in range(thread_count - 1)
    ]
    run_chunks(chain([0], remaining_starts))
    for future in futures:
        if not future.cancel():
            future.result()


def imap_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], get_cost: Callable[[T], float] = lambda _: 0
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, from threads that each give torch one core.

    Only the calling thread iterates `items`, and it reads about one ahead for each thread. The costs of the
    items in flight sum to at most 1. An item that costs more runs exclusively on the calling thread, with
    every core. If the caller stops early, the running calls are cancelled at their next kernel launch.
    """
    thread_count, cancel_event = _get_thread_count(), Event()
    item_count = length_hint(items, thread_count)
    run_in_thread = partial(
        _run_in_worker, max(1, thread_count // max(1, item_count)), cancel_event, function
    )
    pending: deque[tuple[Future[R], float]] = deque()
    try:
        for item in items:
            cost = get_cost(item) if thread_count > 1 and item_count > 1 else math.inf
            while pending and (len(pending) > thread_count or cost + sum(c for _, c in pending) > 1):
                yield _pop_result(pending)
            if cost > 1:
                yield use_full_precision()(function)(item)
            else:
                pool = _get_map_pool(thread_count, os.getpid())
                pending.append((pool.submit(copy_context().run, run_in_thread, item), cost))
            del item  # A large image is freed before the next is read.
        while pending:
            yield _pop_result(pending)
    finally:
        cancel_event.set()
        wait([future for future, _ in pending if not future.cancel()])


def map_in_threads[T, R](function: Callable[[T], R], items: Sequence[T], title: str = "") -> list[R]:
    """Return the results of `imap_in_threads` as a list, with a progress bar if there is a `title`."""
    with use_single_thread():
        results = imap_in_threads(function, items)
        return list(track_progress(results, title, len(items)) if title else results)


def run_concurrently(main_task: Callable[[], object], *side_tasks: Callable[[], object]) -> None:
    """Run `main_task` on the calling thread, and `side_tasks` on spare cores, or after it if there are none.

    torch gets one core in each side task, and the remaining cores in `main_task`. Kernels may use all cores,
    since `parallel_for` adapts to those that are busy.
    """
    thread_count, cancel_event = _get_thread_count(), Event()
    if not (worker_count := min(thread_count - 1, len(side_tasks))):
        for task in main_task, *side_tasks:
            task()
        return
    pool = _get_map_pool(worker_count, os.getpid(), "side")
    futures = [
        pool.submit(copy_context().run, _run_in_worker, thread_count, cancel_event, task)
        for task in side_tasks
    ]
    try:
        with _limit_torch_threads(min(torch.get_num_threads(), thread_count - worker_count)):
            main_task()
            for task, future in reversed(list(zip(side_tasks, futures, strict=True))):
                task() if future.cancel() else future.result()
    finally:
        cancel_event.set()
        wait([future for future in futures if not future.cancel()])


def _run_in_worker[R](
    thread_limit: int, cancel_event: Event, function: Callable[..., R], *arguments: Any
) -> R:
    _THREAD_LIMIT.set(thread_limit)
    _CANCEL_EVENT.set(cancel_event)
    with use_full_precision():
        return function(*arguments)


def _pop_result[R](pending: deque[tuple[Future[R], float]]) -> R:
    """Wait for the oldest future. If the wait is interrupted, the future stays in `pending`."""
    wait([pending[0][0]])
    return pending.popleft()[0].result()


def launch_kernel(
    kernel: Any, task_count: int, out: Tensor, *inputs: Tensor | float, grain_size: int = 1
) -> None:
    """Fill `out` with a Numba `kernel(start, stop, out, *inputs)`. Tensors become contiguous arrays."""
    arrays = out.numpy(), *(x.contiguous().numpy() if isinstance(x, Tensor) else x for x in inputs)
    parallel_for(lambda start, stop: kernel(start, stop, *arrays), task_count, grain_size)


def _get_thread_count() -> int:
    return max(torch.get_num_threads(), _THREAD_LIMIT.get())


@cache
def _get_kernel_pool(pid: int) -> ThreadPoolExecutor:
    """Return the thread pool of process `pid`. Each process needs one, as threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "kernel")


@cache
def _get_map_pool(thread_count: int, pid: int, name: str = "map") -> ThreadPoolExecutor:
    """Return a pool of single-core threads. It persists, since cuBLAS retains a workspace for each thread."""
    return ThreadPoolExecutor(thread_count, name, _set_local_thread_count, (1,))
