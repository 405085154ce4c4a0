"""A driver that sends mouse and keyboard events to the napari window."""

import time

import numpy as np
from qtpy.QtCore import QCoreApplication, QPoint, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QOpenGLWidget

LEFT_BUTTON = Qt.MouseButton.LeftButton

TIMEOUT_SECONDS = 300
"""It only prevents a failing test from hanging."""


class GuiDriver:
    def __init__(self, viewer, panel):
        self.viewer, self.panel = viewer, panel

    @property
    def layers(self):
        return self.panel.controller.layers

    @property
    def gl_widget(self):
        return self.panel.window().findChild(QOpenGLWidget)

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        QCoreApplication.processEvents()
        while not condition():
            assert time.monotonic() < deadline, self.panel.message_label.text()
            time.sleep(0.005)  # Qt's wait functions hold the GIL.
            QCoreApplication.processEvents()

    def open_directory(self, directory):
        self.panel.open_directory(directory)
        self.wait_until(lambda: self.layers)
        self.wait_for_prediction()

    def wait_for_prediction(self):
        """Wait until the displayed prediction reflects all strokes and the worker is idle."""
        controller = self.panel.controller
        self.wait_until(
            lambda: (
                controller.shown_version == controller.worker.version
                and not self.panel.cancel_button.isEnabled()
            )
        )

    def click_button(self, button):
        QTest.mouseClick(button, LEFT_BUTTON, pos=QPoint(8, button.height() // 2))

    def add_class(self, name):
        QTest.keyClicks(self.panel.class_name_input, name)
        self.click_button(self.panel.add_class_button)

    def select_class(self, row):
        classes = self.panel.class_list
        QTest.mouseClick(
            classes.viewport(), LEFT_BUTTON, pos=classes.visualItemRect(classes.item(row)).center()
        )

    def drag_mouse(self, *pixels):
        """Drag the mouse through `pixels`, which are (row, column) image coordinates."""
        QCoreApplication.processEvents()
        camera, gl_widget = self.viewer.scene.camera, self.gl_widget
        centre = np.array([gl_widget.height(), gl_widget.width()]) / 2
        layer = self.layers.strokes_layer
        world_coordinates = np.array(pixels) * layer.scale[-2:] + layer.translate[-2:]
        screen_coordinates = (
            (centre + camera.zoom * (world_coordinates - camera.center[-2:])).round().astype(int)
        )
        points = [QPoint(x, y) for y, x in screen_coordinates.tolist()]
        QTest.mousePress(gl_widget, LEFT_BUTTON, pos=points[0])
        for point in points[1:]:
            QTest.mouseMove(gl_widget, point)
            deadline = time.monotonic() + 0.03  # napari throttles mouse move events.
            self.wait_until(lambda deadline=deadline: time.monotonic() > deadline)
        QTest.mouseRelease(gl_widget, LEFT_BUTTON, pos=points[-1])
        QCoreApplication.processEvents()

    def paint_each_class(self, mask, names):
        """Paint a vertical stroke through each box of a synthetic scene, and one on its background."""
        for label, name in enumerate(names):
            self.add_class(name)
            rows, columns = np.nonzero(mask == label)
            column = int(columns.mean())
            endpoints = (rows.min() + 5, column), (rows.max() - 5, column)
            self.drag_mouse(*(endpoints if label else [(2, 52), (len(mask) - 3, 52)]))
        self.wait_for_prediction()
