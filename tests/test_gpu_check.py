"""Tests of the pass criteria and failure modes of `make gpu`, without running its commands."""

import json
import subprocess
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import gpu


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_check_exits_immediately_without_gpu(monkeypatch, capfd):
    monkeypatch.setattr("sys.argv", ["gpu.py", "nowhere"])
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    assert "finds no GPU" in capfd.readouterr().err


@pytest.mark.skipif(not hasattr(gpu.os, "killpg"), reason="needs process groups")
def test_command_is_terminated_at_deadline(tmp_path):
    with pytest.raises(subprocess.TimeoutExpired):
        gpu.GpuCheck(Namespace(), tmp_path, time.monotonic() + 0.2).run_python(
            "-c", "import time; time.sleep(60)"
        )


@pytest.mark.parametrize(
    ("changed_pixel_count", "miou", "passes"), [(4, 76, True), (6, 80, False), (0, 74, False)]
)
def test_check_requires_cpu_and_gpu_results_to_agree(
    tmp_path, monkeypatch, changed_pixel_count, miou, passes
):
    def run_fake_script(check, script, *arguments, quiet):
        settings = dict(argument.split("=") for argument in arguments)
        output, on_cpu = Path(settings["output"]), settings["device"] == "cpu"
        (output / "masks").mkdir(parents=True, exist_ok=True)
        scores = {"test": {"full": {"miou": 80 if on_cpu else miou}}}
        (output / "metrics.json").write_text(json.dumps(scores))
        mask = np.arange(1000).reshape(20, 50) < (0 if on_cpu else changed_pixel_count)
        Image.fromarray(mask).save(output / "masks/a.png")

    (source := tmp_path / "data/vnc").mkdir(parents=True)
    (source / "test.txt").write_text("a")
    monkeypatch.setattr(gpu.GpuCheck, "run_python", run_fake_script)
    check = gpu.GpuCheck(Namespace(data=source.parent, device="cuda", images=1, settings=[]), tmp_path, 0)
    if passes:
        assert "99.60 %" in check.compare_masks("vnc")
    else:
        with pytest.raises(gpu.CheckFailedError, match="the limits are"):
            check.compare_masks("vnc")
