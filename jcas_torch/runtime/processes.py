"""Worker processes for functions that hold the GIL. Workers import this module, so it must not use torch."""

import pickle
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

QUEUED_ITEMS_PER_WORKER = 2
"""Items submitted per worker, so that a worker is not idle while the parent process is busy."""


class ProcessPool:
    """Worker processes that any thread may call. They exit when the pool is closed or the parent exits.

    Each worker has a separate pipe, so either end detects immediately that the other has exited. The workers
    of the standard pools share one pipe, and those hang if a worker is killed while it sends a large result.
    """

    def __init__(self, worker_count: int) -> None:
        # Unlike those of `multiprocessing`, loky's processes do not run the main script again.
        from joblib.externals.loky.backend import get_context

        context = get_context("loky")
        self._idle_pipes: SimpleQueue[Connection] = SimpleQueue()
        self._workers = []
        for _ in range(worker_count):
            parent_pipe, worker_pipe = context.Pipe()
            with worker_pipe:
                self._workers.append(
                    context.Process(target=_serve_requests, args=(worker_pipe,), daemon=True)
                )
                self._workers[-1].start()
            self._idle_pipes.put(parent_pipe)

    def call_worker[T, R](self, function: Callable[[T], R], item: T) -> R:
        """Return `function(item)` from the next idle worker. Raise `BrokenExecutor` if that worker died."""
        pipe = self._idle_pipes.get()
        try:
            pipe.send_bytes(pickle.dumps((function, item)))
            result = pickle.loads(pipe.recv_bytes())
        except (EOFError, OSError) as error:
            raise BrokenExecutor("a worker process died") from error
        finally:
            self._idle_pipes.put(pipe)
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        for worker in self._workers:
            worker.terminate()
            worker.join()


def map_in_processes[T, R](
    worker_function: Callable[[T], R], local_function: Callable[[T], R], items: Sequence[T], worker_count: int
) -> Iterator[R]:
    """Yield the result for each of `items`, in any order.

    Workers call `worker_function`. This process calls `local_function`, so no time is lost during their
    start-up. It also retries every item on which a worker fails, so that any error is raised here.
    """
    pending_items = deque(items)
    submitted_items: dict[Future[R], T] = {}
    with ThreadPoolExecutor(worker_count) as executor, closing(ProcessPool(worker_count)) as pool:
        while pending_items or submitted_items:
            while pending_items and len(submitted_items) < QUEUED_ITEMS_PER_WORKER * worker_count:
                item = pending_items.popleft()
                submitted_items[executor.submit(pool.call_worker, worker_function, item)] = item
            if pending_items:
                yield local_function(pending_items.popleft())
            for future in [future for future in submitted_items if future.done() or not pending_items]:
                item = submitted_items.pop(future)
                yield local_function(item) if future.exception() else future.result()


def _serve_requests(pipe: Connection) -> None:
    """Run the functions received on `pipe` until it closes, and send back each result or exception."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, OSError):
        while True:
            function, item = pickle.loads(pipe.recv_bytes())
            try:
                result = function(item)
            except Exception as error:
                result = error
            pipe.send_bytes(pickle.dumps(result))
