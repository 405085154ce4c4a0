"""ImageJ's regions of interest: a .roi file for each image, or a .zip of them from the ROI Manager."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from roifile import ROI_SUBTYPE, ImagejRoi

from jcas_torch.data.annotations.base import AnnotatedDirectory, LabelContext, normalize_class_name
from jcas_torch.data.annotations.imagej_geometry import convert_roi_to_outline
from jcas_torch.data.annotations.rasterization import (
    Outline,
    read_outlines,
)
from jcas_torch.data.class_table import FOREGROUND_NAME, ClassTable
from jcas_torch.errors import InputError
from jcas_torch.io.limits import get_limits
from jcas_torch.utils.filesystem import format_list, wrap_read_errors

OVERLAY_ROI_SUBTYPES = (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
"""Overlay subtypes that do not delineate a region, and are ignored."""

GENERATED_NAME_PATTERN = re.compile(
    r"""
    [\W\d_]*  # A position or an index, as from ImageJ, Cellpose or StarDist: 0012-0345, 001_002.
    | [\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}  # A UUID, as from roifile.
    | [\W\d_]*(id|track)[\W_]*\d.*  # An object id, as from TrackMate: ID1204, Track-0001:Frame-0002.
    | f\d+-c\d+ | r\d{3,}  # A frame and an index from roifile, and a label from MorphoLibJ.
    | (roi|selection|annotation|detection|path\w+object)[\W\d_]*  # A type name, as from QuPath.
    """,
    re.IGNORECASE | re.VERBOSE,
)


def contains_rois(path: Path) -> bool:
    if path.suffix.lower() == ".roi":
        return True
    with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
        # An empty archive belongs to an image without objects.
        entries = _list_visible_entries(archive)
        return all(entry.filename.lower().endswith(".roi") for entry in entries)


def read_rois(files: Sequence[Path], context: LabelContext) -> AnnotatedDirectory:
    """Read the ROI `files`. An ROI's class is its exported class, group or user-assigned name."""
    exported_names: set[str | None] = set()

    def parse_outlines(stem: str, path: Path) -> list[Outline]:
        rois = [roi for roi in _read_roi_file(path) if roi.subtype not in OVERLAY_ROI_SUBTYPES]
        exported_names.update(names := list(map(_get_exported_class_name, rois)))
        return [
            convert_roi_to_outline(
                name or _get_class_name(roi, path, context.images[stem], context.table), roi
            )
            for name, roi in zip(names, rois, strict=True)
        ]

    paths = context.match_files(files)
    outlines = context.parse_files(paths, parse_outlines)
    if context.table is None and context.options.merge is None:
        paths_by_name = {outline.name: paths[stem] for stem in outlines for outline in outlines[stem]}
        _reject_numbered_names({name: paths_by_name[name] for name in paths_by_name.keys() - exported_names})
    return read_outlines(paths, outlines, context)


def _list_visible_entries(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    files = (entry for entry in archive.infolist() if not entry.is_dir())
    return [entry for entry in files if not PurePosixPath(entry.filename).name.startswith(".")]


def _read_roi_file(path: Path) -> list[ImagejRoi]:
    if path.suffix.lower() == ".roi":
        _check_size(path, path.stat().st_size)
        return [ImagejRoi.frombytes(path.read_bytes())]
    with zipfile.ZipFile(path) as archive:
        entries = _list_visible_entries(archive)
        _check_size(path, sum(entry.file_size for entry in entries))
        return [ImagejRoi.frombytes(archive.read(entry)) for entry in entries]


def _check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > (max_bytes := get_limits().max_roi_bytes):
        raise InputError(
            f"{path}: its regions are over the limit of {max_bytes >> 20} MiB; save a mask instead"
        )


def _get_exported_class_name(roi: ImagejRoi) -> str | None:
    """Return the property `class` that infer.py writes, unless the user has renamed or grouped the ROI."""
    # `roi.properties` would convert a name such as 1.0 to a number.
    match = re.search(r"^class: (.+)$", roi.props, re.MULTILINE)
    is_unchanged = match and not roi.group and re.fullmatch(re.escape(match[1]) + r"(-\d+)+", roi.name)
    return normalize_class_name(match[1]) if match and is_unchanged else None


def _get_class_name(roi: ImagejRoi, roi_path: Path, image_path: Path, table: ClassTable | None) -> str:
    if roi.group:
        return f"group {roi.group}"
    name = normalize_class_name(roi.name) if roi.name.strip() else ""
    if table and name in table.names:
        return name
    # ImageJ names an opened ROI after its file, and gives duplicate names a suffix such as -1.
    base_name = re.sub(r"(-\d+)+$", "", name)
    file_names = image_path.stem, image_path.name, roi_path.stem
    is_generated = any(
        candidate in file_names or GENERATED_NAME_PATTERN.fullmatch(candidate)
        for candidate in (name, base_name)
    )
    return FOREGROUND_NAME if is_generated else base_name


def _reject_numbered_names(paths_by_name: Mapping[str, Path]) -> None:
    """Raise `InputError` if names differ only in their numbers.

    Such names are ambiguous: `cell1` and `cell2` are instances, but `grade1` and `grade2` are classes.
    """
    names_by_prefix: dict[str, list[str]] = {}
    for name in sorted(paths_by_name):
        names_by_prefix.setdefault(re.sub(r"\d+", "", name), []).append(name)
    for prefix, numbered_names in names_by_prefix.items():
        if len(numbered_names) > 1 and prefix != "group ":
            raise InputError(
                f"{paths_by_name[numbered_names[0]]}: the regions {format_list(numbered_names)} may be "
                "objects or classes; set dataset.merge=true to make all regions one class, "
                "or dataset.merge=false if each name is a class"
            )
