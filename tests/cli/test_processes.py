"""The commands as subprocesses: signals, worker processes and imports."""

import math
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from jcas_torch.cli.infer import multiprocess
from jcas_torch.runtime.processes import map_in_processes
from tests.cli.commands import (
    assert_success,
    make_train_arguments,
    read_file_tree,
    read_summary,
    run_infer_command,
    run_train_command,
)
from tests.data.builders import save_image
from tests.scenes import make_scene

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs process groups")

REPOSITORY_ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 120
"""The time after which a subprocess is considered hung."""

FORBIDDEN_IMPORTS = (
    "clarabel cv2 jinja2 kornia matplotlib pooch rich skimage sklearn tifffile timm torchvision triton"
)
"""Slow-to-import libraries that inference with the default model must not import."""

BLOCKING_TRAIN_SCRIPT = """
import multiprocessing, signal, time
from jcas_torch import Segmenter
from jcas_torch.cli.train.command import main
from tests.workers import start_graph_cut_workers

signal.signal(signal.SIGINT, signal.default_int_handler)
fit_field = Segmenter.fit_field

def fit_field_and_block(model, out_of_fold, seed):
    fit_field(model, out_of_fold, seed)
    start_graph_cut_workers()
    print("workers", len(multiprocessing.active_children()), flush=True)
    while True:  # A single long sleep would miss a signal delivered just before it.
        time.sleep(0.05)

Segmenter.fit_field = fit_field_and_block
main()
"""
"""Runs train.py with two worker processes, and blocks before saving the model while they are alive."""


@pytest.fixture
def blocked_process(dataset_directory, output_directory):
    command = [
        sys.executable,
        "-c",
        BLOCKING_TRAIN_SCRIPT,
        *make_train_arguments(dataset_directory, output_directory),
    ]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(
        command, cwd=REPOSITORY_ROOT, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            line = next((line for line in process.stdout if line.startswith("workers")), None)
            assert line, process.stderr.read()
            assert int(line.split()[1]) > 0
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for_process_tree(process):
    """Return whether `process` and its workers exit before the timeout.

    Workers inherit standard output, so the pipe closes only after the last one exits.
    """
    return bool(select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]) and not process.stdout.read()


def can_resume_training(dataset_directory, output_directory, run_directory):
    stdout = assert_success(run_train_command(dataset_directory, output_directory))
    return (
        "Resuming" in stdout
        and read_file_tree(output_directory)["model.safetensors"]
        == read_file_tree(run_directory)["model.safetensors"]
    )


def test_sigint_terminates_all_processes(blocked_process, dataset_directory, output_directory, run_directory):
    os.killpg(blocked_process.pid, signal.SIGINT)
    assert wait_for_process_tree(blocked_process)
    assert blocked_process.wait() == 130
    assert "Interrupted.\n" in blocked_process.stderr.read()
    assert can_resume_training(dataset_directory, output_directory, run_directory)


def test_workers_exit_when_parent_is_killed(
    blocked_process, dataset_directory, output_directory, run_directory
):
    blocked_process.kill()
    assert wait_for_process_tree(blocked_process)
    assert can_resume_training(dataset_directory, output_directory, run_directory)


@pytest.mark.usefixtures("three_threads")
def test_multiprocess_inference_matches_single_process(run_directory, tmp_path, monkeypatch):
    image_directory, image_count = tmp_path / "images", 2 * multiprocess.MIN_IMAGES_PER_PROCESS
    for seed in range(1, image_count):
        save_image(make_scene(seed)[0], image_directory / f"{seed}.png")
    image_bytes = (image_directory / "1.png").read_bytes()
    (image_directory / "0 cut short.png").write_bytes(image_bytes[: len(image_bytes) // 2])
    serial_result = run_infer_command(run_directory, image_directory, tmp_path / "alone", "overlays=true")

    parent_paths, segment_chunk = [], multiprocess._segment_chunk
    monkeypatch.setattr(
        multiprocess,
        "_segment_chunk",
        lambda *arguments: parent_paths.extend(arguments[-1]) or segment_chunk(*arguments),
    )
    parallel_result = run_infer_command(run_directory, image_directory, tmp_path / "shared", "overlays=true")
    # The worker receives the first two chunks, and the parent must not repeat them.
    assert parent_paths
    assert set(parent_paths).isdisjoint(
        sorted(image_directory.iterdir())[: 2 * multiprocess.IMAGES_PER_CHUNK]
    )
    assert serial_result.status == parallel_result.status == 1
    assert f"1 of {image_count} images failed" in parallel_result.err
    assert read_file_tree(tmp_path / "shared").keys() == read_file_tree(tmp_path / "alone").keys()
    assert read_file_tree(tmp_path / "shared" / "masks") == read_file_tree(tmp_path / "alone" / "masks")
    assert read_summary(tmp_path / "shared") == read_summary(tmp_path / "alone")


@pytest.mark.parametrize("failing_function", [os._exit, math.log], ids=["dies", "raises"])
def test_failed_worker_task_is_retried_in_parent(failing_function):
    assert sorted(map_in_processes(failing_function, abs, range(-20, 0), worker_count=1)) == list(
        range(1, 21)
    )


def test_inference_supports_ascii_terminal_and_avoids_slow_imports(
    run_directory, dataset_directory, tmp_path
):
    output_directory, ascii_environment = tmp_path / "café", os.environ | {"PYTHONIOENCODING": "ascii"}
    arguments = (
        f"checkpoint={run_directory / 'model.safetensors'}",
        f"input={dataset_directory / 'images'}",
        f"output={output_directory}",
    )
    command = [sys.executable, "-X", "importtime", REPOSITORY_ROOT / "infer.py", *arguments, "device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True, env=ascii_environment)
    assert result.returncode == 0, result.stderr[-1000:]
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jcas_torch.segmenter" in imported_modules
    assert len(read_file_tree(output_directory / "masks")) == 6
    assert imported_modules.isdisjoint(FORBIDDEN_IMPORTS.split())
