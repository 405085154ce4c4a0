"""Rasterisation of the annotations of an image. A pixel is inside an outline if its centre is.

Each format only provides a function that draws its shapes on a `Canvas`.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from jcas_torch.constants import UNLABELLED
from jcas_torch.data.annotations.base import UNCOVERED_NAME, AnnotatedDirectory, LabelContext
from jcas_torch.data.labelled_image import ImageSize, LabelledImage, check_annotation_size
from jcas_torch.geometry import Window
from jcas_torch.io.legend import Legend
from jcas_torch.utils.filesystem import wrap_read_errors

MAX_BATCH_CROSSINGS = 1 << 20
"""The approximate number of intersections of edges with pixel rows that are computed at once."""


class Canvas(NamedTuple):
    """The uint8 `mask` of `window` in an image of `image_size`, and the label of each class."""

    mask: np.ndarray
    window: Window
    image_size: ImageSize
    labels: Mapping[Any, int]


class ImageAnnotation(NamedTuple):
    """The shapes of one image, which come from the files `paths`."""

    paths: tuple[Path, ...]
    draw_shapes: Callable[[Canvas], None]
    declared_size: ImageSize | None = None
    """The image size that the file declares."""
    supports_windows: bool = False
    """Whether `draw_shapes` accepts a canvas that is smaller than the image."""

    def rasterize_shapes(
        self, image_path: Path, labels: Mapping[Any, int], size: ImageSize, window: Window | None = None
    ) -> np.ndarray:
        """With `image_path` and `labels` bound, this is a `LabelReader`."""
        check_annotation_size(self.paths[0], self.declared_size or size, size, image_path)
        window = window or Window.from_size(size)
        mask = np.full(window.size, labels[UNCOVERED_NAME], np.uint8)
        with wrap_read_errors(self.paths[0]):
            self.draw_shapes(Canvas(mask, window, size, labels))
        return mask


class Patch(NamedTuple):
    """The pixels of one shape. `decode` returns them as a boolean array of the size of `window`."""

    label: int
    area: float
    window: Window
    decode: Callable[[], np.ndarray]


class Outline(NamedTuple):
    name: str
    """The class name, or `UNCOVERED_NAME` for a region outside which uncovered pixels are unlabelled."""
    paths: Sequence[np.ndarray]
    """N×2 arrays of (x, y) from the top-left corner of the image, filled by the even-odd rule."""
    stroke_width: int = 0
    """If non-zero, `paths` are lines or points of this width in pixels, and are not filled."""

    @property
    def area(self) -> float:
        """The area of the largest ring, by the shoelace formula."""
        if self.name == UNCOVERED_NAME:
            return math.inf  # A region lies under all other shapes.
        if self.stroke_width:
            return 0
        return max(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in (ring.T for ring in self.paths))

    @property
    def bounding_box(self) -> np.ndarray:
        """The 2×2 minimum and maximum (x, y), padded by `stroke_width`."""
        points = np.concatenate(self.paths)
        return np.stack([points.min(0) - self.stroke_width, points.max(0) + self.stroke_width])


def build_annotated_directory(
    annotations: Mapping[str, ImageAnnotation],
    context: LabelContext,
    legend: Legend,
    labels: Mapping[Any, int],
    **fields: Any,
) -> AnnotatedDirectory:
    """Pair `annotations` with the images by stem. `fields` are other fields of the result."""
    samples = [
        LabelledImage(
            stem,
            context.images[stem],
            annotation.paths,
            partial(annotation.rasterize_shapes, context.images[stem], labels),
            supports_windows=annotation.supports_windows,
        )
        for stem, annotation in sorted(annotations.items())
    ]
    sizes = {stem: size for stem, annotation in annotations.items() if (size := annotation.declared_size)}
    return AnnotatedDirectory(samples, legend, annotation_sizes=sizes, **fields)


def paint_patches(mask: np.ndarray, patches: Iterable[Patch]) -> None:
    """Paint `patches` into `mask` in descending order of area, so that none is hidden."""
    # pycocotools' decoder uses a deprecated `__array__` signature.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for patch in sorted(patches, key=lambda patch: -patch.area):
            mask[patch.window][patch.decode()] = patch.label


def parse_declared_size(height: Any, width: Any) -> ImageSize | None:
    return (int(height), int(width)) if height and width else None


def parse_points(coordinates: Any) -> np.ndarray:
    """Convert `coordinates`, a list of (x, y) pairs or a flat list, to an N×2 float array."""
    points = np.array(coordinates, float).reshape(-1, 2)
    if not (len(points) and np.isfinite(points).all()):
        raise ValueError("an outline has no points, or one that is NaN or infinite")
    return points


def compute_rectangle_corners(
    centre: Sequence[float], extent: Sequence[float], degrees: float = 0
) -> np.ndarray:
    """Return the 4×2 corners of a rectangle of `extent` at `centre`, rotated clockwise by `degrees`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * np.array(extent) / 2
    return corners @ np.array([(cos, sin), (-sin, cos)]) + centre


def read_outlines(
    paths: Mapping[str, Path], outlines: Mapping[str, Sequence[Outline]], context: LabelContext
) -> AnnotatedDirectory:
    """Assign labels to the `outlines` that were parsed from `paths`. Both are keyed by image stem."""
    legend, labels = context.assign_labels_by_name(
        {
            outline.name: paths[stem]
            for stem in outlines
            for outline in outlines[stem]
            if outline.name != UNCOVERED_NAME
        }
    )
    annotations = {
        stem: ImageAnnotation((paths[stem],), make_outline_drawer(outlines[stem]), supports_windows=True)
        for stem in outlines
    }
    note = (
        f"Pixels outside all outlines are {legend.names[0]}. "
        "For partial annotations, set dataset.scribbles=true."
    )
    notes = [note] if context.options.scribbles is None else []
    return build_annotated_directory(annotations, context, legend, labels, notes=notes)


def make_outline_drawer(outlines: Sequence[Outline]) -> Callable[[Canvas], None]:
    """Return a function that draws `outlines`. Their areas and boxes are computed once for all windows."""
    boxes = np.array([outline.bounding_box for outline in outlines]).reshape(-1, 2, 2)
    return partial(_draw_outlines, outlines, [outline.area for outline in outlines], boxes)


def _draw_outlines(
    outlines: Sequence[Outline], areas: Sequence[float], boxes: np.ndarray, canvas: Canvas
) -> None:
    size = canvas.image_size
    if len(outside_corners := boxes[((boxes[:, 0] > size[::-1]) | (boxes[:, 1] < 0)).any(1), 0]):
        raise ValueError(
            f"an outline at {outside_corners[0, 0]:.0f}, {outside_corners[0, 1]:.0f} lies outside its image "
            f"of {size[1]}×{size[0]}; was it drawn on a larger copy?"
        )
    origin, end = np.array([(span.start, span.stop) for span in canvas.window.spans[::-1]]).T
    if math.inf in areas:
        canvas.mask[:] = UNLABELLED
    patches = []
    for index in np.flatnonzero(((boxes[:, 0] <= end) & (boxes[:, 1] >= origin)).all(1)).tolist():
        check_coordinate_range(boxes[index], size)
        corner, far_corner = np.clip(_compute_crop_box(boxes[index], size), origin, end)
        if (far_corner > corner).all():
            window = _make_window(corner - origin, far_corner - origin)
            decode = partial(_rasterize_outline, outlines[index], corner, window.size)
            patches.append(Patch(canvas.labels[outlines[index].name], areas[index], window, decode))
    paint_patches(canvas.mask, patches)


def _rasterize_outline(outline: Outline, corner: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Return the boolean mask of `outline` in the box of `size` at the (x, y) `corner`."""
    paths = [path - corner for path in outline.paths]
    if outline.stroke_width:
        return _stroke_lines(paths, outline.stroke_width, size)
    return _fill_rings(paths, size)


def _fill_rings(rings: Sequence[np.ndarray], size: Sequence[int]) -> np.ndarray:
    """Return which pixel centres are inside `rings`, by the even-odd rule. Ties are resolved as in ImageJ."""
    height, width = size
    starts = np.concatenate(rings) - 0.5
    ends = np.concatenate([np.roll(ring, -1, 0) for ring in rings]) - 0.5
    first_rows, stop_rows = (np.floor(np.sort([starts[:, 1], ends[:, 1]], 0)) + 1).clip(0, height).astype(int)
    row_counts = stop_rows - first_rows
    parity = np.zeros((height, width + 1), np.uint8)
    # A long zigzag crosses each row many times, so edges are processed in batches to bound memory.
    batch_ids = row_counts.cumsum() // MAX_BATCH_CROSSINGS
    for batch in np.split(np.arange(len(starts)), np.flatnonzero(np.diff(batch_ids)) + 1):
        edges = batch.repeat(row_counts[batch])
        rows = first_rows[edges] + np.arange(len(edges)) - edges.searchsorted(edges)
        (start_x, start_y), (delta_x, delta_y) = starts[edges].T, (ends[edges] - starts[edges]).T
        columns = np.floor(start_x + (rows - start_y) * delta_x / delta_y) + 1
        np.bitwise_xor.at(parity, (rows, columns.clip(0, width).astype(int)), 1)
    return np.bitwise_xor.accumulate(parity[:, :-1], 1).view(bool)


def encode_polygons(polygons: Iterable[np.ndarray], size: Sequence[int]) -> Iterator[tuple[Window, Any]]:
    """Yield the crop window and its compressed RLE for each of `polygons` that has at least 3 points."""
    for points in polygons:
        if len(points) >= 3:
            corner, far_corner = _compute_crop_box(points, size)
            window = _make_window(corner, far_corner)
            yield window, rle.frPyObjects([(points - corner).ravel().tolist()], *window.size)[0]


def decode_runs(runs: Any) -> np.ndarray:
    return rle.decode(runs).view(bool)


def check_coordinate_range(points: np.ndarray, size: ImageSize) -> None:
    """Reject `points` far outside an image of `size`: Pillow and pycocotools traverse all of a shape."""
    if not (np.abs(points) <= 10 * max(size)).all():
        raise ValueError(f"a point is NaN, or far outside its image of {size[1]}×{size[0]}")


def _compute_crop_box(points: np.ndarray, size: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (x, y) corners of the box around `points` with a 1-pixel margin, clipped to `size`."""
    limit = np.array(size[::-1])
    corner = (np.floor(points.min(0)) - 1).clip(0, limit - 1).astype(int)
    return corner, (np.ceil(points.max(0)) + 1).clip(corner + 1, limit).astype(int)


def _make_window(corner: np.ndarray, far_corner: np.ndarray) -> Window:
    """Return the window between two (x, y) corners."""
    return Window(map(slice, corner[::-1].tolist(), far_corner[::-1].tolist()))


def _stroke_lines(lines: Sequence[np.ndarray], stroke_width: int, size: Sequence[int]) -> np.ndarray:
    pil_image = Image.new("1", (size[1], size[0]))
    draw_context = ImageDraw.Draw(pil_image)
    for line in lines:
        pixels = np.floor(line).ravel().tolist()
        draw_context.point(pixels, 1)
        draw_context.line(pixels, 1, stroke_width, joint="curve")
    return np.asarray(pil_image)
