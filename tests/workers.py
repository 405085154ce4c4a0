"""Starting the graph-cut worker processes from a test's script."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np

from jcas_torch.field.solver.workers import EnergyMinimiser
from tests.field.builders import make_random_energy


def start_graph_cut_workers():
    """Minimise a few energies in two worker processes, which then stay alive."""
    energies = [make_random_energy(np.random.default_rng(seed), 20, 3, 2) for seed in range(4)]
    with patch("joblib.cpu_count", lambda: 2), ThreadPoolExecutor(2) as pool:
        list(pool.map(EnergyMinimiser(min_offload_unaries=0, pool_start_unaries=0), energies))
