"""Ranks of a distributed job, forked from a server that has already imported the commands and run them once.

A new interpreter would take longer to import the libraries and load the kernels than a test takes to run.
"""

import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

RANK_COUNT = 2
TIMEOUT_SECONDS = 240


def run_ranks(script, *arguments):
    """Run `script` on two ranks with the variables that torchrun sets, and return the result of each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.cli.warm_up"])
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(RANK_COUNT),
    }
    command = list(map(str, (script, *arguments)))
    with tempfile.TemporaryDirectory() as directory:
        logs = [[Path(directory, f"{rank}.{name}") for name in ("out", "err")] for rank in range(RANK_COUNT)]
        processes = [
            context.Process(
                target=_run_script,
                args=(command, environment | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)), paths),
            )
            for rank, paths in enumerate(logs)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(TIMEOUT_SECONDS)
                assert process.exitcode is not None, "a rank did not exit"
        finally:
            for process in filter(context.Process.is_alive, processes):
                process.kill()
        return [
            subprocess.CompletedProcess(command, process.exitcode, *map(Path.read_text, paths))
            for process, paths in zip(processes, logs, strict=True)
        ]


def _run_script(command, environment, log_paths):
    for descriptor, path in enumerate(log_paths, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
