"""Object outlines as GeoJSON, for QuPath or a GIS, and as ImageJ ROIs. Requires the `geo` extra."""

import json
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
from roifile import ROI_TYPE, ImagejRoi
from shapely.affinity import affine_transform

from jcas_torch.io.georeference import MapGrid
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import ImageHeader
from jcas_torch.io.registry import open_file
from jcas_torch.measurement.connected_components import ObjectMap
from jcas_torch.measurement.outlines import ObjectGeometry, trace_outlines

MOVE_TO, LINE_TO, CLOSE_PATH = 0, 1, 4
"""The segment types of Java's `PathIterator`, in which ImageJ stores a composite ROI."""


class ObjectOutline(NamedTuple):
    """An object, or its section in one slice of a stack."""

    object_id: int
    label: int
    geometry: ObjectGeometry
    position: dict[str, int]
    """The 0-based index on each of the axes "t" and "z" that the image has."""


def iterate_outlines(
    object_maps: Sequence[ObjectMap], image_path: Path, header: ImageHeader
) -> Iterator[ObjectOutline]:
    """Trace `object_maps`, one for each time point of the image at `image_path`."""
    volumes: Any = [[object_map.object_ids] for object_map in object_maps]
    if header.stack:
        volumes = [object_map.object_ids[...].reshape(-1, *header.size) for object_map in object_maps]
    if header.stack and header.stack.affine:
        # The coordinates are a NIfTI's own voxel indices: x, y and the slice are its first three axes.
        with open_file(image_path) as file:
            voxels = np.atleast_3d(file.restore_axis_order(np.concatenate(volumes)))
        volumes = voxels.reshape(*voxels.shape[:3], -1).T
    for time_index, (object_map, slices) in enumerate(zip(object_maps, volumes, strict=True)):
        position = {"t": time_index} if len(object_maps) > 1 else {}
        for depth_index, object_ids in enumerate(slices):
            position = position | ({"z": depth_index} if len(slices) > 1 else {})
            for object_id, geometry in trace_outlines(object_ids):
                yield ObjectOutline(object_id, int(object_map.labels[object_id - 1]), geometry, position)


def write_geojson(
    path: Path, outlines: Iterable[ObjectOutline], legend: Legend, grid: MapGrid | None
) -> None:
    """Write one feature at a time: in the coordinates of `grid`, or else in pixels as QuPath annotations."""
    members: dict[str, Any] = {"type": "FeatureCollection"}
    if grid and grid.crs:
        # GDAL reads this member of the 2008 specification, without which coordinates are degrees of WGS 84.
        authority = grid.crs.to_authority(confidence_threshold=100)
        crs_name = "urn:ogc:def:crs:{}::{}".format(*authority) if authority else grid.crs.to_wkt()
        members["crs"] = {"type": "name", "properties": {"name": crs_name}}
    colours = legend.colours
    with path.open("w", encoding="ascii", newline="\n") as file:
        file.write(json.dumps(members).removesuffix("}") + ', "features": [')
        for index, (object_id, label, geometry, position) in enumerate(outlines):
            properties: dict[str, Any]
            if grid:
                geometry = affine_transform(geometry, grid.transform.to_shapely())
                properties = {"class": legend.names[label], "object": object_id}
            else:
                properties = {
                    "objectType": "annotation",
                    "classification": {"name": legend.names[label], "color": colours[label]},
                    "measurements": {"object": object_id},
                }
            geometry_members = json.loads(shapely.to_geojson(shapely.orient_polygons(geometry)))
            if position:
                geometry_members["plane"] = {"c": -1, "z": 0, "t": 0} | position
            feature = {"type": "Feature", "properties": properties, "geometry": geometry_members}
            file.write(("," if index else "") + "\n" + json.dumps(feature, separators=(",", ":")))
        file.write("\n]}\n")


def write_imagej_rois(path: Path, outlines: Iterable[ObjectOutline], legend: Legend) -> None:
    """Write an archive for the ROI Manager. An ROI is named by its class, position and object id."""
    name_counts, colours = Counter[str](), legend.colours
    with zipfile.ZipFile(path, "w") as archive:
        for object_id, label, geometry, position in outlines:
            numbers = [*(index + 1 for index in position.values()), object_id]
            suffix = "".join(f"-{number}" for number in numbers)
            name_counts[suffix] += 1
            suffix += f"-{name_counts[suffix]}" if name_counts[suffix] > 1 else ""
            roi = _build_roi(geometry)
            roi.name, roi.properties = legend.names[label] + suffix, {"class": legend.names[label]}
            roi.stroke_color = bytes([255, *colours[label]])
            roi.z_position, roi.t_position = (position.get(axis, -1) + 1 for axis in "zt")
            # `ZipInfo` has a fixed date, so that equal outlines give an equal checksum.
            entry = zipfile.ZipInfo(re.sub(r"^\.|[/\\]", "_", roi.name) + ".roi")
            archive.writestr(entry, roi.tobytes(), zipfile.ZIP_DEFLATED)


def _build_roi(geometry: ObjectGeometry) -> ImagejRoi:
    """Return a polygon ROI, or a composite ROI if `geometry` has holes or several parts."""
    rings = [
        shapely.get_coordinates(ring)[:-1].astype(np.int32)
        for ring in shapely.get_rings(shapely.get_parts(geometry))
    ]
    if len(rings) == 1:
        roi = ImagejRoi.frompoints(rings[0], name="")
        roi.roitype = ROI_TYPE.POLYGON
    else:
        segments = [
            np.append(np.column_stack([[MOVE_TO] + [LINE_TO] * (len(ring) - 1), ring]), CLOSE_PATH)
            for ring in rings
        ]
        path = np.concatenate(segments).astype(np.float32)
        roi = ImagejRoi(roitype=ROI_TYPE.RECT, multi_coordinates=path, shape_roi_size=len(path))
    roi.left, roi.top, roi.right, roi.bottom = map(int, geometry.bounds)
    return roi
