"""The controls that the panel is composed of. They display state, and know nothing of files or layers."""

from collections.abc import Callable, Collection, Mapping, Sequence

from qtpy.QtCore import QSignalBlocker, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QListWidget,
    QListWidgetItem,
    QPushButton,
    QSizePolicy,
    QSpinBox,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from jcas_torch.napari_plugin.layers import STROKE_COLOURS
from jcas_torch.napari_plugin.result_store import CountingOptions, ModelScores

STROKE_VALUE_ROLE = Qt.ItemDataRole.UserRole
"""The item data role in which a row of the class list stores its stroke value."""

MAX_VISIBLE_SCORE_ROWS = 4


class ImageSelector(QComboBox):
    def __init__(self) -> None:
        super().__init__(sizeAdjustPolicy=QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setToolTip("The open image")
        self._marked_indices = set[int]()

    def show_images(
        self, stems: Sequence[str], current_index: int, marks: Mapping[str, Collection[int]]
    ) -> None:
        """List `stems`, each followed by the keys of `marks` whose values contain its index."""
        if not self.count():
            self.addItems(stems)
            self._marked_indices.clear()
        previous_indices, self._marked_indices = self._marked_indices, set[int]().union(*marks.values())
        for index in previous_indices | self._marked_indices:
            mark_text = ", ".join(mark for mark, indices in marks.items() if index in indices)
            self.setItemText(index, f"{stems[index]} ({mark_text})" if mark_text else stems[index])
        self.setCurrentIndex(current_index)


class ClassList(QListWidget):
    class_selected = Signal(int)
    class_renamed = Signal(int, str)

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("Click a class to paint it, and double-click to rename it")
        self.itemPressed.connect(lambda item: self.class_selected.emit(item.data(STROKE_VALUE_ROLE)))
        self.itemChanged.connect(
            lambda item: self.class_renamed.emit(item.data(STROKE_VALUE_ROLE), item.text().strip())
        )

    @property
    def selected_value(self) -> int | None:
        return item.data(STROKE_VALUE_ROLE) if (item := self.currentItem()) else None

    def show_classes(self, names: Mapping[int, str], selected_value: int) -> None:
        with QSignalBlocker(self):
            while self.count() < len(names):
                self.addItem(item := QListWidgetItem())
                item.setFlags(item.flags() | Qt.ItemFlag.ItemIsEditable)
            for row, (value, name) in enumerate(sorted(names.items())):
                item = self.item(row)
                if (item.data(STROKE_VALUE_ROLE), item.text()) != (value, name):
                    swatch = QPixmap(16, 16)
                    swatch.fill(QColor(*STROKE_COLOURS.get(value, (0, 0, 0))))
                    item.setText(name)
                    icon = QIcon(swatch)
                    icon.addPixmap(swatch, QIcon.Mode.Selected)  # Qt would tint it.
                    item.setIcon(icon)
                    item.setData(STROKE_VALUE_ROLE, value)
            self.setCurrentRow(sorted(names).index(selected_value) if selected_value in names else -1)


class ObjectControls(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.count_checkbox = QCheckBox("Count objects")
        self.count_checkbox.setChecked(True)
        self.split_checkbox = make_checkbox("Split touching", "Separate round objects that touch")
        self.min_size_input = QSpinBox(
            prefix="Minimum object size: ",
            suffix=" pixels",
            maximum=10**9,
        )
        self.min_size_input.setToolTip("Smaller objects are not counted")
        self.min_size_input.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for control in self.split_checkbox, self.min_size_input:
            self.count_checkbox.toggled.connect(control.setEnabled)
        checkboxes = make_box(QHBoxLayout, self.count_checkbox, self.split_checkbox)
        make_box(QVBoxLayout, checkboxes, self.min_size_input, box=self)

    def show_options(self, options: CountingOptions) -> None:
        self.split_checkbox.setChecked(options.split)
        self.min_size_input.setValue(options.min_size)

    @property
    def options(self) -> CountingOptions:
        return CountingOptions(
            self.count_checkbox.isChecked(), self.split_checkbox.isChecked(), self.min_size_input.value()
        )


class ScoreTable(QWidget):
    """Each class's IoU and its object count in the displayed image."""

    def __init__(self) -> None:
        super().__init__()
        self.table, self.caption_label = QTableWidget(0, 3), make_label("")
        self.table.setHorizontalHeaderLabels(["Class", "IoU", "Objects"])
        self.table.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.table.verticalHeader().hide()
        self.table.setEditTriggers(QTableWidget.EditTrigger.NoEditTriggers)
        make_box(QVBoxLayout, self.table, self.caption_label, box=self)

    def show_scores(self, scores: ModelScores | None, object_counts: Mapping[str, int] | None) -> None:
        counts, iou_texts = object_counts or {}, dict[str, str]()
        if scores:
            iou_texts = {name: f"{iou:.1f}" for name, iou in scores.iou.items()}
            iou_texts |= dict.fromkeys(scores.unscored_names, "not scored")
        names = list(dict.fromkeys([*iou_texts, *counts]))
        self.setVisible(bool(names))
        self.table.setRowCount(len(names))
        for row, name in enumerate(names):
            cells = name, iou_texts.get(name, "–"), str(counts.get(name, "–"))
            for column, text in enumerate(cells):
                self.table.setItem(row, column, QTableWidgetItem(text))
        self.table.resizeRowsToContents()
        visible_height = sum(map(self.table.rowHeight, range(min(len(names), MAX_VISIBLE_SCORE_ROWS))))
        header_height = self.table.horizontalHeader().sizeHint().height()
        self.table.setFixedHeight(header_height + visible_height + 2 * self.table.frameWidth())
        iou_caption = f"IoU is measured on {scores.description}. " if scores else ""
        self.caption_label.setText(f"{iou_caption}Objects are counted in this image.")


def make_label(text: str) -> QLabel:
    """Create a word-wrapped plain-text label: names are not parsed as markup, and cannot widen the panel."""
    label = QLabel(text, textFormat=Qt.TextFormat.PlainText, wordWrap=True)
    label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    label.setMinimumWidth(50)
    return label


def make_checkbox(text: str, tooltip: str) -> QCheckBox:
    checkbox = QCheckBox(text)
    checkbox.setToolTip(tooltip)
    return checkbox


def make_button(text: str, on_click: Callable[[], object]) -> QPushButton:
    button = QPushButton(text)
    button.clicked.connect(on_click)
    return button


def make_box(
    layout_type: type[QHBoxLayout | QVBoxLayout], *widgets: QWidget, box: QWidget | None = None
) -> QWidget:
    """Lay out `widgets` as a row or a column without margins, in `box` or else in a new widget."""
    box = box or QWidget()
    layout = layout_type(box)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return box
