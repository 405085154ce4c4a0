"""Matching of the input images to the manifest's records by content, so that a result follows its image."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jcas_torch.data.results.manifest import CacheKey, Manifest, ManifestRecord
from jcas_torch.io.raster import NO_HEADER
from jcas_torch.io.registry import MaskWriter, list_images
from jcas_torch.utils.filesystem import get_container_path


class ImageTask(NamedTuple):
    """One input image, with its output file names and cache key."""

    image_name: str
    """The image's path relative to the input directory."""
    source: str
    """See `ManifestRecord.source`."""
    stem: str
    file_names: dict[str, str]
    cache_key: CacheKey
    mask_writer: MaskWriter


class RecordMatches(NamedTuple):
    """A partition of the records that have a mask file."""

    records_by_path: dict[Path, ManifestRecord]
    """The record of each input image that was segmented before, under any name."""
    replaced_records: list[ManifestRecord]
    """The records of images whose file now has other content."""
    other_records: list[ManifestRecord]
    """The records of images outside this input."""


def match_records(
    manifest: Manifest, tasks: Mapping[Path, ImageTask], get_digest: Callable[[Path], str | None]
) -> RecordMatches:
    """Match by name and digest, and then the remaining records by digest alone if their image was renamed."""
    paths_by_name = {task.image_name: path for path, task in tasks.items()}
    paths_by_source = {task.source: path for path, task in tasks.items()}
    matches, vacated_records = RecordMatches({}, [], []), []
    replaced_sources = paths_by_source.keys() | _find_removed_members(manifest, tasks)
    for record in manifest.records.values():
        if not manifest.has_file(record.mask_name):
            continue
        path = paths_by_name.get(record.summary.image)
        # An unreadable file may be unchanged, so it keeps its record.
        if (
            path
            and (get_digest(path) or (record.source == tasks[path].source and record.digest)) == record.digest
        ):
            matches.records_by_path[path] = record
        elif record.source in replaced_sources or not _has_source_file(manifest, record):
            vacated_records.append(record)
        else:
            matches.other_records.append(record)
    unmatched_paths: dict[str | None, dict[Path, None]] = defaultdict(dict)
    for path in tasks if vacated_records else ():
        if path not in matches.records_by_path:
            unmatched_paths[get_digest(path)][path] = None
    # A record whose file is still in place, under another `input`, takes precedence over those of copies.
    for record in sorted(vacated_records, key=lambda record: record.source not in paths_by_source):
        path = paths_by_source.get(record.source)
        if candidates := unmatched_paths[record.digest]:
            path = path if path and path in candidates else next(iter(candidates))
            del candidates[path]
            matches.records_by_path[path] = record
        elif record.source in replaced_sources:
            matches.replaced_records.append(record)
        else:
            matches.other_records.append(record)
    return matches


def _find_removed_members(manifest: Manifest, tasks: Mapping[Path, ImageTask]) -> set[str]:
    """Return the sources of the records that name no current image of a readable input file.

    The file's series or wells have changed, or an earlier release segmented its first under the file's name.
    """
    task_sources, root = {task.source for task in tasks.values()}, manifest.root.resolve()
    container_paths = {
        get_container_path(Path(os.path.normpath(root / task.source)))
        for task in tasks.values()
        if task.mask_writer.header != NO_HEADER
    }
    paths_by_source = {
        record.source: manifest.resolve_source_path(record)
        for record in manifest.records.values()
        if record.source not in task_sources
    }
    list_members = cache(list_images)
    return {
        source
        for source, path in paths_by_source.items()
        if (container_path := get_container_path(path)) in container_paths
        and path not in list_members(container_path)
    }


def _has_source_file(manifest: Manifest, record: ManifestRecord) -> bool:
    return os.path.lexists(get_container_path(manifest.resolve_source_path(record)))


def get_record_source(path: Path, output_directory: Path) -> str:
    """Return the `ManifestRecord.source` of the image `path`: relative to `output_directory` if possible."""
    path = path.parent.resolve() / path.name
    with suppress(ValueError):  # On Windows, there is no relative path between drives.
        return Path(os.path.relpath(path, output_directory.resolve())).as_posix()
    return path.as_posix()
