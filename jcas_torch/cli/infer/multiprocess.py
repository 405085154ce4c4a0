"""Multiprocess inference for many small images, whose run time is mostly Python code that holds the GIL."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import batched, chain
from pathlib import Path

import torch
from tqdm.auto import tqdm

from jcas_torch.cli.config import install_warning_formatter
from jcas_torch.cli.infer.matching import ImageTask
from jcas_torch.errors import InputError
from jcas_torch.inference.batch import FileResult, segment_flat_images
from jcas_torch.inference.source import SegmentationOptions
from jcas_torch.io.pixel_size import compute_resampled_size
from jcas_torch.io.raster import NO_HEADER, ImageHeader
from jcas_torch.io.registry import read_stored_geometry
from jcas_torch.runtime.heap import retain_heap
from jcas_torch.runtime.processes import map_in_processes
from jcas_torch.runtime.scheduler import WorkEstimate
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.segmenter import Segmenter
from jcas_torch.utils.filesystem import compute_digest

MAX_SMALL_IMAGE_BYTES = 200 << 20
"""The largest per-image memory estimate (about 0.4 megapixels) for multiprocess inference."""

MIN_IMAGES_PER_PROCESS, MAX_PROCESSES = 50, 8
"""Starting a process takes as long as segmenting `MIN_IMAGES_PER_PROCESS` images, and uses about 0.5 GiB."""

IMAGES_PER_CHUNK = 4
"""The number of images in each chunk that is dispatched to a process."""

StylesByPath = Mapping[Path, str | None]


def segment_images_in_parallel(
    model: Segmenter, checkpoint: Path, options: SegmentationOptions, tasks: Mapping[Path, ImageTask]
) -> Iterator[FileResult]:
    """Like `segment_flat_images`, but in arbitrary order. Workers load `model` from `checkpoint`."""
    styles = {path: task.cache_key.style for path, task in tasks.items()}
    # Probability maps are too large to buffer in the inter-process pipes.
    can_parallelize = (
        model.device.type == "cpu"
        and options.detail != "probabilities"
        and _get_process_count(len(tasks)) > 1
    )
    small_paths = [
        path
        for path in tasks
        if can_parallelize and _is_small_image(path, tasks[path].mask_writer.header, model)
    ]
    if (process_count := _get_process_count(len(small_paths))) > 1:
        chunks = [
            {path: styles.pop(path) for path in paths} for paths in batched(small_paths, IMAGES_PER_CHUNK)
        ]
        model_digest = tasks[small_paths[0]].cache_key.model
        worker_function = partial(_segment_chunk_in_worker, checkpoint, model_digest, options)
        local_function = partial(_segment_chunk, model, options)
        yield from chain.from_iterable(
            map_in_processes(worker_function, local_function, chunks, process_count - 1)
        )
    yield from segment_flat_images(model, options, styles)


def _get_process_count(image_count: int) -> int:
    return min(torch.get_num_threads(), MAX_PROCESSES, image_count // MIN_IMAGES_PER_PROCESS)


def _is_small_image(path: Path, header: ImageHeader, model: Segmenter) -> bool:
    with suppress(InputError):
        stored_size = read_stored_geometry(path).size if header == NO_HEADER else header.size
        size = max(
            stored_size,
            compute_resampled_size(stored_size, header.pixel_size, model.standard.pixel_size),
            key=sum,
        )
        # Count each channel as a class in the estimate: it takes at least as much memory.
        return (
            WorkEstimate(size, len(model.classes) + header.channel_count).memory_bytes
            <= MAX_SMALL_IMAGE_BYTES
        )
    return False


def _segment_chunk(model: Segmenter, options: SegmentationOptions, chunk: StylesByPath) -> list[FileResult]:
    """Segment `chunk` on one thread.

    Limiting only torch's operations would leave the kernels' thread pool using the other processes' cores.
    """
    with use_single_thread(limit_kernels=True):
        return list(segment_flat_images(model, options, chunk))


def _segment_chunk_in_worker(
    checkpoint: Path, model_digest: str, options: SegmentationOptions, chunk: StylesByPath
) -> list[FileResult]:
    return _segment_chunk(_load_worker_model(checkpoint, model_digest), options, chunk)


@cache
def _load_worker_model(checkpoint: Path, model_digest: str) -> Segmenter:
    retain_heap()
    install_warning_formatter()
    tqdm.set_lock(threading.RLock())  # The default lock is a semaphore, which a terminated worker leaks.
    model = Segmenter.load(checkpoint)
    if compute_digest(checkpoint) != model_digest:
        raise InputError(f"{checkpoint}: has changed since the command began")
    return model
