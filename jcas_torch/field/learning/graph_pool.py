"""Parallel jobs on a training set's graphs.

PyMaxflow holds the GIL for much of the time that a small graph takes, and sending the graph to a process
takes a further large share. So each worker process keeps a copy of the graphs, and a job only names them.
"""

import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import current_process
from queue import SimpleQueue
from typing import NamedTuple

import torch

from jcas_torch.field.graph.site_graph import EnergyBuilder
from jcas_torch.field.learning.graph_example import LabelledGraph
from jcas_torch.field.solver.expansion import minimise_energy
from jcas_torch.field.solver.workers import MIN_OFFLOAD_UNARIES
from jcas_torch.runtime.processes import ProcessPool
from jcas_torch.runtime.scheduler import CPU_MEMORY_LIMIT_BYTES
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.utils.progress import track_progress

MIN_POOL_UNARIES = 600_000
"""With fewer unary costs in all the graphs, learning ends before the workers have repaid their start."""

WORKER_BASE_BYTES = 300 << 20
"""The memory of a worker without its graphs."""

_WORKER_GRAPHS: list[LabelledGraph] = []
"""In a worker process, its copy of the pool's graphs."""


class GraphJob[R](NamedTuple):
    function: Callable[[Sequence[LabelledGraph]], R]
    """It must be picklable."""
    graphs: Sequence[LabelledGraph]


class GraphPool:
    """Worker processes that hold `graphs`. They start in the background, and take jobs once ready."""

    def __init__(self, graphs: Sequence[LabelledGraph], worker_count: int) -> None:
        self._graphs = list(graphs)
        self._index_by_id = {id(graph): index for index, graph in enumerate(self._graphs)}
        # Each of the executor's threads calls only its own worker.
        self._workers = [ProcessPool(1) for _ in range(worker_count)]
        self._unassigned_workers: SimpleQueue[ProcessPool] = SimpleQueue()
        for worker in self._workers:
            self._unassigned_workers.put(worker)
        self._thread_state = threading.local()
        self._executor = ThreadPoolExecutor(worker_count, "graphs", self._initialise_worker)

    def run_jobs[R](self, jobs: Sequence[GraphJob[R]], title: str = "") -> list[R]:
        """Return the result of each of `jobs`, with a progress bar if there is a `title`.

        Workers take jobs from the start, and the calling thread from the end. It also repeats every job on
        which a worker fails, so that any error is raised here.
        """
        pending = [(job, self._executor.submit(self._call_worker, job)) for job in jobs][::-1]
        with use_single_thread(limit_kernels=True):
            results = [
                job.function(job.graphs) if future.cancel() or future.exception() else future.result()
                for job, future in (track_progress(pending, title) if title else pending)
            ]
        return results[::-1]

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._executor.shutdown(cancel_futures=True)

    def _initialise_worker(self) -> None:
        self._thread_state.worker = worker = self._unassigned_workers.get()
        with suppress(BrokenExecutor, MemoryError):  # Its jobs will fail, and `run_jobs` repeats them.
            for graph in self._graphs:
                worker.call_worker(_store_graph, graph)

    def _call_worker[R](self, job: GraphJob[R]) -> R:
        indices = [self._index_by_id[id(graph)] for graph in job.graphs]
        return self._thread_state.worker.call_worker(_run_job, (job.function, indices))


def compute_worker_count(graphs: Sequence[LabelledGraph]) -> int:
    """Return the number of workers that are worth starting for `graphs`, within the memory limit."""
    unary_count = sum(graph.pixel_counts.size for graph in graphs)
    # `EnergyMinimiser` offloads large graphs, and a daemon may have no children.
    if not MIN_POOL_UNARIES <= unary_count < MIN_OFFLOAD_UNARIES * len(graphs) or current_process().daemon:
        return 0
    graph_bytes = len(pickle.dumps(graphs[0])) * unary_count // graphs[0].pixel_counts.size
    return min(torch.get_num_threads() - 1, CPU_MEMORY_LIMIT_BYTES // (WORKER_BASE_BYTES + graph_bytes))


def _store_graph(graph: LabelledGraph) -> None:
    if not _WORKER_GRAPHS:
        torch.set_num_threads(1)
        minimise_energy(EnergyBuilder(graph.graph).build_energy())  # Loads the kernels before the first job.
    _WORKER_GRAPHS.append(graph)


def _run_job[R](request: tuple[Callable[[Sequence[LabelledGraph]], R], list[int]]) -> R:
    function, indices = request
    return function([_WORKER_GRAPHS[index] for index in indices])
