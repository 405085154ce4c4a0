import threading
import time

import pytest
import torch

from jcas_torch import InputError
from jcas_torch.data.error_collector import MAX_CONCURRENT_FILES, ErrorCollector


@pytest.fixture(autouse=True)
def many_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2 * MAX_CONCURRENT_FILES)
    yield
    torch.set_num_threads(thread_count)


def test_results_and_errors_keep_item_order_with_bounded_concurrency():
    semaphore = threading.Semaphore(MAX_CONCURRENT_FILES)

    def format_even_index(index):
        assert semaphore.acquire(blocking=False)
        time.sleep(0.002 * (10 - index))
        semaphore.release()
        if index % 2:
            raise InputError(f"odd {index}")
        return str(index)

    errors = ErrorCollector()
    assert errors.map_items(format_even_index, range(10), "") == [
        (index, str(index)) for index in range(0, 10, 2)
    ]
    assert errors == [f"odd {index}" for index in range(1, 10, 2)]


def test_other_exception_types_propagate():
    with pytest.raises(ZeroDivisionError):
        ErrorCollector().map_items(lambda divisor: 1 / divisor, [1, 0], "")
