import sys

import pytest

from tests.cli.commands import run_command


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model=jcas", "takes hybrid or dino"),
        ("input=nowhere", "no such directory"),
        ("model=dino", "needs a display"),
    ],
)
def test_paint_startup_error_prints_one_line(tmp_path, monkeypatch, setting, message):
    monkeypatch.setattr(sys, "platform", "linux")
    for name in "DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM":
        monkeypatch.delenv(name, raising=False)
    result = run_command("paint", f"input={tmp_path}", "device=cpu", setting)
    assert result.status == 1
    assert message in result.err
    assert result.err.count("\n") == 1


def test_missing_napari_error_includes_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "offscreen")
    monkeypatch.setitem(sys.modules, "napari", None)
    result = run_command("paint", f"input={tmp_path}", "device=cpu")
    assert result.status == 1
    assert result.err.startswith("error: jcas-paint: needs napari")
    assert 'pip install "jcas-torch[napari]"' in result.err
