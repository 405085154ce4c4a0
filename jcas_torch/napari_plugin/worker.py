"""The GUI's background worker. It uses one thread, so results arrive in the order of their requests."""

import math
import re
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from qtpy.QtCore import QObject, Signal

from jcas_torch.errors import InputError, summarize_error
from jcas_torch.geometry import Window
from jcas_torch.interactive.segmenter import LiveSegmenter
from jcas_torch.napari_plugin.result_store import ResultStore
from jcas_torch.napari_plugin.scribble_store import ScribbleStore, read_image_array, read_slice_step
from jcas_torch.utils.sequences import LazySequence

MAX_TILES_PER_VIEW = 16
"""The maximum number of tiles predicted for a view, in order of distance from its centre."""


class Viewport(NamedTuple):
    """The image index and the D×H×W window that are displayed."""

    image_index: int
    window: Window
    probability_value: int = 0
    """The stroke value whose probability is displayed, or 0."""


class TaskCancelled(BaseException):
    """Aborts the current task. It is a `BaseException`, so that the error handlers do not report it."""


class PaintingWorker(QObject):
    """Its public methods do not block, and its signals deliver the results to the GUI thread.

    Only the latest pending view, and the latest pending strokes of each image, are processed.
    """

    opened = Signal(object, object, object, object)
    """The `ScribbleStore`, the `ResultStore`, the class names by value, and the images that have strokes."""
    loaded = Signal(int, int, object, object)
    """The request id from `request_image`, the image index, its pixels and its strokes."""
    results_loaded = Signal()
    mask_loaded = Signal(int, object, object)
    """The request id from `request_mask`, the full model's mask or None, and its object counts or None."""
    predicted = Signal(int, object, object, object)
    """The stroke `version`, a `Viewport`, its `LiveResult` and its probability. The last two may be None."""
    suggested = Signal(int, object)
    """The image index and the `Window` with the highest uncertainty."""
    progressed = Signal(str, int, int)
    """The task description, the completed count and the total. An empty description means idle."""
    failed = Signal(str)

    def __init__(self, directory: Path, model: str, device: str) -> None:
        super().__init__()
        self.version = 0
        """The number of calls to `submit_strokes`."""
        self._tasks = deque[Callable[[], None]]([partial(self._open_directory, directory, model, device)])
        self._pending_strokes: dict[int, np.ndarray | None] = {}
        """The strokes that the model has not received yet. None stands for those in the image's file."""
        self._pending_view: Viewport | None = None
        self._values_by_image: dict[int, set[int]] = {}
        """The values in each image's strokes."""
        self._request_ids, self._store = count(1), cast(ScribbleStore, None)
        self._condition, self._cancelled, self.closed = threading.Condition(), False, False
        self._read_image = lru_cache(maxsize=2)(lambda index: read_image_array(self._store.paths[index]))

    def start_thread(self) -> None:
        threading.Thread(target=self._process_tasks, name="jcas-paint").start()

    def request_image(self, index: int) -> int:
        request_id = next(self._request_ids)
        self._enqueue_task(partial(self._load_image, request_id, index))
        return request_id

    def request_results(self) -> None:
        self._enqueue_task(self._load_results)

    def request_mask(self, index: int, class_names: Mapping[int, str]) -> int:
        request_id = next(self._request_ids)
        self._enqueue_task(partial(self._load_mask, request_id, index, class_names))
        return request_id

    def submit_strokes(self, index: int, strokes: np.ndarray) -> None:
        """Queue image `index`'s `strokes` for training. The caller must not modify them afterwards."""
        with self._condition:
            self._pending_strokes[index] = strokes
            self.version += 1

    def request_prediction(self, view: Viewport) -> None:
        with self._condition:
            self._pending_view = view
            self._condition.notify()

    def request_suggestion(self) -> None:
        self._enqueue_task(self._suggest_region)

    def cancel_task(self) -> None:
        with self._condition:
            self._pending_view, self._cancelled = None, True

    def stop_thread(self) -> None:
        """Release the directory lock immediately. The thread exits after its current step."""
        with self._condition:
            if self._store:
                self._store.release_lock()
            self.closed = True
            self._condition.notify()

    @property
    def _class_values(self) -> set[int]:
        return set().union(*self._values_by_image.values())

    def _enqueue_task(self, task: Callable[[], None]) -> None:
        with self._condition:
            self._tasks.append(task)
            self._condition.notify()

    def _process_tasks(self) -> None:
        while task := self._wait_for_task():
            with suppress(TaskCancelled), self._report_errors():
                task()
            if not (self._tasks or self._pending_view):
                self.progressed.emit("", 0, 0)

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        """Emit exceptions as `failed`, so that painting and saving continue after a file or model error."""
        try:
            yield
        except InputError as error:
            # `LiveSegmenter` names an image by its index, so substitute the path.
            self.failed.emit(
                re.sub(r"^images\[(\d+)]", lambda match: str(self._store.paths[int(match[1])]), str(error))
            )
        except Exception as error:
            traceback.print_exc()
            self.failed.emit(f"{type(error).__name__}: {summarize_error(error)}")

    def _wait_for_task(self) -> Callable[[], None] | None:
        with self._condition:
            # Poll the main thread: if it ends without closing the panel, this thread would block the exit.
            while (
                not (self.closed or self._tasks or self._pending_view) and threading.main_thread().is_alive()
            ):
                self._condition.wait(0.2)
            if self.closed or not threading.main_thread().is_alive():
                return None
            self._cancelled = False
            if self._tasks:
                return self._tasks.popleft()
            view, self._pending_view = self._pending_view, None
            return view and partial(self._predict_view, view)

    def _report_progress(self, text: str, done: int = 0, total: int = 0) -> None:
        """Emit `progressed`. This is also the cancellation point of long tasks."""
        if self._cancelled or self.closed:
            raise TaskCancelled
        self.progressed.emit(text, done, total)

    def _open_directory(self, directory: Path, model: str, device: str) -> None:
        store = ScribbleStore(directory)
        with self._condition:
            self._store = store
        try:
            self._report_progress("Opening the directory")
            images = LazySequence(self._read_image, range(len(store.paths)))
            slice_step = read_slice_step(store.paths[0])
            self._segmenter = LiveSegmenter(images, model, slice_step=slice_step, device=device)
            for done, index in enumerate(store.annotated_indices):
                self._report_progress("Reading the strokes", done, len(store.annotated_indices))
                with self._report_errors():
                    self._values_by_image[index] = get_stroke_values(store.read_strokes(index))
            names = store.read_classes(self._class_values)
        except BaseException:
            store.release_lock()
            raise
        self._pending_strokes = dict.fromkeys(self._values_by_image)
        self._results = ResultStore(store)
        annotated_indices = {index for index, values in self._values_by_image.items() if values}
        self.opened.emit(store, self._results, names, annotated_indices)

    def _load_results(self) -> None:
        self._results.load_results(partial(self._report_progress, "Looking for corrected masks"))
        self.results_loaded.emit()

    def _load_mask(self, request_id: int, index: int, class_names: Mapping[int, str]) -> None:
        mask = self._results.read_mask(index, class_names, self._read_image(index).shape[:3])
        object_counts = None
        with self._report_errors():
            object_counts = self._results.read_object_counts(index)
        self.mask_loaded.emit(request_id, mask, object_counts)

    def _load_image(self, request_id: int, index: int) -> None:
        self.progressed.emit(f"Reading {self._store.stems[index]}", 0, 0)
        pixels = self._read_image(index)
        self._segmenter.refit()
        self.loaded.emit(request_id, index, pixels, self._store.read_strokes(index, pixels.shape[:3]))

    def _predict_view(self, view: Viewport) -> None:
        version, centre = self._apply_pending_strokes(), _get_centre(view.window)
        if len(self._class_values) < 2:
            self._report_progress("Computing features")
            self._segmenter.prepare(view.image_index, Window.from_corner(centre, (1, 1, 1)).spans)
            self.predicted.emit(version, view, None, None)
            return
        windows = sorted(
            map(Window, self._segmenter.regions(view.image_index, view.window.spans)),
            key=lambda window: math.dist(centre, _get_centre(window)),
        )[:MAX_TILES_PER_VIEW]
        for done, window in enumerate(windows):
            with self._condition:
                if self._pending_view or self._tasks:
                    # Resume after the other tasks, unless a newer view is pending.
                    self._pending_view = self._pending_view or view
                    return
            self._report_progress("Predicting", done, len(windows) * (len(windows) > 1))
            result = self._segmenter.predict_with_uncertainty(view.image_index, window.spans)
            probability = (
                self._segmenter.predict_probability(view.image_index, view.probability_value, window.spans)
                if view.probability_value
                else None
            )
            self.predicted.emit(version, view._replace(window=window), result, probability)

    def _apply_pending_strokes(self) -> int:
        """Pass all pending strokes to the model, and return their `version`."""
        with self._condition:
            indices, version = list(self._pending_strokes), self.version
        for done, index in enumerate(indices):
            if self._pending_strokes[index] is None:
                self._report_progress("Training on the saved strokes", done, len(indices))
            with self._report_errors():
                if (strokes := self._pending_strokes.pop(index)) is None:
                    strokes = self._store.read_strokes(index, self._read_image(index).shape[:3])
                self._values_by_image.pop(index, None)
                self._segmenter.learn(index, strokes)
                self._values_by_image[index] = get_stroke_values(strokes)
        return version

    def _suggest_region(self) -> None:
        self._apply_pending_strokes()
        if len(self._class_values) < 2:
            raise InputError("Paint two classes first.")
        self._segmenter.refit()
        suggestion = self._segmenter.suggest(
            partial(self._report_progress, "Looking for the least certain image")
        )
        self.suggested.emit(suggestion.image, Window(suggestion.region))


def get_stroke_values(strokes: np.ndarray) -> set[int]:
    return set(np.unique(strokes[strokes != 0]).tolist())


def _get_centre(window: Window) -> list[int]:
    return [start + length // 2 for start, length in zip(window.corner, window.size, strict=True)]
