"""OME-Zarr metadata of versions 0.1 to 0.6: axes, calibration, channel names and containers."""

import json
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple, Self

import numpy as np
import zarr

from jcas_torch.io.pixel_size import get_unit_micrometres
from jcas_torch.io.previews import ImageCandidate, remove_previews

LABELS_GROUP = "labels"

MAX_GROUP_DEPTH = 3
"""The depth to which a group without an index of its images is searched for them."""


class Multiscale(NamedTuple):
    """The first `multiscales` entry of a group. `level` is its finest level."""

    entry: dict[str, Any]
    version: str | None
    """The version that the group states, since 0.5."""

    @classmethod
    def from_node(cls, node: Any) -> Self | None:
        attributes = get_ome_attributes(node)
        return next(
            (cls(entry, attributes.get("version")) for entry in attributes.get("multiscales", ())), None
        )

    @property
    def level(self) -> dict[str, Any]:
        return self.entry["datasets"][0]

    @property
    def axes(self) -> list[dict[str, str]]:
        """Since 0.6, they are in a coordinate system. Early versions list only names, or imply `tczyx`."""
        if systems := self.entry.get("coordinateSystems"):
            output = self.level["coordinateTransformations"][0].get("output")
            name = output.get("name") if isinstance(output, dict) else output
            return next((system for system in systems if system["name"] == name), systems[0])["axes"]
        return [{"name": axis} if isinstance(axis, str) else axis for axis in self.entry.get("axes", "tczyx")]

    def compose_transforms(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scale and the translation from array indices to coordinates, for each axis."""
        # Since 0.6, the entry's own transforms lead to further coordinate systems.
        sources = [self.level] if "coordinateSystems" in self.entry else [self.level, self.entry]
        return self._combine_transforms(
            [item for source in sources for item in source.get("coordinateTransformations", ())]
        )

    def _combine_transforms(self, transforms: Sequence[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        scale, translation = np.ones(len(self.axes)), np.zeros(len(self.axes))
        for transform in transforms:
            factors, offsets = (
                self._combine_transforms(transform["transformations"])
                if transform["type"] == "sequence"
                else (transform.get("scale", 1), transform.get("translation", 0))
            )
            scale, translation = scale * factors, translation * factors + offsets
        return scale, translation

    def get_unit_length(self, axis: int) -> float | None:
        """Return the unit of `axis` in micrometres, or None if it has no unit of length."""
        try:
            return get_unit_micrometres(self.axes[axis]["unit"])
        except KeyError:
            return None

    def insert_channel_axis(self, index: int, zarr_format: int) -> Self:
        """Return the finest level's space with a channel axis at `index`, as OME-Zarr 0.4 or 0.5."""
        scale, translation = self.compose_transforms()
        transforms = [
            {"type": "scale", "scale": np.insert(scale, index, 1).tolist()},
            {"type": "translation", "translation": np.insert(translation, index, 0).tolist()},
        ]
        entry = {
            "axes": [*self.axes[:index], {"name": "c", "type": "channel"}, *self.axes[index:]],
            "datasets": [{"coordinateTransformations": transforms}],
        }
        return type(self)(entry | ({"version": "0.4"} if zarr_format == 2 else {}), None)

    def build_attributes(self, level_steps: Sequence[Sequence[int]], zarr_format: int) -> dict[str, Any]:
        """Return the attributes of a group in the same space, whose levels have the strides `level_steps`."""
        entry = {
            key: self.entry[key]
            for key in ("version", "axes", "coordinateSystems", "coordinateTransformations")
            # A transform that refers to another node of the store cannot be copied.
            if key in self.entry and '"path"' not in json.dumps(self.entry[key])
        }
        datasets = [self._build_level(str(index), steps) for index, steps in enumerate(level_steps)]
        ome = {"multiscales": [entry | {"datasets": datasets}]}
        return ome if zarr_format == 2 else {"ome": {"version": self.version or "0.5"} | ome}

    def _build_level(self, path: str, steps: Sequence[int]) -> dict[str, Any]:
        if not (source_transforms := self.level.get("coordinateTransformations")):
            return {"path": path}
        scale, translation = self._combine_transforms(source_transforms)
        transforms: list[dict[str, Any]] = [{"type": "scale", "scale": (scale * steps).tolist()}]
        if translation.any():
            transforms.append({"type": "translation", "translation": translation.tolist()})
        if "coordinateSystems" in self.entry:
            output = source_transforms[0].get("output")
            transform = (
                {"type": "sequence", "transformations": transforms} if transforms[1:] else transforms[0]
            )
            transforms = [
                transform | {"input": path if isinstance(output, str) else {"path": path}, "output": output}
            ]
        return {"path": path, "coordinateTransformations": transforms}


def get_ome_attributes(node: Any) -> dict[str, Any]:
    """Return the OME attributes of `node`. Since OME-Zarr 0.5, they are nested under the key `ome`."""
    attributes = dict(node.attrs)
    return attributes.get("ome", attributes)


def read_channel_names(node: Any) -> list[str | None]:
    return [channel.get("label") for channel in get_ome_attributes(node).get("omero", {}).get("channels", ())]


def list_label_groups(node: Any) -> list[str]:
    """Return the paths, relative to the image group `node`, of the label images that it lists."""
    labels = node.get(LABELS_GROUP) if isinstance(node, zarr.Group) else None
    names = [] if labels is None else get_ome_attributes(labels).get("labels", ())
    return [f"{LABELS_GROUP}/{name}" for name in names]


def list_image_groups(node: Any, depth: int = 0) -> list[str]:
    """Return the paths in the store of the images in `node`: itself, its wells' fields, or its series."""
    attributes = get_ome_attributes(node)
    if isinstance(node, zarr.Array) or "multiscales" in attributes:
        return [node.path]
    if index := attributes.get("plate", {}).get("wells"):
        # A missing well is listed too, so that it is reported when it is opened.
        wells = [(well["path"], node.get(well["path"])) for well in index]
        return [
            path
            for name, well in wells
            for path in (_join_paths(node, [name]) if well is None else list_image_groups(well))
        ]
    if index := attributes.get("well", {}).get("images"):
        return _join_paths(node, [image["path"] for image in index])
    if "bioformats2raw.layout" in attributes:
        names = get_ome_attributes(node["OME"]).get("series") if "OME" in node else None
        paths = _join_paths(node, names or takewhile(node.__contains__, map(str, count())))
    else:
        paths = list(_search_groups(node, depth))
    root = zarr.open_group(node.store, mode="r")
    return remove_previews({path: _describe_image(root.get(path)) for path in paths}) if paths[1:] else paths


def _search_groups(node: zarr.Group, depth: int) -> Iterator[str]:
    for name, group in sorted(node.groups(), key=lambda item: item[0]):
        if name != LABELS_GROUP and depth < MAX_GROUP_DEPTH:
            yield from list_image_groups(group, depth + 1)


def _join_paths(node: zarr.Group, names: Any) -> list[str]:
    return [f"{node.path}/{name}".strip("/") for name in names]


def _describe_image(node: Any) -> ImageCandidate:
    if node is None or not (multiscale := Multiscale.from_node(node)):
        return ImageCandidate("", (0, 0))
    name = multiscale.entry.get("name") or node.basename
    return ImageCandidate(str(name), node[multiscale.level["path"]].shape[-2:])
