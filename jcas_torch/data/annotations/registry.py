"""Detection of a dataset's label format. The first format that is detected is read."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext
from jcas_torch.data.annotations.coco import read_coco
from jcas_torch.data.annotations.imagej import contains_rois, read_rois
from jcas_torch.data.annotations.labelme import read_labelme
from jcas_torch.data.annotations.qupath import read_qupath, select_qupath_files
from jcas_torch.data.annotations.yolo import read_yolo, select_yolo_files
from jcas_torch.data.class_table import ClassTable, read_class_table
from jcas_torch.data.discovery import (
    IMAGE_DIRECTORY_FILENAME,
    IMAGE_DIRECTORY_NAMES,
    MASK_DIRECTORY_NAMES,
    find_role_directories,
    find_split_directories,
    get_dataset_stem,
    has_mask_name,
    index_files,
    parse_role,
    parse_split,
)
from jcas_torch.data.masks.directory import find_embedded_masks, read_mask_files
from jcas_torch.data.masks.reader import find_masks
from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import find_child, find_files, format_list, wrap_read_errors
from jcas_torch.utils.optional_imports import require_extra

VECTOR_SUFFIXES = (".geojson", ".gpkg", ".shp")

MARKER_SEARCH_BYTES = 1 << 16
"""The number of leading bytes of a file that are searched for a format's `markers`."""


class UnsupportedFormat(NamedTuple):
    description: str
    filename_pattern: str
    """A regular expression that matches the whole file name."""
    markers: tuple[bytes, ...]
    advice: str


LABEL_STUDIO_ADVICE = "export the project as COCO, or brush labels as Brush labels to COCO"

UNSUPPORTED_FORMATS = (
    UnsupportedFormat("native Label Studio JSON", r".*\.json", (b'"original_width"',), LABEL_STUDIO_ADVICE),
    UnsupportedFormat(
        "a brush layer from Label Studio", r"task-\d+-annotation-.*\.(png|npy)", (), LABEL_STUDIO_ADVICE
    ),
    UnsupportedFormat(
        "native CVAT XML",
        r".*\.xml",
        (b"<annotations", b"<version>"),
        "export the task as COCO 1.0 or Segmentation mask 1.1",
    ),
    UnsupportedFormat(
        "Datumaro JSON",
        r".*\.json",
        (b'"label"', b'"items"', b'"categories"'),
        "export COCO from CVAT or Datumaro",
    ),
    UnsupportedFormat("a VGG Image Annotator file", r".*\.(json|csv)", (b"shape_attributes",), "export COCO"),
    UnsupportedFormat("native Supervisely JSON", r".*\.json", (b'"classTitle"',), "export COCO"),
    UnsupportedFormat(
        "Pascal VOC box XML", r".*\.xml", (b"<bndbox>",), "export segmentation masks, or COCO polygons"
    ),
    UnsupportedFormat("an ilastik project", r".*\.ilp", (), "export its Labels as TIFF into scribbles/"),
    UnsupportedFormat(
        "an ilastik HDF5 file", r".*_Labels\.h5", (), "export the Labels as TIFF into scribbles/"
    ),
    UnsupportedFormat(
        "a native QuPath file", r".*\.qp(proj|data)", (), "export each image's objects as GeoJSON"
    ),
    UnsupportedFormat(
        "a Labkit labeling", r".*\.labeling", (), "save it from Labkit as TIFF into scribbles/"
    ),
    UnsupportedFormat("a native Cellpose file", r".*_seg\.npy", (), "save the masks as PNG or TIFF"),
    UnsupportedFormat("an archive", r".*\.(zip|tar|tgz|tar\.gz|7z)", (), "unpack it"),
)


def find_mask_directories(root: Path) -> list[Path]:
    """Return the directories under `root` that contain masks.

    The result is empty unless `root` also has an image directory or a split directory.
    """
    has_image_directory = find_role_directories(root, IMAGE_DIRECTORY_NAMES) or find_child(
        root, IMAGE_DIRECTORY_FILENAME
    )
    if not (has_image_directory or find_split_directories(root)):
        return []
    candidates = [
        directory for directory in find_role_directories(root, MASK_DIRECTORY_NAMES) if find_masks(directory)
    ]
    # Top-level images/ and masks/ form a complete dataset, so other directories are ignored.
    top_level_directories = [
        directory for directory in candidates if directory.parent == root and not parse_split(directory.name)
    ]
    return top_level_directories if top_level_directories and find_child(root, "images") else candidates


def read_labels(mask_directories: Sequence[Path], context: LabelContext) -> AnnotatedDirectory:
    """Read the labels of `context.images` in the first format that `context.root` contains."""
    root, images, files = context.root, context.images, find_files(context.root)
    if mask_directories:
        annotated = read_mask_directories(mask_directories, context)
        if ignored_paths := _filter_by_suffix(files, ".json", *VECTOR_SUFFIXES):
            annotated.notes.append(
                f"The labels come from masks, not from files such as {ignored_paths[0].name}."
            )
        return annotated
    if annotated_shapes := _read_shapes(files, replace(context, table=read_class_table(root))):
        return annotated_shapes
    if embedded_masks := find_embedded_masks(images):
        return read_mask_files(root, embedded_masks, replace(context, table=find_mask_table(root, ())))
    for directory in find_role_directories(root, MASK_DIRECTORY_NAMES):
        if find_masks(directory):
            raise InputError(f"{root}: contains {directory.name}/, but no images/")
    mask_paths = {stem: path for stem, path in images.items() if has_mask_name(stem)}
    if 0 < len(mask_paths) < len(images):
        image_paths = {stem: path for stem, path in images.items() if stem not in mask_paths}
        context = replace(context, images=image_paths, table=find_mask_table(root, ()))
        return read_mask_files(root, mask_paths, context)
    raise InputError(
        describe_unsupported_format(files)
        or f"{root}: contains no labels: no files in masks/ or scribbles/, and no outlines from LabelMe, "
        "COCO, YOLO, QuPath, ImageJ or a GIS"
    )


def read_mask_directories(directories: Sequence[Path], context: LabelContext) -> AnnotatedDirectory:
    """Read those `directories` whose role takes precedence. Unless `context` has a table, one is searched."""
    selected_directories = _select_directories(directories)
    context = replace(context, table=context.table or find_mask_table(context.root, directories))
    paths = [path for directory in selected_directories for path in find_masks(directory)]
    if message := describe_unsupported_format([path for path in paths if path.name.startswith("task-")]):
        raise InputError(message)
    files = index_files(
        paths, lambda path: get_dataset_stem(context.root, path, MASK_DIRECTORY_NAMES), context.errors
    )
    return read_mask_files(selected_directories[0], files, context)


def _select_directories(directories: Sequence[Path]) -> list[Path]:
    roles = sorted((parse_role(path.name) for path in directories), key=MASK_DIRECTORY_NAMES.index)
    return [path for path in directories if parse_role(path.name) == roles[0]]


def find_mask_table(root: Path, mask_directories: Sequence[Path]) -> ClassTable | None:
    """Read the class table in `mask_directories`, or else in `root`, or else in its split directories.

    Roboflow copies the table into each split directory.
    """
    for directories in _select_directories(mask_directories), [root], find_split_directories(root):
        tables = list(filter(None, map(read_class_table, directories)))
        if len({(tuple(table.names), tuple(table.colours), tuple(table.values)) for table in tables}) > 1:
            raise InputError(
                f"{format_list(table.path for table in tables)}: these class tables differ; "
                f"replace them with one in {root}"
            )
        if tables:
            return tables[0]
    return None


def _read_shapes(files: Sequence[Path], context: LabelContext) -> AnnotatedDirectory | None:
    json_paths = _filter_by_suffix(files, ".json", ".geojson")
    documents = dict(context.errors.map_items(_read_json, json_paths, "Reading annotations"))
    if labelme_files := _select_by_keys(documents, {"shapes"}):
        return read_labelme(labelme_files, context)
    if coco_files := _select_by_keys(documents, {"images", "annotations", "categories"}):
        return read_coco(coco_files, context)
    if qupath_files := select_qupath_files(documents):
        return read_qupath(qupath_files, context)
    if yolo_paths := select_yolo_files(_filter_by_suffix(files, ".txt"), context):
        return read_yolo(yolo_paths, context)
    archives = context.errors.map_items(
        contains_rois, _filter_by_suffix(files, ".roi", ".zip"), "Reading annotations"
    )
    if roi_paths := [path for path, has_rois in archives if has_rois]:
        return read_rois(roi_paths, context)
    if not (vector_paths := _filter_by_suffix(files, *VECTOR_SUFFIXES)):
        return None
    with require_extra("geo", vector_paths[0]):
        from jcas_torch.data.annotations.geospatial import read_polygons
    directory = find_child(context.root, "polygons")
    polygon_paths = [path for path in vector_paths if directory and path.is_relative_to(directory)]
    return read_polygons(polygon_paths or vector_paths, context)


def _select_by_keys(documents: Mapping[Path, Any], keys: set[str]) -> dict[Path, Any]:
    return {
        path: content
        for path, content in documents.items()
        if isinstance(content, dict) and content.keys() >= keys
    }


def _filter_by_suffix(files: Sequence[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def _read_json(path: Path) -> Any:
    with wrap_read_errors(path):
        content = json.loads(path.read_bytes())
    if isinstance(content, dict):
        # LabelMe embeds the encoded image. Retaining it would keep the whole dataset in memory.
        content.pop("imageData", None)
    return content


def describe_unsupported_format(paths: Sequence[Path]) -> str | None:
    """Return an error message for the first of `UNSUPPORTED_FORMATS` that one of `paths` matches, or None."""
    for description, filename_pattern, markers, advice in UNSUPPORTED_FORMATS:
        for path in paths:
            if re.fullmatch(filename_pattern, path.name, re.IGNORECASE) and _has_markers(path, markers):
                return f"{path}: is {description}, which is not supported; {advice}"
    return None


def _has_markers(path: Path, markers: tuple[bytes, ...]) -> bool:
    with suppress(OSError), path.open("rb") as file:
        leading_bytes = file.read(MARKER_SEARCH_BYTES)
        return all(marker in leading_bytes for marker in markers)
    return False
