"""Reduced precisions are disabled inside `use_full_precision`, and the caller's are restored on exit."""

import subprocess
import sys
import threading

import pytest
import torch

from jcas_torch.runtime.precision import use_full_precision

PRECISION_SCRIPT = """
import os, torch
from torch import backends
from jcas_torch.runtime.precision import use_full_precision

OPERATIONS = "cuda.matmul", "cudnn.conv", "mkldnn.matmul", "mkldnn.conv"
FLAGS = [f"backends.{name}.fp32_precision" for name in OPERATIONS]
LEGACY_FLAGS = ["torch.get_float32_matmul_precision()", "backends.cuda.matmul.allow_tf32"]
OTHER_FLAGS = ["backends.fp32_precision", "backends.cudnn.rnn.fp32_precision", "backends.cudnn.allow_tf32"]

def read_flag(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "mixed"

def read_state():
    return list(map(read_flag, FLAGS + LEGACY_FLAGS + OTHER_FLAGS))

for choice in [
    "pass",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.fp32_precision = backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('high'); backends.mkldnn.matmul.fp32_precision = 'bf16'",
]:
    if os.fork():
        assert os.wait()[1] == 0, choice
        continue
    exec(choice)
    before = read_state()
    with backends.flags(fp32_precision="ieee"):
        inherited = read_state()
    with use_full_precision():
        assert list(map(read_flag, FLAGS + LEGACY_FLAGS)) == ["ieee"] * 4 + ["highest", False], read_state()
    assert read_state() == before, (read_state(), before)
    with backends.flags(fp32_precision="ieee"):
        assert read_state() == inherited, (read_state(), inherited)
    os._exit(0)
"""
"""Each precision setting runs in a forked process, since torch cannot reset its flags to their defaults."""


@pytest.fixture
def medium_precision():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.skipif(sys.platform != "linux", reason="requires os.fork on Linux")
def test_every_reduced_precision_is_disabled_and_restored():
    process = subprocess.run([sys.executable, "-c", PRECISION_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.usefixtures("medium_precision")
def test_last_thread_to_exit_restores_precision():
    entered, may_exit = threading.Event(), threading.Event()

    def hold_context():
        with use_full_precision():
            entered.set()
            may_exit.wait()

    thread = threading.Thread(target=hold_context, daemon=True)
    with use_full_precision():
        thread.start()
        entered.wait()
    precision_while_held = torch.get_float32_matmul_precision()
    may_exit.set()
    thread.join()
    assert (precision_while_held, torch.get_float32_matmul_precision()) == ("highest", "medium")


@pytest.mark.usefixtures("medium_precision")
def test_reference_count_handles_nesting_and_exceptions():
    with use_full_precision():
        with pytest.raises(KeyError), use_full_precision():
            raise KeyError
        assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_float32_matmul_precision() == "medium"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("medium_precision")
def test_cuda_matmul_and_convolution_use_full_precision(generator):
    image, weights = torch.randn(2, 64, 64, 16, 16, generator=generator)
    for operation in torch.matmul, lambda a, b: torch.conv2d(a, b[..., :3, :3]):
        with use_full_precision():
            actual = operation(image.cuda(), weights.cuda()).cpu()
        expected = operation(image.double(), weights.double())
        assert (actual - expected).norm() < 2e-5 * expected.norm()
