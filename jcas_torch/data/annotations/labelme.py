"""Reader for LabelMe's per-image JSON files. Rasterisation matches LabelMe's exporter."""

import base64
import io
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext, normalize_class_name
from jcas_torch.data.annotations.rasterization import (
    Canvas,
    ImageAnnotation,
    build_annotated_directory,
    check_coordinate_range,
    parse_declared_size,
)
from jcas_torch.data.discovery import index_files
from jcas_torch.data.labelled_image import ImageSize
from jcas_torch.utils.filesystem import wrap_read_errors

LINE_WIDTH_PIXELS = 10
POINT_RADIUS_PIXELS = 5


def read_labelme(files: Mapping[Path, Any], context: LabelContext) -> AnnotatedDirectory:
    """Read the parsed LabelMe `files`. Classes follow the background in table order, or alphabetically."""
    paths_by_name: dict[str, Path] = {}

    def resolve_stem(path: Path) -> str:
        with wrap_read_errors(path):
            return context.resolve_image_name(path, path.stem, files[path].get("imagePath") or "")

    def parse_annotation(_: str, path: Path) -> ImageAnnotation:
        shapes = [(normalize_class_name(shape["label"]), shape) for shape in files[path]["shapes"]]
        paths_by_name.update((name, path) for name, _ in shapes)
        size = parse_declared_size(files[path].get("imageHeight"), files[path].get("imageWidth"))
        return ImageAnnotation((path,), partial(_draw_shapes, shapes), size)

    paths = index_files(files, resolve_stem, context.errors, "labels the same image; remove one")
    annotations = context.parse_files(paths, parse_annotation)
    legend, labels = context.assign_labels_by_name(paths_by_name)
    return build_annotated_directory(annotations, context, legend, labels, annotation_orientation="upright")


def _draw_shapes(shapes: list[tuple[str, Mapping[str, Any]]], canvas: Canvas) -> None:
    """Draw the (class name, shape) pairs `shapes` in order, so that later shapes overwrite earlier ones."""
    mask_image = Image.fromarray(canvas.mask)
    for name, shape in shapes:
        _draw_shape(ImageDraw.Draw(mask_image), shape, canvas.labels[name], canvas.image_size)
    canvas.mask[:] = mask_image


def _draw_shape(
    draw_context: ImageDraw.ImageDraw, shape: Mapping[str, Any], label: int, size: ImageSize
) -> None:
    points = [(float(x), float(y)) for x, y in shape["points"]]
    if not np.isfinite(points).all():
        raise ValueError(f"a point of {shape['label']!r} is NaN or infinite")
    check_coordinate_range(np.array(points), size)
    shape_type = shape.get("shape_type") or "polygon"
    match shape_type, points:
        case "polygon" | "oriented_rectangle", [_, _, *_]:
            draw_context.polygon(points, label, label)
        case "rectangle", [_, _, *_]:
            draw_context.rectangle((*np.min(points, 0), *np.max(points, 0)), label, label)
        case "circle", [centre, perimeter_point]:
            draw_context.circle(centre, math.dist(centre, perimeter_point), label, label)
        case "line" | "linestrip", _:
            draw_context.line(points, label, LINE_WIDTH_PIXELS)
        case "point" | "points", _:
            for point in points:
                draw_context.circle(point, POINT_RADIUS_PIXELS, label, label)
        case "mask", [(left, top), _]:
            with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
                draw_context.bitmap((int(left), int(top)), Image.fromarray(np.asarray(patch) > 0), label)
        case _:
            raise ValueError(
                f"a {shape_type} of {len(points)} points, labelled {shape['label']!r}, is not a known shape"
            )
