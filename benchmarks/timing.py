"""Time and memory measurement of commands.

Imports are minimal, because Linux includes a process's peak memory in that of its children.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

REPOSITORY_ROOT = Path(__file__).parents[1]


class ResourceUsage(NamedTuple):
    seconds: float
    peak_gib: float
    """The process's peak resident memory, in GiB."""
    cpu_seconds: float = 0
    """The process's CPU time, which other load on the machine affects little."""


def run_python(*arguments: object, environment: Mapping[str, str] | None = None) -> ResourceUsage:
    """Run Python with `arguments` in the repository root, and return its resource usage on exit."""
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    variables = {**os.environ, **(environment or {})}
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, env=variables, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return ResourceUsage(
        time.perf_counter() - start, usage.ru_maxrss / 2**20, usage.ru_utime + usage.ru_stime
    )


def call_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, called in a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
