"""The output directory of infer.py. Only files that infer.py wrote are ever overwritten."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from jcas_torch.data.results.manifest import (
    MASKS_DIRECTORY,
    MEASUREMENTS_DIRECTORY,
    TABLE_COPIES_DIRECTORY,
    Manifest,
    compute_file_checksum,
    normalize_filename,
)
from jcas_torch.errors import InputError
from jcas_torch.io.registry import MaskWriter
from jcas_torch.utils.filesystem import (
    find_files,
    format_list,
    guard_file_write,
    make_staging_path,
    remove_partial_files,
    remove_suffix,
)

OVERLAYS_DIRECTORY = "overlays"
PROBABILITIES_DIRECTORY = "probabilities"
INSTANCE_MAPS_DIRECTORY = "objects"
OUTLINES_DIRECTORY = "outlines"

GEOJSON_KIND, IMAGEJ_KIND = "geojson", "imagej"
"""The kinds of file in `OUTLINES_DIRECTORY`. Every other kind of per-image file is named by its directory."""

OBJECT_KINDS = INSTANCE_MAPS_DIRECTORY, MEASUREMENTS_DIRECTORY, TABLE_COPIES_DIRECTORY
DERIVED_KINDS = (*OBJECT_KINDS, OVERLAYS_DIRECTORY, GEOJSON_KIND, IMAGEJ_KIND)
"""The kinds that are computed from the mask file."""

OUTPUT_DIRECTORIES = (
    MASKS_DIRECTORY,
    PROBABILITIES_DIRECTORY,
    OVERLAYS_DIRECTORY,
    OUTLINES_DIRECTORY,
    *OBJECT_KINDS,
)

DETACHED_DIRECTORY = "previous-corrections"
"""Receives the user's files that belong to an image which has been replaced."""

METRICS_FILE, OBJECTS_FILE = "metrics.json", "objects.csv"

OutputFileWriter = Callable[[Path], object]
"""Creates a file, or a directory treated as one file (a Zarr store), at the given path."""


class StagedFile(NamedTuple):
    """A completely written temporary file that has not yet been renamed to its final path."""

    path: Path
    checksum: str


class OutputDirectory:
    """Checksum-guarded access to the output files. Each `name` is a POSIX path relative to `root`."""

    def __init__(self, root: Path, rank: int = 0) -> None:
        self.root = root
        self.manifest = Manifest(root, rank)

    def list_image_outputs(self) -> list[str]:
        """Return the names of all files in `OUTPUT_DIRECTORIES`."""
        directories = filter(Path.is_dir, (self.root / name for name in OUTPUT_DIRECTORIES))
        return [
            path.relative_to(self.root).as_posix()
            for directory in directories
            for path in find_files(directory)
        ]

    @contextmanager
    def stage_file(self, name: str, writer: OutputFileWriter) -> Iterator[StagedFile]:
        """Run `writer` in a hidden temporary directory next to `name`, and yield the staged file.

        The staged file is deleted on exit unless the block commits it.
        """
        path = self.root / name
        with guard_file_write(path), make_staging_path(path) as temporary_path:
            writer(temporary_path)
            yield StagedFile(temporary_path, compute_file_checksum(name, temporary_path))

    def commit_file(self, name: str, staged_file: StagedFile) -> bool:
        """Rename `staged_file` to `name`. Return False, and change nothing, if `name` is user-owned."""
        path, current_checksum = self.root / name, self.manifest.compute_checksum(name)
        if path.is_dir() and not self.manifest.has_file(name):
            raise InputError(f"{path}: cannot be written: it is a directory")
        if os.path.lexists(path) and current_checksum not in self.manifest.checksums:
            return False
        # Record the checksum before the rename, so that an interruption leaves no unrecorded file.
        self.manifest.add_checksum(staged_file.checksum)
        if staged_file.checksum != current_checksum:
            with guard_file_write(path):
                if path.is_dir():
                    _delete_path(path)
                staged_file.path.replace(path)
        return True

    def remove_generated_files(self, names: Iterable[str]) -> None:
        """Remove the files in `names` that infer.py wrote. User-owned files are skipped."""
        for name in filter(self.manifest.is_generated_file, names):
            with guard_file_write(self.root / name):
                _delete_path(self.root / name)

    def detach_file(self, name: str) -> str:
        """Move the file `name` to an unused name in `DETACHED_DIRECTORY`, and return that name."""
        new_names = (f"{DETACHED_DIRECTORY}/{index}/{name}" for index in count(1))
        new_name = next(new_name for new_name in new_names if not os.path.lexists(self.root / new_name))
        self.move_file(name, new_name)
        return new_name

    def move_file(self, name: str, new_name: str) -> bool:
        """Rename `name`, and remove the directories that this empties. Return False if `new_name` exists."""
        if os.path.lexists(self.root / new_name):
            return False
        with guard_file_write(self.root / new_name):
            os.renames(self.root / name, self.root / new_name)
        return True

    def remove_staged_files(self, names: Iterable[str]) -> None:
        """Remove staged files that a killed process left in the parent directories of `names`."""
        for directory in {(self.root / name).parent for name in names}:
            remove_partial_files(directory)

    def write_aggregate_file(self, name: str, writer: OutputFileWriter) -> None:
        """Stage and commit the file `name`. Raise `InputError` if it is user-owned."""
        with self.stage_file(name, writer) as staged_file:
            if not self.commit_file(name, staged_file):
                raise self.make_overwrite_error([name])

    def make_overwrite_error(self, names: Iterable[str]) -> InputError:
        return InputError(
            f"{format_list(self.root / name for name in names)}: cannot be overwritten, because it is an "
            "input file, or was not written by infer.py, or was modified; move it, or choose another output"
        )


def build_file_names(stem: str, mask_writer: MaskWriter) -> dict[str, str]:
    """Return the file name of each output kind for the image `stem`. `mask_writer` sets the mask suffixes."""
    suffixes = {
        MASKS_DIRECTORY: mask_writer.suffix,
        OVERLAYS_DIRECTORY: ".png",
        PROBABILITIES_DIRECTORY: mask_writer.probabilities_suffix,
        INSTANCE_MAPS_DIRECTORY: mask_writer.object_id_writer.suffix,
        MEASUREMENTS_DIRECTORY: ".csv",
        TABLE_COPIES_DIRECTORY: ".csv",
    }
    return {kind: f"{kind}/{stem}{suffix}" for kind, suffix in suffixes.items()} | {
        GEOJSON_KIND: f"{OUTLINES_DIRECTORY}/{stem}.geojson",
        IMAGEJ_KIND: f"{OUTLINES_DIRECTORY}/{stem}.zip",
    }


def _delete_path(path: Path) -> None:
    """Delete `path`. A directory is renamed first, so that an interruption cannot leave it half deleted."""
    if path.is_dir():
        with make_staging_path(path) as temporary_path:
            path.rename(temporary_path)
    else:
        path.unlink()


def build_output_stems(images: Sequence[Path]) -> list[str]:
    """Return the relative paths `images` without extensions. Paths whose stems collide keep the extension."""
    stem_counts = Counter(normalize_filename(remove_suffix(image)) for image in images)
    stems = [
        image if stem_counts[normalize_filename(remove_suffix(image))] > 1 else remove_suffix(image)
        for image in images
    ]
    stem_counts = Counter(map(normalize_filename, stems))
    if colliding_images := [
        image for image, stem in zip(images, stems, strict=True) if stem_counts[normalize_filename(stem)] > 1
    ]:
        raise InputError(f"{format_list(colliding_images)}: would have the same mask file name; rename one")
    return [stem.as_posix() for stem in stems]


def to_json(content: Any) -> bytes:
    return json.dumps(content, indent=2, ensure_ascii=False).encode()
