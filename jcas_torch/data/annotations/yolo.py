"""Reader for YOLO segmentation labels: one text file per image, with a class and a polygon per line."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from jcas_torch.data.annotations.base import (
    AnnotatedDirectory,
    LabelContext,
    assign_shape_labels,
    normalize_class_name,
)
from jcas_torch.data.annotations.rasterization import (
    Canvas,
    ImageAnnotation,
    Outline,
    build_annotated_directory,
    compute_rectangle_corners,
    make_outline_drawer,
)
from jcas_torch.data.class_table import CLASS_LIST_FILENAMES, read_class_table
from jcas_torch.data.discovery import find_role_directories, get_dataset_stem
from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import format_list, read_lines, wrap_read_errors

YoloShape = tuple[int, np.ndarray]
"""A class index and N×2 (x, y) fractions of the image size. If N is 2, they are a box's centre and extent."""


def select_yolo_files(text_paths: Sequence[Path], context: LabelContext) -> list[Path]:
    """Return the `text_paths` that are in labels/ or have an image's stem, if any starts with a digit."""
    label_directories = find_role_directories(context.root, ["labels"])
    files = [
        path
        for path in text_paths
        if get_dataset_stem(context.root, path) in context.images
        or (
            any(map(path.is_relative_to, label_directories)) and path.name.lower() not in CLASS_LIST_FILENAMES
        )
    ]
    return files if any(line[0].isdecimal() for path in files for line in read_lines(path)[:1]) else []


def read_yolo(files: Sequence[Path], context: LabelContext) -> AnnotatedDirectory:
    """Read YOLO `files`. Each class that occurs has the value YOLO index + 1, since 0 is the background."""
    table = context.table or read_class_table(files[0].parent)
    listed_names = _read_yaml_names(context.root)
    if table and not listed_names:
        # The table's values are YOLO's indices, and not the values of masks.
        listed_names = dict(zip(table.values or range(len(table.names)), table.names, strict=True))
        table = replace(table, values=())
    paths = context.match_files(files)
    shapes_by_stem = context.parse_files(
        paths,
        lambda _, path: [
            _parse_line(path, line, listed_names) for line in read_lines(path) if line[0] != "#"
        ],
    )
    shapes = [shape for image_shapes in shapes_by_stem.values() for shape in image_shapes]
    if shapes and all(len(points) == 2 for _, points in shapes):
        raise InputError(
            f"{files[0]}: these labels are boxes; export YOLO's segmentation format, with polygons"
        )
    names = {
        class_index: listed_names.get(class_index, f"class {class_index}")
        for class_index in sorted({shape[0] for shape in shapes})
    }
    legend, labels = assign_shape_labels(
        {name: class_index + 1 for class_index, name in names.items()}, context.options, table
    )
    annotations = {
        stem: ImageAnnotation((paths[stem],), partial(_draw_shapes, image_shapes, names))
        for stem, image_shapes in shapes_by_stem.items()
    }
    return build_annotated_directory(
        annotations, context, legend, labels, annotation_orientation="upright", lists_every_image=True
    )


def _read_yaml_names(root: Path) -> dict[int, str]:
    """Return the class names by index, from the YAML file in `root`, if any."""
    names_by_path = {}
    for path in sorted(root.glob("[!.]*.y*ml")):
        with wrap_read_errors(path):
            # BaseLoader parses every scalar as a string, which preserves class names such as `no` and `01`.
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)
            if isinstance(content, dict) and (names := content.get("names")):
                if "kpt_shape" in content:
                    raise InputError(f"{path}: describes keypoints; export YOLO's segmentation format")
                entries = names.items() if isinstance(names, dict) else enumerate(names)
                names_by_path[path] = {
                    int(class_index): normalize_class_name(name) for class_index, name in entries
                }
    first_names, *other_names = names_by_path.values() or [{}]
    if any(names != first_names for names in other_names):
        raise InputError(
            f"{root}: {format_list(path.name for path in names_by_path)} name the classes differently; "
            "keep one"
        )
    return first_names


def _parse_line(path: Path, line: str, listed_names: Mapping[int, str]) -> YoloShape:
    error_prefix = f"{path}: the line {line[:40]!r}"
    try:
        class_index, *coordinates = map(float, line.split())
        points = np.array(coordinates).reshape(-1, 2)
        if not class_index.is_integer() or class_index < 0 or len(points) < 2:
            raise ValueError
    except ValueError:
        raise InputError(
            f"{error_prefix} is not a class index and pairs of x and y, separated by spaces"
        ) from None
    # A shape may extend beyond the image border.
    if not (np.abs(points - 0.5) <= 1).all():
        raise InputError(f"{error_prefix} must give x and y as fractions of the image size, from 0 to 1")
    if listed_names and class_index not in listed_names:
        raise InputError(
            f"{error_prefix} is of class {class_index:.0f}, which has no name among "
            f"{format_list(listed_names.values())}"
        )
    return int(class_index), points


def _draw_shapes(shapes: Sequence[YoloShape], names: Mapping[int, str], canvas: Canvas) -> None:
    polygons = (
        (class_index, compute_rectangle_corners(*points) if len(points) == 2 else points)
        for class_index, points in shapes
    )
    outlines = [
        Outline(names[class_index], [points * canvas.image_size[::-1]]) for class_index, points in polygons
    ]
    make_outline_drawer(outlines)(canvas)
