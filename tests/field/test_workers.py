import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import pytest

from jcas_torch.field.solver.energy import Energy
from jcas_torch.field.solver.expansion import minimise_energy
from jcas_torch.field.solver.workers import EnergyMinimiser
from tests.field.builders import make_random_energy

MIN_OFFLOAD_UNARIES = 60


@pytest.fixture
def energies(monkeypatch):
    """Energies of which about half reach `MIN_OFFLOAD_UNARIES`, on a machine with two cores."""
    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    rng = np.random.default_rng(0)
    return [make_random_energy(rng, rng.integers(10, 30), 3, 2) for _ in range(20)]


def minimise_in_threads(energies):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(EnergyMinimiser(MIN_OFFLOAD_UNARIES, pool_start_unaries=0), energies))


def test_worker_labels_match_in_process_labels(energies):
    assert all(
        (labels == minimise_energy(energy)).all()
        for labels, energy in zip(minimise_in_threads(energies), energies, strict=True)
    )
    assert multiprocessing.active_children()


class CrashingEnergy(Energy):
    """Terminates the worker that unpickles it, as PyMaxflow does when it runs out of memory."""

    def __reduce__(self):
        return os._exit, (1,)


def test_terminated_worker_raises_error_and_pool_restarts(energies):
    largest = max(energies, key=lambda energy: energy.unary.size)
    with pytest.raises(BrokenExecutor):
        minimise_in_threads([CrashingEnergy(*largest)])
    assert all((labels == minimise_energy(largest)).all() for labels in minimise_in_threads([largest] * 4))


def test_workers_do_not_import_torch():
    code = "import sys, jcas_torch.field.solver.workers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
