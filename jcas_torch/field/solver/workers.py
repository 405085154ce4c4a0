"""Dispatch of energy minimisation. PyMaxflow holds the GIL, so large energies go to worker processes."""

import os
import threading
from concurrent.futures import BrokenExecutor
from functools import cache
from multiprocessing import current_process

import numpy as np

from jcas_torch.field.solver.energy import Energy
from jcas_torch.field.solver.expansion import minimise_energy
from jcas_torch.runtime.processes import ProcessPool

MIN_OFFLOAD_UNARIES = 100_000
"""With fewer unary costs than this, minimising an energy is faster than sending it to a worker."""

POOL_START_UNARIES = 20_000_000
"""Workers take a second to start, so they start only once large energies total this many unary costs."""


_POOL_LOCK = threading.Lock()


class EnergyMinimiser:
    """Minimises the energies of one stream of images. It may be called from any of the stream's threads."""

    def __init__(
        self, min_offload_unaries: int = MIN_OFFLOAD_UNARIES, pool_start_unaries: int = POOL_START_UNARIES
    ) -> None:
        self.min_offload_unaries, self.unaries_until_start = min_offload_unaries, pool_start_unaries
        self.owner_thread = threading.current_thread()

    def __call__(self, energy: Energy) -> np.ndarray:
        # A call on the owner thread has no concurrent work to overlap with, so it runs in this process.
        if energy.unary.size < self.min_offload_unaries or threading.current_thread() is self.owner_thread:
            return minimise_energy(energy)
        self.unaries_until_start -= energy.unary.size
        with _POOL_LOCK:
            pool = _get_process_pool(os.getpid()) if self.unaries_until_start < 0 else None
        try:
            return pool.call_worker(minimise_energy, energy) if pool else minimise_energy(energy)
        except BrokenExecutor:
            _get_process_pool.cache_clear()  # The other workers exit when their pipes are freed.
            raise


@cache
def _get_process_pool(pid: int) -> ProcessPool | None:
    """Return the pool of process `pid`, or None on one core or in a daemon, which may have no children."""
    from joblib import cpu_count

    return ProcessPool(cpu_count()) if cpu_count() > 1 and not current_process().daemon else None
