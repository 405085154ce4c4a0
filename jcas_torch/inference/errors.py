"""Errors that affect one image and need not stop a batch: invalid input and exhausted memory."""

import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from tqdm.auto import tqdm

from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import add_path_to_errors


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert host and GPU out-of-memory errors, and the death of a worker process, to `InputError`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InputError("the GPU is out of memory; free it, or use smaller images or device=cpu") from error
    except BrokenExecutor as error:
        raise InputError(
            "a graph-cut worker died, probably out of memory; set LOKY_MAX_CPU_COUNT=1 to disable workers"
        ) from error
    except (MemoryError, RuntimeError) as error:
        # torch raises a plain RuntimeError when a CPU allocation fails.
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise InputError("the machine is out of memory; use smaller images") from error


@contextmanager
def skip_on_error(path: Path) -> Iterator[None]:
    """Print and suppress an `InputError` or out-of-memory error that the block raises for `path`."""
    try:
        with add_path_to_errors(path), translate_memory_errors():
            yield
    except InputError as error:
        tqdm.write(f"error: {error}", sys.stderr)
