"""The napari layers of one image."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from napari import Viewer
from napari.layers import Labels
from napari.utils import Colormap, DirectLabelColormap

from jcas_torch.constants import MAX_CLASSES
from jcas_torch.geometry import Tiling, Window
from jcas_torch.interactive.segmenter import LiveResult
from jcas_torch.io.legend import Colour, Legend
from jcas_torch.napari_plugin.layer_geometry import LayerTransform

STROKE_COLOURS = dict(enumerate(Legend.from_classes(MAX_CLASSES - 1).colours, 1))
"""The RGB colour of each stroke value. They match the overlays that infer.py writes."""

BRUSH_SIZE_PIXELS = 5

OVERLAY_OPACITY = 0.35


class ImageLayers:
    """Layers for D×H×W×C `pixels`, their live prediction, the full model's result and the `strokes`.

    `on_edit` is called whenever the strokes, the result or the selected class may have changed.
    """

    def __init__(
        self,
        viewer: Viewer,
        name: str,
        pixels: np.ndarray,
        strokes: np.ndarray,
        transform: LayerTransform,
        on_edit: Callable[[], None],
    ) -> None:
        self.viewer, self.shape, self._on_edit = viewer, strokes.shape, on_edit
        if not (is_stack := len(pixels) > 1):
            pixels, strokes = pixels[0], strokes[0]
        self._transform_arguments = transform.get_layer_arguments(is_stack)
        self.image_layer = viewer.add_image(
            _to_display_axes(pixels),
            name=name,
            rgb=pixels.shape[-1] == 3,
            contrast_limits=_compute_contrast_limits(pixels),
            **transform.get_layer_arguments(is_stack, has_channel_axis=pixels.shape[-1] not in (1, 3)),
        )
        self.prediction_layer = viewer.add_layer(
            self._make_labels_layer("prediction", np.zeros(strokes.shape, np.uint8), OVERLAY_OPACITY)
        )
        self.probability_layer = viewer.add_image(
            np.zeros(strokes.shape, np.float32),
            name="probability",
            rgb=False,
            colormap="inferno",
            contrast_limits=(0, 1),
            visible=False,
            **self._transform_arguments,
        )
        self.uncertainty_layer = viewer.add_image(
            np.zeros(strokes.shape, np.uint8),
            name="uncertainty",
            rgb=False,
            colormap=Colormap([(1, 1, 0, 0), (1, 1, 0, 1)], name="uncertainty"),
            contrast_limits=(0, 255),
            visible=False,
            **self._transform_arguments,
        )
        self.strokes_layer = viewer.add_layer(self._make_editable_layer("strokes", strokes, 1))
        self.strokes_layer.brush_size, self.strokes_layer.mode = BRUSH_SIZE_PIXELS, "paint"
        self.result_layer: Labels | None = None
        self.brush_layer = self.strokes_layer
        """The layer that receives the brush: the strokes or the result."""
        # Edits to the prediction would be lost. Lock its mode, since napari resets `editable` on redraw.
        self.prediction_layer.events.mode.connect(lambda: setattr(self.prediction_layer, "mode", "pan_zoom"))
        viewer.reset_view()

    @property
    def stroke_array(self) -> np.ndarray:
        """The D×H×W strokes."""
        return np.asarray(self.strokes_layer.data).reshape(self.shape)

    @property
    def result_array(self) -> np.ndarray | None:
        """The D×H×W result, in stroke values."""
        return np.asarray(self.result_layer.data).reshape(self.shape) if self.result_layer else None

    @property
    def is_correcting(self) -> bool:
        return self.brush_layer is self.result_layer

    def set_result(self, values: np.ndarray | None, transparent_values: Collection[int]) -> None:
        """Replace the result layer with a hidden one of D×H×W `values`, or remove it if they are None."""
        self.select_brush_layer(is_correcting=False)
        if self.result_layer and self.result_layer in self.viewer.layers:
            self.viewer.layers.remove(self.result_layer)
        self.result_layer = None
        if values is not None and self.prediction_layer in self.viewer.layers:
            self.result_layer = layer = self._make_editable_layer(
                "result", values.reshape(self.strokes_layer.data.shape), OVERLAY_OPACITY
            )
            colours = {value: rgb for value, rgb in STROKE_COLOURS.items() if value not in transparent_values}
            layer.visible, layer.colormap = False, make_class_colormap(colours)
            self.viewer.layers.insert(self.viewer.layers.index(self.prediction_layer) + 1, layer)
        self.select_brush_layer(is_correcting=False)

    def select_brush_layer(self, is_correcting: bool) -> None:
        """Give the brush to the result, which is shown instead of the prediction, or else to the strokes."""
        layer = self.result_layer if is_correcting and self.result_layer else self.strokes_layer
        if layer not in self.viewer.layers:
            return
        if self.result_layer and layer is not (previous_layer := self.brush_layer):
            self.brush_layer = layer
            self.result_layer.visible = self.is_correcting
            self.prediction_layer.visible = not self.is_correcting
            _copy_brush(previous_layer, layer)
            layer.mode = "paint"
        self.viewer.layers.selection.active = layer

    def get_visible_window(self) -> Window:
        """Return the displayed slice and its visible window: the whole slice, if the image is not tiled."""
        depth, *size = self.shape
        dims, camera, layer = self.viewer.dims, self.viewer.scene.camera, self.strokes_layer
        slice_index = int(np.clip(round(layer.world_to_data(dims.point)[0]), 0, depth - 1))
        window = Window.from_size(size)
        if not Tiling().fits_one_tile(size) and dims.displayed == (dims.ndim - 2, dims.ndim - 1):
            half_extents = np.divide(self.viewer.canvas.size, 2 * camera.zoom * np.abs(layer.scale[-2:]))
            centre = np.clip(layer.world_to_data(camera.center)[-2:], 0, size)
            spans = map(slice, map(math.floor, centre - half_extents), map(math.ceil, centre + half_extents))
            window = Window(spans).add_margin(0, size)
        return Window.from_corner((slice_index, *window.corner), (1, *window.size))

    def zoom_to_window(self, window: Window) -> None:
        camera, layer = self.viewer.scene.camera, self.strokes_layer
        centre = layer.data_to_world(np.add(window.corner, np.floor_divide(window.size, 2)))
        if self.shape[0] > 1:
            self.viewer.dims.set_point(self.viewer.dims.ndim - 3, centre[0])
        camera.center = tuple(centre[-2:])
        camera.zoom = min(np.divide(self.viewer.canvas.size, np.abs(layer.scale[-2:]) * window.size[1:]))

    def show_prediction(self, window: Window, result: LiveResult | None) -> None:
        """Display `result` in `window`, or clear the whole prediction if `result` is None."""
        labels, uncertainty = (
            layer.data.reshape(self.shape) for layer in (self.prediction_layer, self.uncertainty_layer)
        )
        if result:
            labels[window], uncertainty[window] = result.labels, 255 * result.uncertainty
        elif labels.any():
            labels[...] = uncertainty[...] = 0
            self.clear_probability()
        self.prediction_layer.refresh()
        self.uncertainty_layer.refresh()

    def show_probability(self, window: Window, probability: np.ndarray) -> None:
        self.probability_layer.data.reshape(self.shape)[window] = probability
        self.probability_layer.refresh()

    def clear_probability(self) -> None:
        self.probability_layer.data = np.zeros(self.strokes_layer.data.shape, np.float32)

    def copy_display_settings(self, other: "ImageLayers") -> None:
        """Copy the brush, and the visibility and opacity of the live model's layers, from `other`."""
        _copy_brush(other.brush_layer, self.strokes_layer)
        for layer, other_layer in zip(self._live_layers, other._live_layers, strict=True):
            layer.visible, layer.opacity = other_layer.visible, other_layer.opacity
        self.prediction_layer.visible |= other.is_correcting

    def remove_layers(self) -> None:
        for layer in self.strokes_layer, self.result_layer, *self._live_layers, self.image_layer:
            if layer and layer in self.viewer.layers:
                self.viewer.layers.remove(layer)

    @property
    def _live_layers(self) -> tuple[Any, ...]:
        return self.uncertainty_layer, self.probability_layer, self.prediction_layer

    def _make_labels_layer(self, name: str, values: np.ndarray, opacity: float) -> Labels:
        colormap = make_class_colormap(STROKE_COLOURS)
        return Labels(values, name=name, opacity=opacity, colormap=colormap, **self._transform_arguments)

    def _make_editable_layer(self, name: str, values: np.ndarray, opacity: float) -> Labels:
        layer = self._make_labels_layer(name, values, opacity)
        # Undo and redo emit no dedicated event, but they emit `set_data`.
        for event in layer.events.paint, layer.events.set_data, layer.events.selected_label:
            event.connect(lambda: self._on_edit())
        return layer


def _copy_brush(source: Labels, target: Labels) -> None:
    target.brush_size, target.selected_label = source.brush_size, source.selected_label


def _to_display_axes(pixels: np.ndarray) -> np.ndarray:
    """Reorder `pixels` for napari. Non-RGB channels get a slider, whose axis must come first."""
    channel_count = pixels.shape[-1]
    return (
        pixels if channel_count == 3 else pixels[..., 0] if channel_count == 1 else np.moveaxis(pixels, -1, 0)
    )


def _compute_contrast_limits(pixels: np.ndarray) -> tuple[float, float] | None:
    """Compute contrast limits, without which napari displays 12-bit data in a uint16 RGB image as black."""
    sample = pixels[..., :: 1 + pixels.shape[-3] // 128, :: 1 + pixels.shape[-2] // 128, :]
    sample = sample[np.isfinite(sample)]
    if pixels.dtype == np.uint8 or not sample.size:
        return None
    low, high = np.quantile(sample.astype(float), [0.001, 0.999])
    return (low, high) if low < high else None


def make_class_colormap(colours: Mapping[int, Colour]) -> DirectLabelColormap:
    """Return a colormap with the `colours` of some values. Other values are transparent."""
    rgba_colours = {value: np.divide([*colour, 255], 255) for value, colour in colours.items()}
    return DirectLabelColormap(color_dict={None: np.zeros(4)} | rgba_colours)
