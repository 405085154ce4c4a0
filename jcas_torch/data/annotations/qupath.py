"""Reader for QuPath's GeoJSON: one file per image, in pixel coordinates."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jcas_torch.data.annotations.base import (
    UNCOVERED_NAME,
    AnnotatedDirectory,
    LabelContext,
    is_background,
    normalize_class_name,
)
from jcas_torch.data.annotations.rasterization import Outline, parse_points, read_outlines
from jcas_torch.data.class_table import BACKGROUND_NAME, FOREGROUND_NAME
from jcas_torch.errors import InputError

GeoJsonFeature = Mapping[str, Any]

QUPATH_PROPERTIES = {"objectType", "object_type", "isLocked"}
"""Every QuPath version writes one of these properties. Other GeoJSON is in geospatial coordinates."""

REGION_CLASS = "Region*"
"""QuPath's class for an annotation that delimits the annotated part of an image."""


def select_qupath_files(documents: Mapping[Path, Any]) -> dict[Path, list[GeoJsonFeature]]:
    """Return the features of each QuPath file in `documents`, and of empty GeoJSON files if there is any."""
    files = {
        path: features for path, content in documents.items() if (features := _extract_features(content))
    }
    files = {path: features for path, features in files.items() if _is_qupath_feature(features[0])}
    empty_paths = (path for path, content in documents.items() if _extract_features(content) == [])
    return files | {path: [] for path in empty_paths if files and path.suffix.lower() == ".geojson"}


def read_qupath(files: Mapping[Path, list[GeoJsonFeature]], context: LabelContext) -> AnnotatedDirectory:
    """Read QuPath `files`. An object's class is its classification; if none has one, all are foreground."""
    names_by_path: dict[Path, list[str | None]] = {}
    reserved_names: set[str] = set()

    def parse_outlines(_: str, path: Path) -> list[Outline]:
        objects = [
            (name, feature["geometry"])
            for feature in files[path]
            if (name := _get_classification(feature)) or _is_annotation(feature)
        ]
        names_by_path[path] = [name for name, _ in objects if not (name or "").endswith("*")]
        reserved_names.update(name for name, _ in objects if name and name.endswith("*"))
        return [
            outline
            for name, geometry in objects
            for outline in _iterate_outlines(_get_outline_name(name), geometry)
        ]

    paths = context.match_files(files)
    outlines = context.parse_files(paths, parse_outlines)
    if any(map(any, names_by_path.values())) and not context.options.merge:
        for path, names in names_by_path.items():
            if None in names:
                raise InputError(
                    f"{path}: {names.count(None)} of its annotations have no class, though others have; "
                    "classify or delete them in QuPath, or set dataset.merge=true to make all outlines one "
                    "class"
                )
    annotated = read_outlines(paths, outlines, context)
    annotated.notes.extend(
        f"Uncovered pixels outside an image's {name} annotations are unlabelled."
        if name == REGION_CLASS
        else f"QuPath's class {name} is read as {_get_outline_name(name)}."
        for name in sorted(reserved_names)
    )
    return annotated


def _get_outline_name(classification: str | None) -> str:
    """Return the shape name for `classification`. QuPath creates no objects for a class that ends in "*"."""
    if classification == REGION_CLASS:
        return UNCOVERED_NAME
    if classification and classification.endswith("*"):
        return BACKGROUND_NAME if is_background(classification[:-1]) else "unlabelled"
    return classification or FOREGROUND_NAME


def _extract_features(content: Any) -> list[GeoJsonFeature] | None:
    """Return the features in `content`, which is a FeatureCollection, a list or a single Feature, or None."""
    if isinstance(content, dict):
        content = [content] if content.get("type") == "Feature" else content.get("features")
    return content if isinstance(content, list) else None


def _is_qupath_feature(feature: Any) -> bool:
    properties = feature.get("properties") if isinstance(feature, dict) else None
    return isinstance(properties, dict) and not QUPATH_PROPERTIES.isdisjoint(properties)


def _is_annotation(feature: GeoJsonFeature) -> bool:
    """Return whether `feature` is an annotation, and not a cell, a tile or another detection."""
    properties = feature["properties"]
    object_type = (
        properties.get("objectType") or properties.get("object_type") or feature.get("id") or "annotation"
    )
    return "annotation" in object_type.casefold()


def _get_classification(feature: GeoJsonFeature) -> str | None:
    if not (classification := feature["properties"].get("classification")):
        return None
    return normalize_class_name(
        ": ".join(classification["names"]) if "names" in classification else classification["name"]
    )


def _iterate_outlines(name: str, geometry: GeoJsonFeature) -> Iterator[Outline]:
    geometry_type = geometry["type"]
    if geometry_type == "GeometryCollection":
        for component in geometry["geometries"]:
            yield from _iterate_outlines(name, component)
        return
    for component in (
        geometry["coordinates"] if geometry_type.startswith("Multi") else [geometry["coordinates"]]
    ):
        match geometry_type.removeprefix("Multi"):
            case "Polygon" if component:
                yield Outline(name, [parse_points([point[:2] for point in ring]) for ring in component])
            case "LineString":
                yield Outline(name, [parse_points([point[:2] for point in component])], stroke_width=1)
            case "Point":
                yield Outline(name, [parse_points(component[:2])], stroke_width=1)
            case _:
                raise ValueError(f"a {geometry_type} is empty, or is not a known shape")
