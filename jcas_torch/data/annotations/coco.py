"""COCO's instance JSON: polygons and run-length masks, rasterised by pycocotools."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from jcas_torch.data.annotations.base import (
    AnnotatedDirectory,
    LabelContext,
    assign_shape_labels,
    normalize_class_name,
)
from jcas_torch.data.annotations.rasterization import (
    Canvas,
    ImageAnnotation,
    Patch,
    build_annotated_directory,
    check_coordinate_range,
    compute_rectangle_corners,
    decode_runs,
    encode_polygons,
    paint_patches,
    parse_declared_size,
)
from jcas_torch.data.discovery import SPLIT_ALIASES, SPLIT_PATTERN, group_by_split
from jcas_torch.data.labelled_image import ImageSize
from jcas_torch.errors import InputError
from jcas_torch.geometry import Window
from jcas_torch.utils.filesystem import format_list, wrap_read_errors

CocoShape = tuple[str, Any]
"""A category name and the `segmentation` of an annotation."""


def read_coco(files: Mapping[Path, Any], context: LabelContext) -> AnnotatedDirectory:
    """Read the parsed COCO `files`. The path of a file relative to the dataset root determines its split.

    The classes are the background, followed by the categories that have annotations.
    """
    category_ids, annotations = dict[str, int](), dict[str, ImageAnnotation]()
    is_box: list[bool] = []
    for path, content in files.items():
        with context.errors.collect_error(), wrap_read_errors(path):
            is_box += [not annotation.get("segmentation") for annotation in content["annotations"]]
            # The images of instances_SUBSET.json are in SUBSET/. Other subsets may use the same filenames.
            subset = path.stem.split("_", 1)[-1]
            shapes = _group_shapes_by_image(path, content, category_ids)
            for image in content["images"]:
                name, draw_shapes = image["file_name"], partial(_draw_shapes, shapes.pop(image["id"], []))
                with context.errors.collect_error():
                    if (stem := context.resolve_image_name(path, f"{subset}/{name}", name)) in annotations:
                        raise InputError(f"{path}: {name} is listed in {annotations[stem].paths[0]} already")
                    size = parse_declared_size(image.get("height"), image.get("width"))
                    annotations[stem] = ImageAnnotation((path,), draw_shapes, size)
            if shapes:
                raise InputError(
                    f"{path}: annotations refer to the images {format_list(shapes)}, which are not listed"
                )
    if is_box and all(is_box):
        raise InputError(f"{next(iter(files))}: has no segmentation; export polygons or masks, not boxes")
    legend, labels = assign_shape_labels(
        dict(sorted(category_ids.items(), key=lambda entry: entry[1])), context.options, context.table
    )
    file_splits = {path: _infer_split(path.relative_to(context.root)) for path in files}
    splits = group_by_split(
        {stem: file_splits[annotation.paths[0]] for stem, annotation in annotations.items()}
    )
    notes = (
        [f"{sum(is_box)} annotations have only a box, and are filled as rectangles."] if any(is_box) else []
    )
    return build_annotated_directory(annotations, context, legend, labels, notes=notes, splits=splits)


def _infer_split(path: Path) -> str:
    """Return the first of "val" and "test" that `path` names, or else "train"."""
    splits = (SPLIT_ALIASES[word] for word in SPLIT_PATTERN.findall(str(path).lower()))
    return next((split for split in splits if split != "train"), "train")


def _group_shapes_by_image(
    path: Path, content: Any, category_ids: dict[str, int]
) -> dict[Any, list[CocoShape]]:
    """Return the shapes by image id, and add the id of each annotated category to `category_ids`."""
    names = {category["id"]: normalize_class_name(category["name"]) for category in content["categories"]}
    shapes = defaultdict(list)
    for annotation in content["annotations"]:
        error_prefix, category = f"{path}: annotation {annotation.get('id')}", annotation.get("category_id")
        if not (shape := annotation.get("segmentation") or _convert_box_to_polygon(annotation)):
            raise InputError(f"{error_prefix} has neither a segmentation nor a box")
        if category not in names:
            raise InputError(f"{error_prefix} is of category {category}, which is not listed")
        category_ids.setdefault(names[category], int(category))
        shapes[annotation["image_id"]].append((names[category], shape))
    return shapes


def _convert_box_to_polygon(annotation: Any) -> list[float] | None:
    """Return the `bbox` of `annotation` as a polygon, or None if it has none.

    CVAT exports its rectangles as boxes, with the angle in the `rotation` attribute.
    """
    if not annotation.get("bbox"):
        return None
    left, top, width, height = annotation["bbox"]
    degrees = (annotation.get("attributes") or {}).get("rotation", 0)
    corners = compute_rectangle_corners((left + width / 2, top + height / 2), (width, height), degrees)
    return corners.ravel().tolist()


def _draw_shapes(shapes: list[CocoShape], canvas: Canvas) -> None:
    """Draw each component of `shapes` as a patch, since COCO defines no z-order."""
    patches = (
        Patch(canvas.labels[name], int(rle.area(runs)), window, partial(decode_runs, runs))
        for name, shape in shapes
        for window, runs in _encode_shape(shape, canvas.image_size)
    )
    paint_patches(canvas.mask, patches)


def _encode_shape(shape: Any, size: ImageSize) -> Iterable[tuple[Window, Any]]:
    """Return a crop window and its compressed RLE for each component of `shape`."""
    if isinstance(shape, dict):
        counts = _decode_run_lengths(shape["counts"]) if isinstance(shape["counts"], str) else shape["counts"]
        # pycocotools would leave the rest of a short mask uninitialised.
        if tuple(shape["size"]) != size or sum(counts) != size[0] * size[1] or min(counts) < 0:
            raise ValueError(f"a run-length mask does not cover its image of {size[1]}×{size[0]}")
        window, counts = _crop_runs_to_columns(counts, size)
        return [(window, rle.frPyObjects({"size": window.size, "counts": counts}, *window.size))]
    polygons = [
        np.array(polygon, float).reshape(-1, 2)
        for polygon in (shape if isinstance(shape[0], list) else [shape])
    ]
    check_coordinate_range(np.concatenate(polygons), size)
    return encode_polygons(polygons, size)


def _crop_runs_to_columns(counts: list[int], size: ImageSize) -> tuple[Window, list[int]]:
    """Return the window of the columns that a mask covers, and the run lengths within it.

    `counts` is in column-major order, and alternates between background and foreground, background first.
    """
    (height, width), counts = size, list(counts)
    leading_columns = min(counts[0] // height, width - 1)
    counts[0] -= leading_columns * height
    trailing_columns = min(counts[-1] // height, width - leading_columns - 1) if len(counts) % 2 else 0
    counts[-1] -= trailing_columns * height
    return Window([slice(0, height), slice(leading_columns, width - trailing_columns)]), counts


def _decode_run_lengths(text: str) -> list[int]:
    """Decode the run lengths in `text`: signed integers in 5-bit groups, least significant group first.

    pycocotools does not expose the run lengths, and they must be validated before it decodes them.
    """
    counts: list[int] = []
    for token in re.findall(r"[P-o]{0,6}[0-O]", text):
        value = sum(((ord(digit) - ord("0")) & 31) << 5 * position for position, digit in enumerate(token))
        value -= (token[-1] >= "@") << 5 * len(token)
        # From index 3, a run length is stored as a delta from the previous run of the same value.
        counts.append(value + (counts[-2] if len(counts) > 2 else 0))
    return counts
