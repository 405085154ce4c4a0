"""Reader for GeoJSON, shapefiles and GeoPackages that label GeoTIFFs. Requires the `geo` extra."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from affine import Affine
from rasterio import features

from jcas_torch.data.annotations.base import (
    UNCOVERED_NAME,
    AnnotatedDirectory,
    LabelContext,
    normalize_class_name,
)
from jcas_torch.data.annotations.rasterization import Canvas, ImageAnnotation, build_annotated_directory
from jcas_torch.data.annotations.vector_layer import VectorLayer
from jcas_torch.data.class_table import (
    BACKGROUND_NAME,
    FOREGROUND_NAME,
    NO_CLASS_CODE,
    assign_class_names,
    assign_labels,
    build_legend,
)
from jcas_torch.data.discovery import ImageMatcher, find_image_directory
from jcas_torch.data.masks.options import MaskOptions
from jcas_torch.errors import InputError
from jcas_torch.io.georeference import MapGrid
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import orient_size
from jcas_torch.io.registry import read_stored_geometry, try_read_header
from jcas_torch.utils.filesystem import format_list

CLASS_FIELD_NAMES = ("class", "classname", "label", "category", "classvalue", "classid")
"""Default names of the class field, without case or underscores, in order of precedence."""

ClassIdentifier = str | int
"""A class name, or an integer value as in a mask."""


def read_polygons(paths: Sequence[Path], context: LabelContext) -> AnnotatedDirectory:
    """Read the vector files `paths`.

    A file that is named after an image labels only that image. Any other labels every image that it overlaps.
    """
    grids = {
        stem: grid
        for stem, path in context.images.items()
        if try_read_header(path).geotags and (grid := MapGrid.from_path(path))
    }
    layers = dict(context.errors.map_items(VectorLayer.from_path, paths, "Reading polygons"))
    if not grids and (not layers or any(layer.crs for layer in layers.values())):
        raise InputError(
            f"{paths[0]}: its shapes are read as geospatial, but no image in "
            f"{find_image_directory(context.root)} is a GeoTIFF"
        )
    grids = grids or _make_pixel_grids(layers.values(), context)
    matcher = ImageMatcher(context.images)
    layers_by_stem: dict[str, list[VectorLayer]] = {}
    classes_by_path: dict[Path, list[ClassIdentifier]] = {}
    for path, layer in layers.items():
        with context.errors.collect_error():
            matching_stems = matcher.find_images(path.stem) or context.stem_index.find_stems(path.stem)
            stems = [
                stem
                for stem in matching_stems or grids
                if stem in grids and len(layer.query_shapes(grids[stem])[0])
            ]
            if len(layer.spatial_index) and not stems:
                raise InputError(
                    f"{path}: by their coordinates, none of its shapes lies on "
                    f"{format_list(matching_stems or grids)}"
                )
            classes_by_path[path] = _get_shape_classes(
                layer, FOREGROUND_NAME if matching_stems else path.stem, context.options
            )
            for stem in stems:
                layers_by_stem.setdefault(stem, []).append(layer)
    context.errors.raise_errors()
    legend, labels = _assign_layer_labels(classes_by_path, context)
    annotations = {
        stem: ImageAnnotation(
            tuple(path for layer in image_layers for path in _list_dataset_files(layer.path)),
            partial(_draw_layers, image_layers, classes_by_path, grids[stem]),
            supports_windows=True,
        )
        for stem, image_layers in layers_by_stem.items()
    }
    note = "Pixels outside all polygons are unlabelled. To make them background, set dataset.background=true."
    notes = [] if _is_uncovered_background(context.options) else [note]
    return build_annotated_directory(annotations, context, legend, labels, notes=notes)


def _make_pixel_grids(layers: Collection[VectorLayer], context: LabelContext) -> dict[str, MapGrid]:
    """Return the grids on which a GIS shows images without georeferencing: in pixels from the top left.

    The y coordinates of an image are negative in QGIS, and positive in GDAL.
    """
    matcher = ImageMatcher(context.images)
    for layer in layers:
        if len(context.images) > 1 and not matcher.find_images(layer.path.stem):
            raise InputError(
                f"{layer.path}: no image is a GeoTIFF, so name this file after the image that it labels"
            )
    y_sum = sum(shapely.get_coordinates(layer.spatial_index.geometries)[:, 1].sum() for layer in layers)
    transform = Affine.scale(1, -1 if y_sum < 0 else 1)
    return {stem: MapGrid(None, transform, _read_upright_size(path)) for stem, path in context.images.items()}


def _read_upright_size(path: Path) -> tuple[int, int]:
    return orient_size(*read_stored_geometry(path))


def _is_uncovered_background(options: MaskOptions) -> bool:
    return options.scribbles is False if options.background is None else options.background


def _get_shape_classes(layer: VectorLayer, default_name: str, options: MaskOptions) -> list[ClassIdentifier]:
    """Return the class of each shape in `layer`. Without fields, all shapes have `default_name`."""
    normalized_fields = {name.casefold().replace("_", ""): name for name in layer.fields}
    field = options.attribute or next(
        (normalized_fields[name] for name in CLASS_FIELD_NAMES if name in normalized_fields), None
    )
    if not field and (options.merge or not normalized_fields.keys() - {"fid"}):
        return [default_name] * len(layer.spatial_index)
    if field not in layer.fields:
        raise InputError(
            f"{layer.path}: has the fields {format_list(layer.fields, 20)}; set dataset.attribute to the "
            "one that holds the class, or dataset.merge=true if all its shapes are one class"
        )
    values = layer.fields[field]
    if values.dtype.kind in "buif":
        if (np.isfinite(values) & (values == values.astype(float).round()) & (values >= 0)).all():
            return values.astype(int).tolist()
    elif all(value is not None and str(value).strip() for value in values):
        return list(map(normalize_class_name, values))
    raise InputError(
        f"{layer.path}: every shape needs a name or a whole number from 0 in the field {field!r}"
    )


def _assign_layer_labels(
    classes_by_path: Mapping[Path, Sequence[ClassIdentifier]], context: LabelContext
) -> tuple[Legend, Mapping[Any, int]]:
    """Return the legend, and the label of each class and of `UNCOVERED_NAME`."""
    paths_by_class = {
        class_id: path for path, shape_classes in classes_by_path.items() for class_id in shape_classes
    }
    paths_by_name = {class_id: path for class_id, path in paths_by_class.items() if isinstance(class_id, str)}
    options, table, has_background = context.options, context.table, _is_uncovered_background(context.options)
    if not has_background and (len(paths_by_class) == 1 or options.merge):
        raise InputError(
            f"{next(iter(classes_by_path))}: pixels outside all polygons are unlabelled, which leaves only "
            "one class; set dataset.background=true to make them the background"
        )
    if len(paths_by_name) == len(paths_by_class):
        return context.assign_labels_by_name(paths_by_name, scribbles=not has_background)
    if paths_by_name:
        raise InputError(
            f"{next(iter(paths_by_name.values()))}: has class names, but other files have integers"
        )
    # Integer classes are interpreted like mask values.
    codes = {value: int(value) for value in paths_by_class}
    codes[UNCOVERED_NAME] = 0 if has_background else NO_CLASS_CODE
    ignored_codes = options.ignored_codes & set(codes.values()) - {NO_CLASS_CODE}

    def find_file(query_codes: Collection[int]) -> Path:
        return paths_by_class[min(paths_by_class, key=lambda value: value not in query_codes)]

    def name_classes(used_codes: set[int]) -> dict[int, str]:
        return assign_class_names(used_codes, ignored_codes, table, int(0 not in used_codes), find_file)

    names, labels = assign_labels(codes, ignored_codes, options.merge, name_classes)
    if has_background and 0 in names and not table:
        names[0] = BACKGROUND_NAME
    return build_legend(names, table.colour_codes if table else {}), labels


def _list_dataset_files(path: Path) -> list[Path]:
    """Return `path` and, for a shapefile, the sidecar files with its fields and coordinate system."""
    suffixes = (".dbf", ".DBF", ".prj", ".PRJ") if path.suffix.lower() == ".shp" else ()
    return [path, *filter(Path.exists, map(path.with_suffix, suffixes))]


def _draw_layers(
    layers: Sequence[VectorLayer],
    classes_by_path: Mapping[Path, Sequence[ClassIdentifier]],
    grid: MapGrid,
    canvas: Canvas,
) -> None:
    """Draw the shapes of `layers` in descending order of area, like `paint_patches` but in one GDAL call."""
    window_grid = grid.crop_window(canvas.window)
    shapes: list[tuple[float, shapely.Geometry, int]] = []
    for layer in layers:
        indices, geometries, areas = layer.find_shapes(window_grid)
        labels = [canvas.labels[classes_by_path[layer.path][index]] for index in indices.tolist()]
        shapes += zip(areas, geometries, labels, strict=True)
    if shapes:
        shapes.sort(key=lambda shape: -shape[0])
        features.rasterize([shape[1:] for shape in shapes], out=canvas.mask, transform=window_grid.transform)
