"""GUI tests of the dock widget in napari. They are skipped without a display; `xvfb-run` provides one."""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

if sys.platform == "linux" and "DISPLAY" not in os.environ:
    pytest.skip("needs a display", allow_module_level=True)

import napari
import npe2
import psutil
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QFileDialog, QInputDialog, QMessageBox

from jcas_torch import FolderDataset, InputError, LiveSegmenter
from jcas_torch.data.results.reader import read_results
from jcas_torch.napari_plugin.scribble_store import ScribbleStore, read_slice_step
from jcas_torch.napari_plugin.subprocess_runner import CommandRunner
from jcas_torch.napari_plugin.widget import Panel
from tests.cli.commands import assert_success, make_small_model_arguments, run_command
from tests.data.builders import save_image
from tests.napari_plugin.conftest import IMAGE_SIZE
from tests.napari_plugin.gui_driver import GuiDriver
from tests.scenes import make_scene, read_image_array

REPOSITORY_ROOT = Path(__file__).parents[2]
CLASS_NAMES = ["lawn", "brick", "pond"]
IMAGE, MASK = make_scene(0, size=IMAGE_SIZE)

SIGKILL_SCRIPT = """
import os, signal, sys, napari
from qtpy.QtWidgets import QApplication
from jcas_torch.cli.main import launch_painting
from jcas_torch.napari_plugin.widget import Panel
from tests.napari_plugin.gui_driver import GuiDriver

def paint_and_kill():
    [panel] = (widget for widget in QApplication.allWidgets() if isinstance(widget, Panel))
    driver = GuiDriver(napari.current_viewer(), panel)
    driver.wait_until(lambda: driver.layers)
    for row, name in (20, "first"), (50, "second"), (80, "last"):
        driver.add_class(name)
        driver.drag_mouse((row, 10), (row, 100))
    os.kill(os.getpid(), signal.SIGKILL)

napari.run = paint_and_kill
launch_painting()
"""

BUSY_WORKER_SCRIPT = """
import pathlib, sys
from jcas_torch.runtime.processes import ProcessPool

code = f"import os, pathlib; pathlib.Path({sys.argv[1]!r}, str(os.getpid())).touch(); sum(range(10**15))"
ProcessPool(1).call_worker(exec, code)
"""
"""A command whose worker holds the GIL, as a graph cut does. It creates a file named after its process id."""


@pytest.fixture(scope="module")
def viewer():
    viewer = napari.Viewer()
    gc.freeze()  # As in jcas-paint: napari collects garbage for each layer that it removes.
    yield viewer
    viewer.close()
    gc.unfreeze()


@pytest.fixture(autouse=True)
def slot_exception_guard(viewer, monkeypatch):
    """Fail on exceptions in slots, which Qt only prints."""
    exceptions = []
    monkeypatch.setattr(sys, "excepthook", lambda error_type, error, traceback: exceptions.append(error))
    yield
    viewer.layers.clear()
    assert not exceptions


@pytest.fixture
def driver(viewer):
    panel = Panel(viewer, train_arguments=make_small_model_arguments())
    dock = viewer.window.add_dock_widget(panel)
    yield GuiDriver(viewer, panel)
    viewer.window.remove_dock_widget(dock)


@pytest.fixture
def prediction_gate(monkeypatch):
    """Events (entered, released): a prediction sets `entered`, and then blocks until `released` is set."""
    entered, released, predict = threading.Event(), threading.Event(), LiveSegmenter.predict_with_uncertainty

    def predict_after_release(*arguments):
        entered.set()
        released.wait()
        return predict(*arguments)

    monkeypatch.setattr(LiveSegmenter, "predict_with_uncertainty", predict_after_release)
    released.set()
    yield entered, released
    released.set()


@pytest.fixture
def confirmed_dialogs(monkeypatch):
    monkeypatch.setattr(QMessageBox, "question", lambda *_: QMessageBox.StandardButton.Yes)


def register_plugin():
    if "jcas-torch" in (plugins := npe2.PluginManager.instance()):  # Another checkout may be installed.
        plugins.unregister("jcas-torch")
    plugins.register(npe2.PluginManifest.from_file(REPOSITORY_ROOT / "jcas_torch/napari_plugin/napari.yaml"))


def run_in_process(runner, entry_point, settings, success_message):
    """Replace `CommandRunner.start_command`, to save the start-up time of a subprocess."""
    runner.entry_point = entry_point
    assert_success(run_command("train" if entry_point == "launch_training" else "infer", *settings))
    runner.completed.emit(success_message)


def get_image_texts(panel):
    return [panel.image_selector.itemText(index) for index in range(panel.image_selector.count())]


def get_score_rows(panel):
    table = panel.score_table.table
    return [[table.item(row, column).text() for column in range(3)] for row in range(table.rowCount())]


@pytest.mark.usefixtures("confirmed_dialogs")
def test_paint_train_segment_and_correct_end_to_end(driver, root, monkeypatch):
    panel, output_directory = driver.panel, root.with_name("data_results") / "segmented"
    driver.open_directory(root)
    driver.paint_each_class(MASK, CLASS_NAMES)
    assert (driver.layers.prediction_layer.data == MASK + 1).mean() > 0.85
    driver.click_button(panel.uncertainty_checkbox)
    assert driver.layers.uncertainty_layer.visible
    assert driver.layers.uncertainty_layer.data.any()

    driver.click_button(panel.suggest_button)
    driver.wait_until(panel.image_selector.currentIndex)
    driver.wait_for_prediction()
    mask = make_scene(panel.image_selector.currentIndex(), size=IMAGE_SIZE)[1]
    assert (driver.layers.prediction_layer.data == mask + 1).mean() > 0.8
    assert driver.layers.uncertainty_layer.visible
    driver.select_class(0)
    driver.drag_mouse((2, 52), (90, 52))

    driver.click_button(panel.train_button)
    driver.click_button(panel.cancel_button)
    driver.wait_until(panel.train_button.isEnabled)
    assert panel.message_label.text() == "Cancelled."
    with monkeypatch.context() as patch:
        patch.setattr(CommandRunner, "start_command", run_in_process)
        driver.click_button(panel.train_button)
    assert "data_results" in panel.message_label.text()
    driver.click_button(panel.segment_button)
    driver.wait_until(panel.result_checkbox.isChecked)
    assert "data_results" in panel.message_label.text()
    assert (read_image_array(output_directory / "masks/a.png") == MASK + 1).mean() > 0.85
    assert FolderDataset(root).classes == CLASS_NAMES
    assert len(FolderDataset(root)) == 2
    assert [row[0] for row in get_score_rows(panel)] == CLASS_NAMES
    assert all(row[2].isdigit() for row in get_score_rows(panel))

    index = 3 - panel.image_selector.currentIndex()
    stem = "abc"[index]
    panel.image_selector.activated.emit(index)
    driver.wait_until(lambda: panel.controller.index == index and panel.result_checkbox.isChecked())
    assert np.array_equal(
        driver.layers.result_layer.data, read_image_array(output_directory / f"masks/{stem}.png")
    )
    assert not driver.layers.prediction_layer.visible
    driver.select_class(2)
    driver.drag_mouse((92, 5), (92, 20))
    driver.wait_until(lambda: f"{stem} (corrected)" in get_image_texts(panel))
    assert read_image_array(output_directory / f"masks/{stem}.png")[92, 10] == 3
    assert not driver.layers.stroke_array.any()
    assert get_score_rows(panel)[2][2] == "–"
    driver.add_class("path")
    driver.drag_mouse((92, 5), (92, 20))
    assert "no class 'path'" in panel.message_label.text()
    assert driver.layers.result_layer.data[92, 10] == 3

    training_settings = []
    monkeypatch.setattr(
        CommandRunner, "start_command", lambda *arguments: training_settings.extend(arguments[2])
    )
    driver.click_button(panel.train_button)
    assert f"dataset.corrections={output_directory}" in training_settings
    driver.viewer.layers.selection.active = driver.layers.strokes_layer
    assert driver.layers.prediction_layer.visible
    assert not panel.result_checkbox.isChecked()
    driver.click_button(panel.discard_button)
    assert stem in get_image_texts(panel)
    assert not driver.layers.result_layer

    register_plugin()
    [layer] = driver.viewer.open(output_directory / "masks/a.png", plugin="jcas-torch")
    assert isinstance(layer, napari.layers.Labels)
    layer.data[:9] = 2
    layer.save(str(output_directory / "masks/a.png"))
    result = read_results(output_directory).results[0]
    assert result.is_corrected
    assert np.array_equal(result.open_labels() + 1, layer.data)


def test_command_error_is_displayed_without_traceback(driver, root):
    driver.open_directory(root)
    driver.click_button(driver.panel.train_button)
    driver.wait_until(driver.panel.train_button.isEnabled)
    assert "contains no labels" in driver.panel.message_label.text()
    assert "Traceback" not in driver.panel.message_label.text()


def test_cancel_kills_busy_worker_processes(driver, tmp_path):
    runner = driver.panel.command_runner
    runner.setWorkingDirectory(str(REPOSITORY_ROOT))
    runner.start(sys.executable, ["-c", BUSY_WORKER_SCRIPT, str(tmp_path)])
    driver.wait_until(lambda: any(tmp_path.iterdir()))
    worker = psutil.Process(int(next(tmp_path.iterdir()).name))
    runner.cancel_command()
    driver.wait_until(lambda: driver.panel.message_label.text() == "Cancelled.")
    with suppress(psutil.NoSuchProcess):
        try:
            driver.wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
        finally:
            worker.kill()


@pytest.mark.usefixtures("confirmed_dialogs")
def test_class_probability_is_shown_and_class_is_deleted(driver, root):
    panel = driver.panel
    driver.open_directory(root)
    assert get_image_texts(panel) == ["a", "b", "c"]
    driver.paint_each_class(MASK, CLASS_NAMES)
    assert get_image_texts(panel) == ["a (strokes)", "b", "c"]
    driver.click_button(panel.probability_checkbox)
    for row in 2, 1:
        driver.select_class(row)
        driver.wait_until(
            lambda row=row: ((driver.layers.probability_layer.data > 0.5) == (row == MASK)).mean() > 0.9
        )
    strokes = driver.layers.stroke_array.copy()
    driver.click_button(panel.delete_class_button)
    driver.wait_until(lambda: driver.layers)
    driver.wait_for_prediction()
    assert np.array_equal(driver.layers.stroke_array, strokes * (strokes != 2))
    assert np.unique(driver.layers.prediction_layer.data).tolist() == [1, 3]
    assert panel.class_list.count() == 2
    assert FolderDataset(root).classes == ["lawn", "pond"]


def test_undo_and_class_rename_persist_after_reopening(driver, root):
    driver.open_directory(root)
    driver.paint_each_class(MASK, CLASS_NAMES)
    strokes = driver.layers.stroke_array.copy()
    driver.drag_mouse((90, 5), (90, 110))
    driver.wait_for_prediction()
    assert driver.layers.prediction_layer.data[90, 50] == 3
    QTest.keyClick(driver.gl_widget, Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    driver.wait_for_prediction()
    assert driver.layers.prediction_layer.data[90, 50] == 1
    driver.panel.class_list.item(1).setText("<b>wall")

    driver.open_directory(root)
    assert np.array_equal(driver.layers.stroke_array, strokes)
    assert (driver.layers.prediction_layer.data == MASK + 1).mean() > 0.85
    assert driver.panel.class_list.item(1).text() == "<b>wall"


def test_painting_and_saving_do_not_block_on_prediction(driver, root, prediction_gate):
    entered, released = prediction_gate
    driver.open_directory(root)
    driver.paint_each_class(MASK, CLASS_NAMES)
    entered.clear()
    released.clear()
    driver.drag_mouse((90, 5), (90, 20))
    driver.wait_until(entered.is_set)
    driver.drag_mouse((90, 90), (90, 110))
    driver.wait_until(lambda: read_image_array(root / "scribbles/a.png")[90, 100] == 3)
    # Switch images while a prediction for the current image is in progress.
    QTest.keyClick(driver.panel.image_selector, Qt.Key.Key_Down)
    released.set()
    driver.wait_until(lambda: driver.panel.controller.index == 1)
    driver.wait_for_prediction()
    current_accuracy, stale_accuracy = (
        (driver.layers.prediction_layer.data == make_scene(seed, size=IMAGE_SIZE)[1] + 1).mean()
        for seed in (1, 0)
    )
    assert current_accuracy > stale_accuracy
    assert not driver.layers.stroke_array.any()

    entered.clear()
    released.clear()
    driver.click_button(driver.panel.suggest_button)
    driver.wait_until(lambda: entered.is_set() and driver.panel.cancel_button.isEnabled())
    driver.click_button(driver.panel.cancel_button)
    suggestions = []
    driver.panel.controller.worker.suggested.connect(lambda *suggestion: suggestions.append(suggestion))
    released.set()
    driver.wait_for_prediction()
    assert not suggestions


def test_sigkill_loses_at_most_last_stroke_and_preserves_masks(driver, root):
    original_mask_bytes = save_image(MASK, root / "masks/a.png").read_bytes()
    (root / "train.txt").write_text("a")
    process = subprocess.run(
        [sys.executable, "-c", SIGKILL_SCRIPT, f"input={root}"],
        cwd=REPOSITORY_ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == -signal.SIGKILL, process.stderr
    driver.open_directory(root)
    assert driver.layers.stroke_array[0, [20, 50], 60].tolist() == [1, 2]
    assert driver.panel.class_list.count() == 3
    assert (root / "masks/a.png").read_bytes() == original_mask_bytes
    assert "data_strokes" in driver.panel.location_label.text()


def test_io_errors_are_displayed_and_strokes_are_preserved(driver, root, monkeypatch):
    def raise_disk_full(*_):
        raise InputError("the disk is full")

    (root / "images/b.png").write_bytes(b"damaged")
    driver.open_directory(root)
    QTest.keyClick(driver.panel.image_selector, Qt.Key.Key_Down)
    driver.wait_until(
        lambda: (
            "b.png" in driver.panel.message_label.text() and driver.panel.image_selector.currentText() == "a"
        )
    )
    with monkeypatch.context() as patch:
        patch.setattr("jcas_torch.napari_plugin.scribble_store.write_stroke_file", raise_disk_full)
        driver.drag_mouse((20, 10), (20, 100))
        driver.wait_until(lambda: "not saved yet" in driver.panel.message_label.text())
        QTest.keyClick(driver.panel.image_selector, Qt.Key.Key_End)
        driver.wait_for_prediction()
        assert driver.layers.stroke_array.any()
    QTest.keyClick(driver.panel.image_selector, Qt.Key.Key_End)
    driver.wait_until(lambda: driver.panel.controller.index == 2)
    assert read_image_array(root / "scribbles/a.png")[20, 60] == 1
    assert (root / "classes.txt").read_text() == "class 1\n"


def test_plugin_widget_segments_stack_from_selected_layer(viewer, tmp_path, monkeypatch):
    register_plugin()
    dock, panel = viewer.window.add_plugin_dock_widget("jcas-torch")
    driver = GuiDriver(viewer, panel)
    monkeypatch.setattr(QInputDialog, "getItem", lambda *_, **__: ("depth", True))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path))
    transform = {"scale": (2, 0.5, 0.5), "translate": (0, 30, -10), "units": "um"}
    source_layer = driver.viewer.add_image(np.stack([IMAGE] * 5), name="cells", **transform)
    driver.click_button(driver.panel.use_layer_button)
    driver.wait_until(lambda: driver.layers)
    assert np.allclose(driver.layers.strokes_layer.extent.world, source_layer.extent.world)
    assert read_slice_step(tmp_path / "images/cells.tif") == 4
    driver.viewer.dims.set_current_step(0, 1)
    driver.paint_each_class(MASK, CLASS_NAMES)
    assert not driver.layers.prediction_layer.data[3].any()
    driver.viewer.dims.set_current_step(0, 3)
    driver.wait_until(driver.layers.prediction_layer.data[3].all)
    assert (driver.layers.prediction_layer.data[3] == MASK + 1).mean() > 0.7

    viewer.window.remove_dock_widget(dock)
    assert [layer.name for layer in viewer.layers] == ["cells"]
    assert FolderDataset(tmp_path).classes == CLASS_NAMES
    assert ScribbleStore(tmp_path).annotated_indices == [0]


def test_large_image_is_predicted_only_in_visible_region(driver, tmp_path):
    save_image(np.tile(IMAGE[..., 2], (14, 14)), tmp_path / "images/slide.bmp")
    driver.open_directory(tmp_path)
    camera = driver.viewer.scene.camera
    camera.center, camera.zoom = (48, 60), 1.5
    driver.paint_each_class(MASK, CLASS_NAMES)
    labels = driver.layers.prediction_layer.data
    assert labels[:96, :120].all()
    assert not labels[900:].any()
    camera.center = 1200, 1500
    driver.wait_until(labels[1180:1220, 1480:1520].all)
