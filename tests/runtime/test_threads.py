import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch

from jcas_torch.runtime.threads import map_in_threads, parallel_for, run_concurrently, use_single_thread

pytestmark = pytest.mark.usefixtures("three_threads")


@pytest.mark.parametrize("task_count", [0, 1, 2, 7, 100])
def test_parallel_for_runs_every_task_once(task_count):
    completed = []
    parallel_for(lambda start, stop: completed.extend(range(start, stop)), task_count)
    assert sorted(completed) == list(range(task_count))


def test_other_threads_take_remaining_chunks_while_one_blocks():
    completed, finished = [], threading.Event()

    def run_chunk(start, stop):
        if start == 0:
            assert finished.wait(30)
        completed.append(start)
        if len(completed) == 5:
            finished.set()

    with use_single_thread():
        assert torch.get_num_threads() == 1
        parallel_for(run_chunk, 6)
    assert completed[-1] == 0
    assert torch.get_num_threads() == 3


def test_single_thread_limit_does_not_leak_to_other_threads():
    def read_thread_counts():
        initial_count = torch.get_num_threads()
        with use_single_thread():
            limited_count = torch.get_num_threads()
        return initial_count, limited_count, torch.get_num_threads()

    def run_in_new_thread(function):
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(function).result()

    with use_single_thread():
        assert map_in_threads(lambda _: torch.get_num_threads(), range(4)) == [1] * 4
        assert run_in_new_thread(read_thread_counts) == (3, 1, 3)
        assert torch.get_num_threads() == 1
    assert run_in_new_thread(torch.get_num_threads) == torch.get_num_threads() == 3


def test_map_in_threads_preserves_order_and_allows_nested_parallel_for():
    def sum_range(task_count):
        completed = []
        parallel_for(lambda start, stop: completed.extend(range(start, stop)), task_count)
        return sum(completed), torch.is_grad_enabled()

    assert map_in_threads(sum_range, range(9)) == [(sum(range(task_count)), False) for task_count in range(9)]
    assert map_in_threads(sum_range, [100]) == [(4950, False)]
    assert torch.get_num_threads() == 3


def test_interrupt_cancels_other_threads_at_next_kernel_launch():
    started, cancelled = threading.Event(), threading.Event()

    def process_item(index):
        if index == 0:
            assert started.wait(30)
            raise KeyboardInterrupt
        try:
            started.set()
            for _ in range(3000):
                parallel_for(lambda *_: time.sleep(0.01), 1)
        except CancelledError:
            cancelled.set()

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(process_item, range(2))
    assert cancelled.wait(30)


def test_worker_thread_error_propagates_to_caller():
    caller, worker_failed = threading.current_thread(), threading.Event()

    def run_chunk(start, stop):
        if threading.current_thread() is caller:
            assert worker_failed.wait(30)
        else:
            worker_failed.set()
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        parallel_for(run_chunk, 2)


def test_side_tasks_overlap_main_task_on_one_core_each():
    barrier, states = threading.Barrier(3, timeout=30), []

    def record_state():
        barrier.wait()
        states.append((torch.get_num_threads(), torch.is_grad_enabled()))

    with torch.no_grad():
        run_concurrently(record_state, record_state, record_state)
    assert states == [(1, False)] * 3
    assert torch.get_num_threads() == 3


def test_calling_thread_takes_side_tasks_that_have_no_core():
    last_task_done = threading.Event()
    completed = []

    def wait_for_last_task():
        completed.append(last_task_done.wait(30))

    run_concurrently(lambda: None, wait_for_last_task, wait_for_last_task, last_task_done.set)
    assert completed == [True, True]


def test_tasks_run_in_order_on_one_core():
    calls = []
    tasks = [lambda index=index: calls.append((index, threading.current_thread())) for index in range(3)]
    with use_single_thread(limit_kernels=True):
        run_concurrently(*tasks)
    assert calls == [(index, threading.current_thread()) for index in range(3)]


def test_side_task_error_propagates_to_caller():
    started = threading.Event()

    def raise_error():
        started.set()
        raise ValueError("side task")

    with pytest.raises(ValueError, match="side task"):
        run_concurrently(lambda: started.wait(30), raise_error)
    assert torch.get_num_threads() == 3
