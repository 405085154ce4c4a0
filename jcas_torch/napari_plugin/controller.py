"""The controller that connects one directory's layers, files and live model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from napari import Viewer
from qtpy.QtCore import QObject, QTimer, Signal

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import is_background
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.interactive.segmenter import LiveResult
from jcas_torch.napari_plugin.background_writer import BackgroundWriter
from jcas_torch.napari_plugin.layer_geometry import LayerTransform
from jcas_torch.napari_plugin.layers import ImageLayers
from jcas_torch.napari_plugin.result_store import ResultStore
from jcas_torch.napari_plugin.scribble_store import ScribbleStore
from jcas_torch.napari_plugin.worker import PaintingWorker, Viewport, get_stroke_values

VIEW_DEBOUNCE_MS = 80
"""The time for which the view must be unchanged before a prediction is requested."""

CORRECTION_MESSAGE = (
    "Training takes this whole mask as true, so correct all of its errors. "
    "Segment to count its objects again."
)


class PaintingController(QObject):
    """Runs on the GUI thread, and delegates all slow operations to `worker`."""

    changed = Signal()
    """Emitted when any state that the panel displays may have changed."""
    message_posted = Signal(str)

    def __init__(
        self,
        viewer: Viewer,
        directory: Path,
        model: str,
        device: str,
        initial_image: Path | None,
        transforms: Mapping[Path, LayerTransform],
    ) -> None:
        """Open `initial_image`, or else the first image that has strokes.

        `transforms` align images with the layers that they were saved from, by resolved path.
        """
        super().__init__()
        self.viewer, self.model = viewer, model
        self._initial_image, self._transforms = initial_image, transforms
        self.store: ScribbleStore | None = None
        self.results: ResultStore | None = None
        self.layers: ImageLayers | None = None
        self.index, self.class_names, self.annotated_indices = -1, dict[int, str](), set[int]()
        self.object_counts: dict[str, int] | None = None
        """The object counts of the displayed result, unless it was edited after it was measured."""
        self.shown_version = -1
        """The version of the strokes from which the displayed prediction was made."""
        self._pending_load: tuple[int, Window | None] = 0, None
        """The id of the latest image load request, and the window to zoom to once it is loaded."""
        self._pending_mask_id = 0
        """The id of the latest request for the result, or 0 if none is awaited."""
        self._prefers_result, self._are_results_loaded = False, False
        self._committed_strokes = self._committed_result = np.empty(0)
        self._probability_value = 0
        self._last_request: tuple[Viewport, int] | None = None
        # Defer the handlers, since napari emits some events before it applies the change.
        self._edit_timer = QTimer(self, singleShot=True, interval=0)
        self._view_timer = QTimer(self, singleShot=True, interval=VIEW_DEBOUNCE_MS)
        self._edit_timer.timeout.connect(self._handle_edit)
        self._view_timer.timeout.connect(self._request_prediction)
        camera_events = viewer.scene.camera.events
        self._view_events = camera_events.center, camera_events.zoom, viewer.dims.events.point
        for event in self._view_events:
            event.connect(self._restart_view_timer)
        self._selection_event = viewer.layers.selection.events.active
        self._selection_event.connect(self._handle_layer_selected)
        self._writer = BackgroundWriter()
        self._writer.saved.connect(self.changed)
        self._writer.failed.connect(self.message_posted)
        self.worker = worker = PaintingWorker(directory, model, device)
        worker.opened.connect(self._handle_opened)
        worker.loaded.connect(self._show_image)
        worker.results_loaded.connect(self._handle_results_loaded)
        worker.mask_loaded.connect(self._show_result)
        worker.predicted.connect(self._show_prediction)
        worker.suggested.connect(self.open_image)
        worker.failed.connect(self.message_posted)
        worker.failed.connect(self.changed)

    def open_image(self, index: int, zoom_window: Window | None = None) -> None:
        if index != self.index or not self.layers or self.layers.strokes_layer not in self.viewer.layers:
            if self.save_edits():
                self._pending_load = self.worker.request_image(index), zoom_window
            else:
                self.changed.emit()
        else:
            self._pending_load = 0, None
            if zoom_window:
                self.layers.zoom_to_window(zoom_window)

    def set_class_name(self, value: int, name: str) -> None:
        if self.store and name != self.class_names.get(value):
            with self.report_errors():
                self.store.write_classes(names := self.class_names | {value: name})
                self.class_names = names
        self.changed.emit()

    def add_class(self, name: str) -> None:
        value = max(self.class_names, default=0) + 1
        if value >= UNLABELLED:
            self.message_posted.emit(f"The maximum number of classes is {UNLABELLED - 1}.")
            return
        self.set_class_name(value, name or f"class {value}")
        if value in self.class_names:
            self.select_class(value)

    def delete_class(self, value: int) -> None:
        """Delete class `value` from all files. Call `save_edits` first, and then reopen the directory."""
        assert self.store
        assert self.results
        names = {key: name for key, name in self.class_names.items() if key != value}
        self.store.validate_classes(names)
        # Write class names last, so that a killed process leaves no stroke value without a name.
        self.results.erase_class(value, self.class_names)
        self.store.erase_value(value)
        self.store.write_classes(names)

    def select_class(self, value: int) -> None:
        if self.layers and (layer := self.layers.brush_layer) in self.viewer.layers:
            self.viewer.layers.selection.active = layer
            layer.selected_label = value
            if layer.mode not in ("fill", "polygon"):
                layer.mode = "paint"

    def select_brush_layer(self, is_correcting: bool) -> None:
        """Make the brush correct the result, on each image that has one, or else paint strokes."""
        self._prefers_result = is_correcting
        if self.layers:
            with self._selection_event.blocker(self._handle_layer_selected):
                self.layers.select_brush_layer(is_correcting)
        self.changed.emit()

    def load_scores(self) -> None:
        if self.results:
            with self.report_errors():
                self.results.load_scores()

    def load_results(self) -> None:
        """Read the full model's masks again, after infer.py has exited."""
        if self.results and self.save_edits():
            self.unload_results()
            self.worker.request_results()

    def unload_results(self) -> None:
        """Remove the result layer until `load_results`, so that infer.py can replace the masks."""
        self._are_results_loaded, self._pending_mask_id = False, 0
        self._set_result(None, None)

    def discard_correction(self) -> None:
        if self.results and self.save_edits():
            with self.report_errors():
                self.results.discard_correction(self.index)
                self._set_result(None, None)
                self.message_posted.emit("Segment the directory to predict this image again.")

    def save_edits(self) -> bool:
        """Save pending strokes and corrections, and return whether all are on disk."""
        self._commit_strokes()
        self._commit_correction()
        return self._writer.flush_writes()

    def close_directory(self) -> None:
        """Stop the worker and remove the layers. Call `save_edits` first."""
        self.worker.stop_thread()
        for event in self._view_events:
            event.disconnect(self._restart_view_timer)
        self._selection_event.disconnect(self._handle_layer_selected)
        if self.layers:
            self.layers.remove_layers()
        self.layers, self.store, self.results, self._pending_load = None, None, None, (0, None)

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        """Post the message of an `InputError` in the block, instead of raising it."""
        try:
            yield
        except InputError as error:
            self.message_posted.emit(str(error))

    def _handle_opened(
        self, store: ScribbleStore, results: ResultStore, names: dict[int, str], annotated_indices: set[int]
    ) -> None:
        if self.worker.closed:
            return
        self.store, self.results = store, results
        self.class_names, self.annotated_indices = names, annotated_indices
        self.load_scores()
        self.changed.emit()
        initial_indices = [
            index
            for index, path in enumerate(store.paths)
            if self._initial_image and path.resolve() == self._initial_image.resolve()
        ]
        self.open_image([*initial_indices, *sorted(annotated_indices), 0][0])
        self.worker.request_results()

    def _show_image(self, request_id: int, index: int, pixels: np.ndarray, strokes: np.ndarray) -> None:
        if request_id == self._pending_load[0] and self.store and self.save_edits():
            previous_layers, self.layers, self._last_request = self.layers, None, None
            self.shown_version = -1
            if previous_layers:
                previous_layers.remove_layers()
            self.index, self._committed_strokes = index, strokes.copy()
            path = self.store.paths[index]
            transform = self._transforms.get(path.resolve()) or LayerTransform.from_file(path)
            self.layers = ImageLayers(
                self.viewer, self.store.stems[index], pixels, strokes, transform, self._edit_timer.start
            )
            for layer in self.layers.probability_layer, self.layers.uncertainty_layer:
                layer.events.visible.connect(lambda: self._edit_timer.start())
            if previous_layers:
                self.layers.copy_display_settings(previous_layers)
            if zoom_window := self._pending_load[1]:
                self.layers.zoom_to_window(zoom_window)
            self._request_mask()
            self._request_prediction()
        self.changed.emit()

    def _handle_results_loaded(self) -> None:
        self._are_results_loaded = True
        self._request_mask()
        self.changed.emit()

    def _request_mask(self) -> None:
        self.object_counts, self._pending_mask_id = None, 0
        if self.layers and self._are_results_loaded:
            self._pending_mask_id = self.worker.request_mask(self.index, self.class_names)

    def _show_result(
        self, request_id: int, values: np.ndarray | None, object_counts: dict[str, int] | None
    ) -> None:
        if request_id == self._pending_mask_id:
            self._set_result(values, object_counts)

    def _set_result(self, values: np.ndarray | None, object_counts: dict[str, int] | None) -> None:
        self.object_counts = object_counts
        if self.layers and (values is not None or self.layers.result_layer):
            self._committed_result = np.empty(0) if values is None else values.copy()
            # A tinted background would hide the objects that the model missed.
            background_values = [value for value, name in self.class_names.items() if is_background(name)]
            with self._selection_event.blocker(self._handle_layer_selected):
                self.layers.set_result(values, background_values)
            self.select_brush_layer(self._prefers_result)

    def _handle_layer_selected(self) -> None:
        active_layer = self.viewer.layers.selection.active
        if self.layers and active_layer and active_layer is not self.layers.brush_layer:
            is_result = active_layer is self.layers.result_layer
            if is_result or active_layer is self.layers.strokes_layer:
                self.select_brush_layer(is_result)

    def _handle_edit(self) -> None:
        self._commit_strokes()
        self._commit_correction()
        self._request_prediction()
        self.changed.emit()

    def _commit_strokes(self) -> None:
        if not (self.layers and self.store) or np.array_equal(
            self.layers.stroke_array, self._committed_strokes
        ):
            return
        self.message_posted.emit("")
        self._committed_strokes = self.layers.stroke_array.copy()
        if UNLABELLED in (values := get_stroke_values(self._committed_strokes)):
            self.message_posted.emit(
                f"{UNLABELLED} is not a valid class value, so those strokes are discarded."
            )
            is_invalid = self._committed_strokes == UNLABELLED
            self.layers.stroke_array[is_invalid] = self._committed_strokes[is_invalid] = 0
            self.layers.strokes_layer.refresh()
        # Write class names before strokes, so that a killed process leaves no stroke value without a name.
        for value in sorted(values - self.class_names.keys() - {UNLABELLED}):
            self.set_class_name(value, f"class {value}")
        self.annotated_indices.discard(self.index)
        if values - {UNLABELLED}:
            self.annotated_indices.add(self.index)
        self._writer.schedule_write(
            "strokes", partial(self.store.write_strokes, self.index, self._committed_strokes)
        )
        self.worker.submit_strokes(self.index, self._committed_strokes)

    def _commit_correction(self) -> None:
        if not (self.layers and self.layers.result_layer and self.results):
            return
        edited = self.layers.result_array
        if edited is None or np.array_equal(edited, self._committed_result):
            return
        with self.report_errors():
            values = self.results.resolve_edit(self.index, edited, self._committed_result, self.class_names)
            if not np.array_equal(values, self._committed_result):
                self._committed_result, self.object_counts = values, None
                self.message_posted.emit(CORRECTION_MESSAGE)
                self._writer.schedule_write(
                    "corrections", partial(self.results.write_mask, self.index, values, self.class_names)
                )
        edited[...] = self._committed_result
        self.layers.result_layer.refresh()

    def _restart_view_timer(self) -> None:
        self._view_timer.start()

    def _request_prediction(self) -> None:
        if not (layers := self.layers):
            return
        probability_value = layers.brush_layer.selected_label if layers.probability_layer.visible else 0
        if probability_value != self._probability_value:
            self._probability_value = probability_value
            layers.clear_probability()
        view = Viewport(self.index, layers.get_visible_window(), probability_value)
        if self._last_request != (request := (view, self.worker.version)):
            self._last_request = request
            self.worker.request_prediction(view)

    def _show_prediction(
        self, version: int, view: Viewport, result: LiveResult | None, probability: np.ndarray | None
    ) -> None:
        if self.layers and view.image_index == self.index and version >= self.shown_version:
            self.layers.show_prediction(view.window, result)
            if probability is not None and view.probability_value == self._probability_value:
                self.layers.show_probability(view.window, probability)
            self.shown_version = version
