"""The dock widget, which connects the controls to the controller and the commands."""

import html
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from napari import Viewer
from napari.layers import Image
from qtpy.QtCore import QCoreApplication, QEvent, Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFileDialog,
    QHBoxLayout,
    QInputDialog,
    QLineEdit,
    QMessageBox,
    QProgressBar,
    QVBoxLayout,
    QWidget,
)

from jcas_torch.errors import InputError
from jcas_torch.napari_plugin.controller import PaintingController
from jcas_torch.napari_plugin.controls import (
    ClassList,
    ImageSelector,
    ObjectControls,
    ScoreTable,
    make_box,
    make_button,
    make_checkbox,
    make_label,
)
from jcas_torch.napari_plugin.layer_geometry import (
    LayerTransform,
    get_calibration,
    get_layer_data,
    list_axis_choices,
)
from jcas_torch.napari_plugin.result_store import ResultStore
from jcas_torch.napari_plugin.scribble_store import ScribbleStore, add_image
from jcas_torch.napari_plugin.subprocess_runner import CommandRunner
from jcas_torch.presets import LIVE_PRESETS

IDLE_PROGRESS = "", 0, 0


class Panel(QWidget):
    def __init__(
        self, napari_viewer: Viewer, device: str = "cpu", train_arguments: Sequence[str] = ()
    ) -> None:
        """`train_arguments` are additional command-line settings for train.py, such as `seed=1`."""
        super().__init__()
        self.viewer, self.device, self.train_arguments = napari_viewer, device, train_arguments
        self.controller: PaintingController | None = None
        self._worker_progress, self._transforms = IDLE_PROGRESS, dict[Path, LayerTransform]()
        self.command_runner = CommandRunner(self)
        self.command_runner.progressed.connect(self._show_progress)
        self.command_runner.completed.connect(self._handle_command_completed)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(self.stop_workers)

        self.model_selector = QComboBox()
        self.model_selector.addItems(LIVE_PRESETS)
        self.model_selector.setToolTip("dino downloads a pretrained network, and is better on photographs")
        self.model_selector.activated.connect(self._change_model)
        self.use_layer_button = make_button("Use the selected layer…", self._use_layer)
        self.location_label = make_label("Open a directory of images, or select an image layer.")
        self.dataset_controls = self._build_dataset_controls()
        self.dataset_controls.setEnabled(False)
        self.activity_label, self.progress_bar = make_label(" "), QProgressBar()
        self.cancel_button = make_button("Cancel", self._cancel_operation)
        self.message_label = make_label("")
        self.message_label.setMinimumHeight(80)
        self.message_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        column = make_box(
            QVBoxLayout,
            make_box(QHBoxLayout, make_label("Model"), self.model_selector),
            make_box(
                QHBoxLayout, make_button("Open a directory…", self._choose_directory), self.use_layer_button
            ),
            self.location_label,
            self.dataset_controls,
            self.activity_label,
            make_box(QHBoxLayout, self.progress_bar, self.cancel_button),
            self.message_label,
        )
        QVBoxLayout(self).addWidget(column)
        self.setMinimumWidth(280)
        self._show_progress(*IDLE_PROGRESS)

    def _build_dataset_controls(self) -> QWidget:
        """Create the controls that need an open directory."""
        self.image_selector = ImageSelector()
        self.image_selector.activated.connect(lambda index: self._active_controller.open_image(index))
        self.suggest_button = make_button(
            "Open the least certain image", lambda: self._active_controller.worker.request_suggestion()
        )
        self.class_list = ClassList()
        self.class_list.class_selected.connect(lambda value: self._active_controller.select_class(value))
        self.class_list.class_renamed.connect(
            lambda value, name: self._active_controller.set_class_name(value, name)
        )
        self.class_name_input = QLineEdit(placeholderText="Name of a new class")
        self.class_name_input.returnPressed.connect(self._add_class)
        self.add_class_button = make_button("Add", self._add_class)
        self.delete_class_button = make_button("Delete", self._delete_class)
        self.uncertainty_checkbox = QCheckBox("Show uncertainty")
        self.probability_checkbox = make_checkbox(
            "Show probability", "The live model's probability of the selected class"
        )
        for checkbox in self.uncertainty_checkbox, self.probability_checkbox:
            checkbox.clicked.connect(self._update_layer_visibility)
        self.train_button = make_button("Train the full model", self._train_model)
        self.segment_button = make_button("Segment the directory", self._segment_directory)
        self.object_controls, self.score_table = ObjectControls(), ScoreTable()
        self.result_checkbox = make_checkbox("Correct the result", "Untick it to paint strokes again")
        self.result_checkbox.clicked.connect(
            lambda: self._active_controller.select_brush_layer(self.result_checkbox.isChecked())
        )
        self.discard_button = make_button("Discard corrections", self._discard_correction)
        self.score_table.hide()
        return make_box(
            QVBoxLayout,
            self.image_selector,
            self.suggest_button,
            make_label("Classes (paint two or more)"),
            self.class_list,
            make_box(QHBoxLayout, self.class_name_input, self.add_class_button, self.delete_class_button),
            make_box(QHBoxLayout, self.uncertainty_checkbox, self.probability_checkbox),
            make_box(QHBoxLayout, self.train_button, self.segment_button),
            self.object_controls,
            self.score_table,
            make_box(QHBoxLayout, self.result_checkbox, self.discard_button),
        )

    def open_directory(self, directory: Path, initial_image: Path | None = None) -> None:
        """Open `directory`, unless the edits in the current directory cannot be saved."""
        if not self._close_directory():
            return
        for widget in self.image_selector, self.class_list, self.message_label:
            widget.clear()
        self._are_options_restored = False
        self.controller = controller = PaintingController(
            self.viewer,
            directory,
            self.model_selector.currentText(),
            self.device,
            initial_image,
            self._transforms,
        )
        controller.changed.connect(self._refresh_controls)
        controller.message_posted.connect(self.message_label.setText)
        controller.worker.progressed.connect(self._show_worker_progress)
        controller.worker.results_loaded.connect(self._restore_counting_options)
        controller.worker.start_thread()
        self._refresh_controls()

    def stop_workers(self) -> None:
        self.command_runner.cancel_command()
        if self.controller:
            self.controller.save_edits()
            self.controller.worker.stop_thread()

    def event(self, event: QEvent) -> bool:
        # napari closes a panel by unparenting it. Remove the layers, as later edits would not be saved.
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:
            self.command_runner.cancel_command()
            self._close_directory()
        return super().event(event)

    def _close_directory(self) -> bool:
        """Close the current directory if all its edits can be saved, and return whether none is open."""
        if controller := self.controller:
            if not controller.save_edits():
                return False
            controller.blockSignals(True)
            controller.close_directory()
            self.controller = None
            self.dataset_controls.setEnabled(False)
        return True

    @property
    def _active_controller(self) -> PaintingController:
        assert self.controller, "controls that need a controller are disabled without one"
        return self.controller

    @property
    def _store(self) -> ScribbleStore:
        assert self._active_controller.store
        return self._active_controller.store

    @property
    def _results(self) -> ResultStore:
        assert self._active_controller.results
        return self._active_controller.results

    def _refresh_controls(self) -> None:
        store = self.controller and self.controller.store
        self.dataset_controls.setEnabled(bool(store))
        self.location_label.setText(f"Strokes are saved in {store.root.name}/scribbles" if store else "")
        self.location_label.setToolTip(f"<p>{html.escape(str(store.root))}</p>" if store else "")
        if not store:
            return
        controller, corrected_indices = self._active_controller, self._results.corrected_indices
        layers, is_idle = controller.layers, not self.command_runner.is_running
        marks = {"strokes": controller.annotated_indices, "corrected": corrected_indices}
        self.image_selector.show_images(store.stems, controller.index, marks)
        self.class_list.show_classes(
            controller.class_names, layers.brush_layer.selected_label if layers else 0
        )
        self.score_table.show_scores(self._results.scores, controller.object_counts)
        self.uncertainty_checkbox.setChecked(bool(layers and layers.uncertainty_layer.visible))
        self.probability_checkbox.setChecked(bool(layers and layers.probability_layer.visible))
        self.result_checkbox.setChecked(bool(layers and layers.is_correcting))
        self.result_checkbox.setEnabled(bool(layers and layers.result_layer))
        self.discard_button.setEnabled(is_idle and controller.index in corrected_indices)
        self.delete_class_button.setEnabled(is_idle and self.class_list.selected_value is not None)
        for button in self.train_button, self.segment_button:
            button.setEnabled(is_idle)

    def _restore_counting_options(self) -> None:
        """Show the options of a directory's existing results, once after it is opened."""
        if self.controller and self.controller.results and not self._are_options_restored:
            self._are_options_restored = True
            self.object_controls.show_options(self.controller.results.get_counting_options())

    def _change_model(self) -> None:
        controller = self.controller
        if controller and controller.store and controller.model != self.model_selector.currentText():
            self._reopen_directory()

    def _reopen_directory(self) -> None:
        self.open_directory(self._store.root, self._store.paths[self._active_controller.index])

    def _choose_directory(self) -> None:
        if directory := QFileDialog.getExistingDirectory(self, "A directory of images"):
            self.open_directory(Path(directory))

    def _use_layer(self) -> None:
        """Save the selected layer into a dataset directory and open it, so that its strokes are saved."""
        if not isinstance(layer := self.viewer.layers.selection.active, Image):
            self.message_label.setText("Select an image layer first.")
            return
        try:
            data, axis_choices = get_layer_data(layer), list_axis_choices(layer)
            answer, is_accepted = next(iter(axis_choices)), True
            if layer.ndim > 2:
                question = f"{layer.name} has the shape {data.shape}. Its first axes are:"
                answer, is_accepted = QInputDialog.getItem(
                    self, "Axes", question, list(axis_choices), editable=False
                )
            caption = "A directory for the image and its strokes"
            if is_accepted and (directory := QFileDialog.getExistingDirectory(self, caption)):
                axes = axis_choices[answer]
                path = add_image(
                    Path(directory), layer.name, np.asarray(data), axes, get_calibration(layer, axes)
                )
                self._transforms[path.resolve()] = LayerTransform.from_layer(layer, axes)
                self.open_directory(Path(directory), path)
                layer.visible = False
        except InputError as error:
            self.message_label.setText(str(error))

    def _add_class(self) -> None:
        self._active_controller.add_class(self.class_name_input.text().strip())
        self.class_name_input.clear()

    def _delete_class(self) -> None:
        controller, value = self._active_controller, self.class_list.selected_value
        if (
            value
            and self._confirm_action(
                f"Delete {controller.class_names[value]!r} and its labels on all images?"
            )
            and controller.save_edits()
        ):
            try:
                controller.delete_class(value)
                message = ""
            except InputError as error:
                message = str(error)
            self._reopen_directory()
            self.message_label.setText(message)

    def _discard_correction(self) -> None:
        if self._confirm_action("Discard the corrections of this image's result?"):
            self._active_controller.discard_correction()
            self._refresh_controls()

    def _confirm_action(self, question: str) -> bool:
        text = f"<p>{html.escape(question)}</p>"
        return QMessageBox.question(self, "Paint and segment", text) == QMessageBox.StandardButton.Yes

    def _update_layer_visibility(self) -> None:
        if layers := self._active_controller.layers:
            layers.uncertainty_layer.visible = self.uncertainty_checkbox.isChecked()
            layers.probability_layer.visible = self.probability_checkbox.isChecked()

    def _train_model(self) -> None:
        controller = self._active_controller
        if controller.save_edits():
            with controller.report_errors():
                self._store.convert_stroke_files()
                settings = [*self._results.build_training_arguments(controller.model), *self.train_arguments]
                success_message = f"Saved the model and report.html in {self._results.directory.name}."
                self._run_command("Training", "launch_training", settings, success_message)

    def _segment_directory(self) -> None:
        controller = self._active_controller
        if controller.save_edits():
            with controller.report_errors():
                settings = self._results.build_inference_arguments(self.object_controls.options)
                controller.unload_results()
                controller.select_brush_layer(is_correcting=True)
                success_message = f"The masks and tables are in {self._results.directory.name}/segmented."
                self._run_command("Segmenting", "launch_inference", settings, success_message)

    def _run_command(self, title: str, entry_point: str, settings: list[str], success_message: str) -> None:
        self.message_label.clear()
        self._show_progress(title, 0, 0)
        self.command_runner.start_command(entry_point, settings, success_message)
        self._refresh_controls()

    def _handle_command_completed(self, message: str) -> None:
        self._show_progress(*self._worker_progress)
        self.message_label.setText(message)
        if self.controller and self.command_runner.entry_point == "launch_inference":
            self.controller.load_results()
        elif self.controller:
            self.controller.load_scores()
        self._refresh_controls()

    def _cancel_operation(self) -> None:
        """Cancel the operation that the progress bar shows."""
        if self.command_runner.is_running:
            self.command_runner.cancel_command()
        elif self.controller:
            self.controller.worker.cancel_task()

    def _show_worker_progress(self, text: str, done: int, total: int) -> None:
        """Show the worker's progress, unless a running command occupies the progress bar."""
        self._worker_progress = text, done, total
        if not self.command_runner.is_running:
            self._show_progress(text, done, total)

    def _show_progress(self, text: str, done: int, total: int) -> None:
        """Update the progress bar. It is indeterminate if `total` is 0, and idle if `text` is empty."""
        self.activity_label.setText(text or " ")
        self.progress_bar.setRange(0, total if text else 1)
        self.progress_bar.setValue(done)
        self.progress_bar.setTextVisible(total > 0)
        self.cancel_button.setEnabled(bool(text))
