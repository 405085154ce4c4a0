"""Ctrl-C (SIGINT) handling during start-up."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jcas_torch.cli.interrupts import handle_interrupt

REPOSITORY_ROOT = Path(__file__).parents[2]

INTERRUPT_SCRIPT_TEMPLATE = """
import runpy, signal, sys

def raise_interrupt(event, arguments):
    if event == "import" and arguments[0] == {library!r}:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pass  # Some extension modules suppress it like this.

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(raise_interrupt)
{start}
"""


def build_launch_code(command):
    """Return Python source that starts `command`, a repository script or an installed console script."""
    if command.endswith(".py"):
        return f"runpy.run_path({command!r}, run_name='__main__')"
    scripts = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]
    module, function = scripts[command].split(":")
    return f"from {module} import {function}; {function}()"


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("library", ["hydra", "torch"])
@pytest.mark.parametrize("command", ["train.py", "infer.py", "jcas-train", "jcas-infer"])
def test_sigint_during_imports_prints_one_line(command, library):
    script = INTERRUPT_SCRIPT_TEMPLATE.format(library=library, start=build_launch_code(command))
    arguments = [sys.executable, "-c", script, "checkpoint=.", "input=."]
    result = subprocess.run(arguments, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "Interrupted.\n")


def test_interrupt_is_detected_in_exception_context(capsys):
    with pytest.raises(SystemExit, match="130"), handle_interrupt():
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise ImportError("the extension failed to load") from None
    assert capsys.readouterr().err == "Interrupted.\n"


def test_other_exceptions_propagate():
    with pytest.raises(ImportError), handle_interrupt():
        raise ImportError
