import multiprocessing
import os
import time
from contextlib import closing
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

from jcas_torch import RandomField
from jcas_torch.field import model
from jcas_torch.field.learning import graph_pool
from jcas_torch.field.learning.graph_pool import GraphJob, GraphPool, compute_worker_count
from jcas_torch.runtime.distributed import SINGLE_PROCESS
from tests.field.builders import make_box_scenes

TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def fit_arguments():
    """A field's model, and the graphs and point count that `RandomField.fit` passes to it."""
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.FieldModel, "fit", lambda *arguments: calls.append(arguments[:3]))
        RandomField(3).fit(*make_box_scenes(6, seed=0))
    return calls[0]


def synchronise_with_worker(marker_path, graphs):
    """Return whether this is a worker. The parent waits for a worker's call, so that both take a job."""
    if is_worker := bool(multiprocessing.parent_process()):
        marker_path.touch()
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not marker_path.exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return is_worker


def crash_worker(marker_path, graphs):
    if synchronise_with_worker(marker_path, graphs):
        os._exit(1)
    return graphs[0].group_id


def test_worker_learns_same_weights_and_its_jobs_survive_its_crash(fit_arguments, monkeypatch, tmp_path):
    field_model, graphs, point_count = fit_arguments

    def fit_weights(worker_count):
        monkeypatch.setattr(model, "compute_worker_count", lambda _: worker_count)
        fitted_model = deepcopy(field_model)
        fitted_model.fit(graphs, point_count, np.random.default_rng(0), SINGLE_PROCESS, from_folds=False)
        return fitted_model.state_dict()

    def call_worker(job):
        result = GraphPool._call_worker(pool, job)
        worker_functions.add(job.function.func.__name__)
        return result

    worker_functions = set()
    with closing(GraphPool(graphs, 1)) as pool, monkeypatch.context() as patch:
        assert pool.run_jobs([GraphJob(partial(synchronise_with_worker, tmp_path / "ready"), [])] * 2) == [
            True,
            False,
        ]
        patch.setattr(model, "GraphPool", lambda *_: pool)
        patch.setattr(pool, "close", lambda: None)
        patch.setattr(pool, "_call_worker", call_worker)
        torch.testing.assert_close(fit_weights(1), fit_weights(0), rtol=0, atol=0)
        assert worker_functions == {"_learn_normalised_weights", "_validate_weights"}

        jobs = [GraphJob(partial(crash_worker, tmp_path / "crashed"), [graph]) for graph in graphs]
        assert pool.run_jobs(jobs) == [graph.group_id for graph in graphs]
        assert (tmp_path / "crashed").exists()


@pytest.mark.usefixtures("three_threads")
def test_workers_start_only_for_many_small_graphs_within_memory_limit(fit_arguments, monkeypatch):
    graphs = fit_arguments[1]
    assert compute_worker_count(graphs) == 0
    monkeypatch.setattr(graph_pool, "MIN_POOL_UNARIES", 1)
    assert compute_worker_count(graphs) == 2
    monkeypatch.setattr(graph_pool, "CPU_MEMORY_LIMIT_BYTES", 2 * graph_pool.WORKER_BASE_BYTES)
    assert compute_worker_count(graphs) == 1
    monkeypatch.setattr(graph_pool, "MIN_OFFLOAD_UNARIES", 1)
    assert compute_worker_count(graphs) == 0
