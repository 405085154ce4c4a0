"""Kernel compilation with a writable, read-only, full or stale cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]

KERNEL_SCRIPT = """
import sys
from jcas_torch.runtime.jit import compile_kernel, inline_function

@inline_function
def add_step(x):
    return x + {step}

@compile_kernel
def compute_result(x):
    return 2 * add_step(x)

if "full" in sys.argv:  # The size limit admits Numba's index file, but not the compiled code.
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
print(compute_result(1), sum(compute_result.stats.cache_hits.values()))
assert "torch" not in sys.modules
"""


@pytest.fixture
def script_runner(tmp_path):
    """Return a function that reports the kernel's result, the cache hit count and the cache warning count."""

    def run_script(step, *arguments, cache=tmp_path / "cache"):
        script, source = tmp_path / "kernels.py", KERNEL_SCRIPT.format(step=step)
        if not script.exists() or script.read_text() != source:
            script.write_text(source)
        environment = {
            "NUMBA_CACHE_DIR": str(cache),
            "XDG_CACHE_HOME": str(cache),
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        command = [sys.executable, script, *arguments]
        process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return *map(int, process.stdout.split()), process.stderr.count("read-only or full")

    return run_script


def test_second_run_loads_kernel_from_cache(script_runner):
    assert [script_runner(1), script_runner(1)] == [(4, 0, 0), (4, 1, 0)]


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME only applies on Linux")
def test_kernels_run_without_writable_cache_directory(script_runner, tmp_path):
    # A regular file at the cache directory's path blocks writes even for root.
    (blocked_path := tmp_path / "__pycache__").touch()
    assert script_runner(1, cache=blocked_path) == (4, 0, 1)


@pytest.mark.skipif(os.name != "posix", reason="requires RLIMIT_FSIZE")
def test_full_cache_warns_and_never_loads_stale_code(script_runner):
    script_runner(1)
    assert [script_runner(10, "full"), script_runner(10)] == [(22, 0, 1), (22, 0, 0)]


@pytest.mark.parametrize(
    "statement", ["from jcas_torch.inlined import add_step", "from jcas_torch import inlined"]
)
def test_a_change_in_a_transitively_imported_module_invalidates_the_cache(tmp_path, statement):
    package = tmp_path / "jcas_torch"
    (package / "runtime").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(REPOSITORY_ROOT / "jcas_torch/runtime/jit.py", package / "runtime")
    header = "from jcas_torch.runtime.jit import compile_kernel, inline_function\n"
    (package / "inlined.py").write_text(
        f"{header}from jcas_torch.step import STEP\n@inline_function\ndef add_step(x): return x + STEP"
    )
    call = "add_step(x)" if "add_step" in statement else "inlined.add_step(x)"
    (tmp_path / "kernel.py").write_text(
        f"{header}{statement}\n@compile_kernel\ndef kernel(x): return {call}\n"
        "print(kernel(1), sum(kernel.stats.cache_hits.values()))"
    )

    def run_with_step(step):
        (package / "step.py").write_text(f"STEP = {step}")
        return subprocess.check_output([sys.executable, "-B", tmp_path / "kernel.py"], text=True).strip()

    assert [run_with_step(1), run_with_step(1), run_with_step(5)] == ["2 0", "2 1", "6 0"]
