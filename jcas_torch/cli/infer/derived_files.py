"""The files that are derived from an image's mask: its overlay, object ids, measurements and outlines."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jcas_torch.cli.infer.output_directory import (
    GEOJSON_KIND,
    IMAGEJ_KIND,
    INSTANCE_MAPS_DIRECTORY,
    OVERLAYS_DIRECTORY,
    OutputFileWriter,
)
from jcas_torch.data.annotations.base import is_class
from jcas_torch.data.results.manifest import MEASUREMENTS_DIRECTORY, TABLE_COPIES_DIRECTORY, ObjectOptions
from jcas_torch.data.results.mask_file import open_object_ids
from jcas_torch.errors import InputError
from jcas_torch.inference.overlays import encode_image
from jcas_torch.io.channels import ChannelNames
from jcas_torch.io.image import open_intensity_array
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import MaskWriter, select_writer
from jcas_torch.measurement.scale import MeasurementScale, get_measurement_scale
from jcas_torch.reporting.csv_files import write_objects
from jcas_torch.reporting.overlay_image import render_result_overlay
from jcas_torch.utils.filesystem import format_list

if TYPE_CHECKING:  # scikit-image's morphology is slow to import, so the methods import their own modules.
    from jcas_torch.measurement.connected_components import ObjectMap
    from jcas_torch.measurement.properties import ObjectMeasurements


@dataclass
class DerivedFiles:
    """The writers of one image's derived files. What they share is computed once, on demand."""

    image_path: Path
    image_name: str
    labels: LazyArray
    legend: Legend
    object_options: ObjectOptions
    channel_names: ChannelNames = ()
    """The channels to measure, in the model's order. If it is empty, all are measured in the file's order."""
    object_ids_path: Path | None = None
    """An existing file of the ids of these `labels` and `object_options`, which saves finding the objects."""

    def get_writer(self, kind: str) -> OutputFileWriter:
        return {
            OVERLAYS_DIRECTORY: self._write_overlay,
            INSTANCE_MAPS_DIRECTORY: self._write_object_ids,
            MEASUREMENTS_DIRECTORY: self._write_table,
            TABLE_COPIES_DIRECTORY: self._write_table,
            GEOJSON_KIND: self._write_geojson,
            IMAGEJ_KIND: self._write_imagej_rois,
        }[kind]

    def _write_overlay(self, path: Path) -> None:
        # With the default options, the outlines of the objects are those of the classes.
        object_ids = None if self.object_options == ObjectOptions() else self._object_ids
        overlay = render_result_overlay(self._image, self.labels, self.legend, object_ids)
        path.write_bytes(encode_image(overlay, "png"))

    def _write_object_ids(self, path: Path) -> None:
        self._mask_writer.object_id_writer.write_mask(path, self._object_ids)

    def _write_table(self, path: Path) -> None:
        write_objects(path, self.image_name, self.legend.names, self._measurements, self._scale)

    def _write_geojson(self, path: Path) -> None:
        from jcas_torch.io.georeference import MapGrid
        from jcas_torch.reporting.outline_files import iterate_outlines, write_geojson

        header = self._mask_writer.header
        grid = MapGrid.from_path(self.image_path) if header.geotags else None
        write_geojson(path, iterate_outlines(self.object_maps, self.image_path, header), self.legend, grid)

    def _write_imagej_rois(self, path: Path) -> None:
        from jcas_torch.reporting.outline_files import iterate_outlines, write_imagej_rois

        outlines = iterate_outlines(self.object_maps, self.image_path, self._mask_writer.header)
        write_imagej_rois(path, outlines, self.legend)

    @cached_property
    def _image(self) -> LazyArray:
        return open_intensity_array(self.image_path, self.channel_names)

    @cached_property
    def _mask_writer(self) -> MaskWriter:
        return select_writer(self.image_path)

    @cached_property
    def _scale(self) -> MeasurementScale:
        return get_measurement_scale(self.image_path, self._mask_writer.header)

    @cached_property
    def object_maps(self) -> list["ObjectMap"]:
        """The objects of each time point."""
        from jcas_torch.measurement.connected_components import ObjectMap, label_objects

        if self.object_ids_path:
            object_ids = open_object_ids(self.object_ids_path, self._mask_writer.header.stack)
            return list(map(ObjectMap.from_ids, *map(self._split_time_points, (object_ids, self.labels))))
        classes, options = get_object_classes(self.legend), self.object_options
        return [
            label_objects(labels, classes, options.split_labels, self._scale.spacing, options.min_size)
            for labels in self._split_time_points(self.labels)
        ]

    @cached_property
    def _object_ids(self) -> LazyArray:
        if not self._mask_writer.header.stack:
            return self.object_maps[0].object_ids
        volumes = [object_map.object_ids[...] for object_map in self.object_maps]
        return np.stack(volumes).reshape(self.labels.shape)

    @cached_property
    def _measurements(self) -> list["ObjectMeasurements"]:
        from jcas_torch.measurement.properties import ObjectMeasurements

        labels, images = map(self._split_time_points, (self.labels, self._image))
        return [
            ObjectMeasurements(
                object_map, labels[index], images[index], self._scale.spacing, self._scale.get_relative_areas
            )
            for index, object_map in enumerate(self.object_maps)
        ]

    def _split_time_points(self, values: LazyArray) -> list[LazyArray]:
        """Split `values` into one volume or 2D image for each time point."""
        if not (stack := self._mask_writer.header.stack):
            return [values]
        return list(np.split(values[...], stack.time_count) if stack.depth > 1 else values[...])


def get_object_classes(legend: Legend) -> list[int]:
    """Return the labels of all classes in `legend` except the background."""
    return [label for label, name in enumerate(legend.names) if is_class(name)]


def resolve_split_classes(legend: Legend, split: bool | list[str]) -> tuple[int, ...]:
    """Return the labels whose touching objects are separated: all, none, or the classes named in `split`."""
    labels_by_name = {legend.names[label]: label for label in get_object_classes(legend)}
    if isinstance(split, bool):
        return tuple(labels_by_name.values()) if split else ()
    if unknown_names := [name for name in split if name not in labels_by_name]:
        raise InputError(
            f"split: expected object classes among {', '.join(labels_by_name)}, "
            f"not {format_list(unknown_names)}"
        )
    return tuple(label for name, label in labels_by_name.items() if name in split)
