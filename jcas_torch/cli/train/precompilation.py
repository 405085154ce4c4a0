"""Background compilation. Numba compiles on one thread, so workers fill its cache with the later kernels."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch
from numba.core import event

from jcas_torch.boosting.kernels import cpu
from jcas_torch.boosting.kernels.backend import WordChannels, WordMaps
from jcas_torch.field.random_field import RandomField
from jcas_torch.field.settings import FieldSettings
from jcas_torch.runtime.processes import ProcessPool
from jcas_torch.unary.pixel import training
from jcas_torch.unary.pixel.network import MultilayerPerceptron


def compile_vote_kernel() -> None:
    """Apply one weak learner to one cell. The booster's other kernels are needed before a worker starts."""
    maps = WordMaps.from_maps([torch.zeros(1, 1, 1, dtype=torch.uint8)])
    channels = WordChannels(torch.tensor([0]), torch.ones(1, 256, dtype=torch.uint8))
    features, ones = torch.tensor([[0, 0, 0, 1, 1]]), torch.ones(1, 1)
    cpu.add_votes(torch.zeros(1, 1), maps, channels, features, ones[0], ones, ones)


def compile_network_kernels() -> None:
    """Train a perceptron for one step, with the argument types of a real fit."""
    config, generator = replace(training.SCRIBBLE_TRAINING_CONFIG, steps=1), torch.Generator()
    rows, labels = torch.eye(2), torch.arange(2)
    tables = training.generate_augmentation_tables(torch.ones(2), labels < 0, 0, 2, config, generator)
    batches = training.BalancedBatchSampler(labels, labels + 1, config).generate_batches(
        rows, tables, generator
    )
    MultilayerPerceptron().fit(batches, rows[0], 2, config, generator)


def compile_field_kernels() -> None:
    """Fit a field with the terms of the default model to one small random image."""
    images = torch.rand(1, 3, 48, 48, generator=torch.Generator())
    RandomField(3, FieldSettings(appearance=True)).fit(images, images, images.argmax(1))


COMPILATION_JOBS = compile_vote_kernel, compile_network_kernels, compile_field_kernels
"""In the order in which training needs their kernels."""


class _CacheMissListener(event.Listener):
    """Calls `callback` once, when Numba first compiles a function that is not in its cache."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self.pending_callbacks = [callback]

    def on_start(self, event: event.Event) -> None:
        if self.pending_callbacks:  # Numba's compiler lock serialises the events.
            self.pending_callbacks.pop()()

    def on_end(self, event: event.Event) -> None:
        pass


@contextmanager
def compile_in_background() -> Iterator[None]:
    """Run `COMPILATION_JOBS` on the spare cores, from the first cache miss until the block exits.

    A job that fails or is terminated only costs time: this process compiles whatever is not cached.
    """
    worker_count = min(len(COMPILATION_JOBS), torch.get_num_threads() - 1)

    def start_workers() -> None:
        if worker_count:
            executor = cleanup_stack.enter_context(ThreadPoolExecutor(worker_count))
            pool = cleanup_stack.enter_context(closing(ProcessPool(worker_count)))
            for job in COMPILATION_JOBS:
                executor.submit(pool.call_worker, _run_job, job)

    with (
        ExitStack() as cleanup_stack,
        event.install_listener("numba:compile", _CacheMissListener(start_workers)),
    ):
        yield


def _run_job(job: Callable[[], None]) -> None:
    torch.set_num_threads(1)
    with warnings.catch_warnings(action="ignore"):  # The parent process reports an unwritable cache.
        job()
