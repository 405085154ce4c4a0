import threading
import time
import weakref

import pytest
import torch

from jcas_torch.geometry import Tiling
from jcas_torch.runtime import scheduler
from jcas_torch.runtime.scheduler import MAX_BATCH_PIXELS, WorkEstimate, parallel_map
from tests.scenes import make_labelled_images, make_small_segmenter

SMALL_SIZE, LARGE_SIZE = (10, 10), (5000, 5000)

pytestmark = pytest.mark.usefixtures("three_threads")


def test_results_are_ordered_and_prefetch_is_bounded():
    read_indices, third_job_started = [], threading.Event()

    def process_batch(batch):
        (index,) = batch
        if index == 2:
            third_job_started.set()
        assert index != 1 or third_job_started.wait(30), "job 1 must finish after job 2"
        return batch

    for completed_count, index in enumerate(
        parallel_map(
            process_batch,
            (read_indices.append(n) or n for n in range(40)),
            lambda _: WorkEstimate(SMALL_SIZE),
        )
    ):
        assert index == completed_count
        assert len(read_indices) <= completed_count + 5
    assert len(read_indices) == 40


def test_worker_threads_use_one_core_and_preserve_caller_thread_count():
    def get_thread_settings(batch):
        return [(torch.get_num_threads(), torch.is_grad_enabled())]

    assert list(parallel_map(get_thread_settings, range(4), lambda _: WorkEstimate(SMALL_SIZE))) == [
        (3, False),
        *[(1, False)] * 3,
    ]
    new_thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
    thread_counts = [torch.get_num_threads()]
    new_thread.start()
    new_thread.join()
    assert thread_counts == [3, 3]


def test_repeated_calls_reuse_threads():
    def get_threads():
        return set(
            parallel_map(
                lambda _: [threading.current_thread()], range(20), lambda _: WorkEstimate(SMALL_SIZE)
            )
        )

    assert len(set().union(*(get_threads() for _ in range(5))) - {threading.current_thread()}) <= 3


def test_closing_the_iterator_waits_for_running_jobs():
    started, finished = [], []

    def process_batch(batch):
        started.extend(batch)
        time.sleep(0.02)
        finished.extend(batch)
        return batch

    results = parallel_map(process_batch, range(40), lambda _: WorkEstimate(SMALL_SIZE))
    assert [next(results), next(results)] == [0, 1]
    results.close()
    assert sorted(started) == sorted(finished)
    assert len(started) < 10


def test_large_item_runs_exclusively_and_is_freed_before_next_read():
    live_tensors = weakref.WeakSet()

    def make_item(size):
        assert not any(live_tensor.size_ == LARGE_SIZE for live_tensor in live_tensors)
        live_tensors.add(tensor := torch.empty(0))
        tensor.size_ = size
        return tensor

    def is_main_thread(batch):
        return [threading.current_thread() is threading.main_thread()]

    items = map(make_item, [SMALL_SIZE, SMALL_SIZE, LARGE_SIZE, LARGE_SIZE, SMALL_SIZE])
    assert list(parallel_map(is_main_thread, items, lambda live_tensor: WorkEstimate(live_tensor.size_))) == [
        True,
        False,
        True,
        True,
        False,
    ]


def test_device_batches_contain_equal_work_estimates():
    third_of_batch = (MAX_BATCH_PIXELS // 3000, 1000)
    sizes = [third_of_batch] * 4 + [(5, 20)] * 2 + [LARGE_SIZE] * 2 + [SMALL_SIZE]
    batch_sizes = parallel_map(
        lambda batch: [len(batch)] * len(batch), sizes, WorkEstimate, torch.device("meta")
    )
    assert list(batch_sizes) == [3, 3, 3, 1, 2, 2, 1, 1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("independent", [True, False])
def test_cuda_jobs_see_the_callers_writes_and_return_finished_results(independent):
    def iter_inputs():
        for value in range(12):
            matrix = torch.eye(2048, device="cuda")
            for _ in range(10):  # Queue enough work that an unsynchronised stream would run ahead.
                matrix = matrix @ matrix
            yield matrix * value

    def process_batch(batch):
        return [(matrix @ matrix, torch.cuda.current_stream()) for matrix in batch]

    estimate = WorkEstimate((1024, 1024), independent=independent)
    with torch.cuda.stream(caller_stream := torch.cuda.Stream()):
        results = list(parallel_map(process_batch, iter_inputs(), lambda _: estimate, torch.device("cuda")))
        assert [square.trace().item() / 2048 for square, _ in results] == [value**2 for value in range(12)]
    assert {stream == caller_stream for _, stream in results} == {not independent}


def test_error_is_raised_in_item_order():
    results = parallel_map(lambda batch: [1 / batch[0]], [1, 2, 0, 4], lambda _: WorkEstimate(SMALL_SIZE))
    assert [next(results), next(results)] == [1, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.parametrize("preset", ["hybrid", "dino", "jcas"])
def test_batched_and_threaded_predictions_match_single_image_predictions(preset, monkeypatch):
    backbone = {"backbone": {"name": "test_vit", "patches": 48}} if preset == "dino" else {}
    model = make_small_segmenter(preset, unary=backbone).fit(make_labelled_images(range(4)))
    model.field.model.full.data.clamp_(min=0.05)
    images = torch.stack([image for image, _ in make_labelled_images(range(5, 12))])
    expected = torch.cat([model(image[None]) for image in images])
    assert (model(images) == expected).float().mean() > 0.999
    iter_batches = scheduler._iter_batches
    monkeypatch.setattr(
        scheduler,
        "_iter_batches",
        lambda items, estimate_work, _, max_bytes: iter_batches(items, estimate_work, 200_000, max_bytes),
    )
    assert (model(images) == expected).float().mean() > 0.999


def test_tiles_after_first_overlap_within_memory_limit(monkeypatch):
    tiles, barrier = Tiling(16).make_tiles((16, 80)), threading.Barrier(2, timeout=30)
    monkeypatch.setattr(scheduler, "CPU_MEMORY_LIMIT_BYTES", 2 * WorkEstimate((16, 16)).memory_bytes)
    running_tiles, running_counts = [], []

    def process_tile(tile):
        running_tiles.append(tile)
        if tile != tiles[0]:
            barrier.wait()
        running_counts.append(len(running_tiles))
        running_tiles.remove(tile)
        return tile

    assert list(scheduler.map_tiles(process_tile, tiles, torch.device("cpu"))) == tiles
    assert running_counts[0] == 1
    assert max(running_counts) == 2
