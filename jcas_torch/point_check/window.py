"""The window in which one key answers each point."""

import signal
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache, partial
from string import ascii_lowercase

from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QImage, QKeyEvent, QPixmap
from qtpy.QtWidgets import (
    QApplication,
    QComboBox,
    QGridLayout,
    QHBoxLayout,
    QLabel,
    QPushButton,
    QScrollArea,
    QVBoxLayout,
    QWidget,
)

from jcas_torch.errors import InputError
from jcas_torch.point_check.answer_table import SPECIAL_ANSWERS
from jcas_torch.point_check.estimator import OUTSIDE, UNSURE
from jcas_torch.point_check.rendering import VIEW_SIZE_PIXELS, ImageViewer
from jcas_torch.point_check.session import CheckSession

CLASS_KEYS = "1234567890" + ascii_lowercase
"""The key of each class, in the model's order. Further classes have only a button."""

SPECIAL_KEYS = {OUTSIDE: "-", UNSURE: "?"}

CONTEXT_RADII_PIXELS = 15, 30, 60, 120, 240, 480, 960
DEFAULT_ZOOM_INDEX = 3

DETAIL_MAGNIFICATION = 5
"""The scale of the right view, relative to the left one."""

GAIN_STEP = 1.5

BUTTONS_PER_ROW, MAX_VISIBLE_BUTTON_ROWS = 6, 4

SIGNAL_POLL_MILLISECONDS = 200

HELP_TEXT = (
    "Backspace: previous point    ↑ ↓: zoom    ← →: adjacent slices    Page Up, Page Down: brightness    "
    "Esc: close. Every answer is saved."
)


class CheckWindow(QWidget):
    """Shows the unanswered points of `session` in order. It closes when none is left."""

    def __init__(self, session: CheckSession) -> None:
        super().__init__()
        self.session, self._open_viewer = session, lru_cache(maxsize=1)(ImageViewer)
        self.point_index = session.points.index(session.get_unanswered_points()[0])
        self._zoom_index = self._shown_zoom_index = DEFAULT_ZOOM_INDEX
        self._slice_offset, self._is_point_visible, self._gain = 0, False, 1.0
        self._answer_names = dict(enumerate(session.classes)) | SPECIAL_ANSWERS
        keys = dict(zip(range(len(session.classes)), CLASS_KEYS, strict=False)) | SPECIAL_KEYS
        self._answers_by_key = {key: answer for answer, key in keys.items()}
        self._actions: dict[int, Callable[[], object]] = {
            Qt.Key.Key_Backspace: lambda: self._go_to_point(max(0, self.point_index - 1)),
            Qt.Key.Key_Up: partial(self._change_zoom, -1),
            Qt.Key.Key_Down: partial(self._change_zoom, 1),
            Qt.Key.Key_Left: partial(self._change_slice, -1),
            Qt.Key.Key_Right: partial(self._change_slice, 1),
            Qt.Key.Key_PageUp: partial(self._change_gain, GAIN_STEP),
            Qt.Key.Key_PageDown: partial(self._change_gain, 1 / GAIN_STEP),
            Qt.Key.Key_Escape: self.close,
        }
        self.status_label, self.error_label = _make_text_label(), _make_text_label()
        self.error_label.setStyleSheet("color: #d33")
        self.context_view, self.detail_view = QLabel(), QLabel()
        self.channel_selector = QComboBox()
        self.channel_selector.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.channel_selector.activated.connect(lambda _: self._show_point())
        self._build_layout(keys)
        self.setWindowTitle(f"jcas-check: {session.directory.resolve().name}")
        self._show_point()

    def keyPressEvent(self, event: QKeyEvent) -> None:
        if action := self._actions.get(event.key()):
            action()
        # A held key would answer points that the user has not seen.
        elif (
            answer := self._answers_by_key.get(event.text().lower())
        ) is not None and not event.isAutoRepeat():
            self._answer_point(answer)

    def _build_layout(self, keys: dict[int, str]) -> None:
        status_row, view_row, button_panel = QHBoxLayout(), QHBoxLayout(), QWidget()
        status_row.addWidget(self.status_label, 1)
        status_row.addWidget(self.channel_selector)
        for view in self.context_view, self.detail_view:
            view.setFixedSize(VIEW_SIZE_PIXELS, VIEW_SIZE_PIXELS)
            view_row.addWidget(view)
        button_grid = QGridLayout(button_panel)
        for index, (answer, name) in enumerate(self._answer_names.items()):
            # Qt would read a single ampersand as the marker of a shortcut.
            button = QPushButton(f"{keys.get(answer, '')}   {name}".strip().replace("&", "&&"))
            button.setFocusPolicy(Qt.FocusPolicy.NoFocus)
            button.clicked.connect(lambda _=False, answer=answer: self._answer_point(answer))
            button_grid.addWidget(button, *divmod(index, BUTTONS_PER_ROW))
        button_area = QScrollArea()
        button_area.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        button_area.setFrameShape(QScrollArea.Shape.NoFrame)
        button_area.setWidgetResizable(True)
        button_area.setWidget(button_panel)
        visible_fraction = min(1, MAX_VISIBLE_BUTTON_ROWS / button_grid.rowCount())
        button_area.setFixedHeight(round(button_panel.sizeHint().height() * visible_fraction))
        layout = QVBoxLayout(self)
        layout.addLayout(status_row)
        layout.addLayout(view_row)
        for widget in button_area, _make_text_label(HELP_TEXT), self.error_label:
            layout.addWidget(widget)

    def _answer_point(self, answer: int) -> None:
        if not self._is_point_visible and answer != UNSURE:
            return
        try:
            self.session.save_answers({self.session.points[self.point_index]: answer})
        except InputError as error:
            self.error_label.setText(f"The answer was not saved. {error}")
            return
        if unanswered_points := self.session.get_unanswered_points():
            self._go_to_point(self.session.points.index(unanswered_points[0]))
        else:
            self.close()

    def _go_to_point(self, point_index: int) -> None:
        self.point_index, self._slice_offset = point_index, 0
        self._show_point()

    def _change_zoom(self, step: int) -> None:
        self._zoom_index = min(max(self._shown_zoom_index + step, 0), len(CONTEXT_RADII_PIXELS) - 1)
        self._show_point()

    def _change_gain(self, factor: float) -> None:
        self._gain *= factor
        self._show_point()

    def _change_slice(self, step: int) -> None:
        self._slice_offset += step
        self._show_point()

    def _show_point(self) -> None:
        point = self.session.points[self.point_index]
        self.error_label.clear()
        try:
            self._render_views()
            self._is_point_visible = True
        except InputError as error:
            self._is_point_visible = False
            self.context_view.clear()
            self.detail_view.clear()
            self.error_label.setText(str(error))
        status = f"Point {self.point_index + 1} of {len(self.session.points)}, in {point.result.image_name}."
        if self._slice_offset:
            status += f" Showing slice {self._slice_offset:+d}; answer for the point’s own slice."
        elif (answer := self.session.get_answer(point)) is not None:
            status += f" You answered {self._answer_names[answer]}."
        else:
            status += " Which class is at the centre of the cross?"
        self.status_label.setText(status)

    def _render_views(self) -> None:
        _, position, result = self.session.points[self.point_index]
        viewer = self._open_viewer(result)
        slice_index = min(max(position.slice_index + self._slice_offset, 0), viewer.slice_count - 1)
        self._slice_offset = slice_index - position.slice_index
        if self.channel_selector.count() != viewer.channel_count + 1:
            self.channel_selector.clear()
            self.channel_selector.addItems(
                ["composite", *(f"channel {index + 1}" for index in range(viewer.channel_count))]
            )
            self.channel_selector.setVisible(viewer.channel_count > 1)
        # Zooming out stops at the first view that is as large as the image.
        self._shown_zoom_index = min(
            self._zoom_index, bisect_left(CONTEXT_RADII_PIXELS, max(viewer.size) / 2)
        )
        selected_index, radius = (
            self.channel_selector.currentIndex(),
            CONTEXT_RADII_PIXELS[self._shown_zoom_index],
        )
        channel = selected_index - 1 if selected_index else None
        for view, view_radius in (
            (self.context_view, radius),
            (self.detail_view, radius // DETAIL_MAGNIFICATION),
        ):
            image = viewer.render_view(
                slice_index, position.row, position.column, view_radius, channel, self._gain
            )
            pixels = image.tobytes()
            view.setPixmap(
                QPixmap.fromImage(QImage(pixels, *image.size, 3 * image.width, QImage.Format.Format_RGB888))
            )


def _make_text_label(text: str = "") -> QLabel:
    """Return a label that never interprets file or class names as markup."""
    label = QLabel(text)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    return label


def run_window(session: CheckSession) -> None:
    """Show the window until it is closed, which Ctrl-C in the terminal also does."""
    application = QApplication.instance() or QApplication([])
    window = CheckWindow(session)
    window.show()
    # Python runs a signal handler only between bytecodes, so the timer returns control to it periodically.
    timer = QTimer(window)
    timer.timeout.connect(lambda: None)
    timer.start(SIGNAL_POLL_MILLISECONDS)
    previous_handler = signal.signal(signal.SIGINT, lambda *_: window.close())
    try:
        application.exec()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
