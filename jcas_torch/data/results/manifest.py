"""The manifest of an output directory, which lets infer.py resume and recognise the files that it wrote."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import model_validator

from jcas_torch.data.results.summary import ImageSummary
from jcas_torch.io.legend import Legend
from jcas_torch.settings import Settings
from jcas_torch.utils.filesystem import (
    compute_digest,
    guard_file_write,
    is_zarr,
    read_lines,
    wrap_read_errors,
    write_file_atomically,
)

MASKS_DIRECTORY, MEASUREMENTS_DIRECTORY, SUMMARY_FILE = "masks", "measurements", "summary.csv"

TABLE_COPIES_DIRECTORY = ".jcas-measurements"
"""objects.csv is joined from these copies of the tables, since a spreadsheet may rewrite the visible ones."""

DERIVATION_VERSION = 2
"""Derived files of a lower version are written again. Version 1 has no thickness and no colour key."""

MANIFEST_NAME = ".jcas-manifest"

READABLE_MANIFEST_NAMES = ".jcas-written", ".jcas-results", MANIFEST_NAME
"""In reading order. Earlier releases wrote the checksums to the first file and the records to the second."""


class CacheKey(Settings):
    """Everything that determines an image's prediction, other than the image itself."""

    model: str
    """The digest of the model file."""
    style: str | None
    resample: bool
    match_channels: bool = True


class ObjectOptions(Settings):
    split_labels: tuple[int, ...] = ()
    """The labels whose touching objects are split."""
    min_size: int = 0
    """Objects of fewer pixels or voxels are omitted."""


class Derivation(Settings):
    """The mask and the options from which an image's rows of summary.csv and its derived files were made."""

    version: int
    mask_checksum: str
    object_options: ObjectOptions = ObjectOptions()
    corrected_pixels: dict[int, int] | None = None
    """If the user corrected the mask, the pixel count of each of its labels, in descending order."""


class ManifestRecord(Settings):
    """The manifest entry of one image."""

    source: str
    """The image's path relative to the output directory, so it stays valid if both are moved together."""
    digest: str
    """The digest of the image file."""
    recipe: CacheKey
    stem: str
    names: dict[str, str]
    """The file name of each output kind, whether or not the file was written."""
    files: dict[str, str]
    """The checksum of each file that was written, by file name."""
    summary: ImageSummary
    """That of the prediction."""
    derivation: Derivation | None = None
    """None until the mask file has been measured."""
    mask_legend: Legend | None = None
    """The legend of a mask that the user corrected under an earlier model, if it is not the manifest's."""

    @property
    def mask_name(self) -> str:
        return self.names[MASKS_DIRECTORY]

    @property
    def file_names(self) -> list[str]:
        """The names in `files`, and that of the mask even if infer.py did not write it."""
        return list(dict.fromkeys([self.mask_name, *self.files]))

    @property
    def corrected_summary(self) -> ImageSummary | None:
        """The summary of the corrected mask, which is taken to be exact. None for a predicted mask."""
        if not self.derivation or (pixels := self.derivation.corrected_pixels) is None:
            return None
        return ImageSummary(self.summary.image, pixels, dict(pixels), self.summary.novelty)

    @model_validator(mode="before")
    @classmethod
    def _migrate_recipe(cls, fields: Any) -> Any:
        """Earlier releases stored the split labels in the recipe, and always measured the predicted mask."""
        match fields:
            case {
                "recipe": {"round_classes": labels, **recipe},
                "names": {"masks": name},
                "files": {**files},
            }:
                options = {"split_labels": labels}
                derivation = {"version": 1, "mask_checksum": files.get(name, ""), "object_options": options}
                return fields | {"recipe": recipe, "derivation": derivation}
        return fields


class Manifest:
    """An append-only log. A line is a `ManifestRecord` or the legend as JSON, or a written file's checksum.

    Each rank appends to its own file, since concurrent appends may interleave on a network file system.
    """

    def __init__(self, root: Path, rank: int = 0) -> None:
        self.root = root
        self.path = root / (f"{MANIFEST_NAME}-{rank}" if rank else MANIFEST_NAME)
        self.records: dict[str, ManifestRecord] = {}
        """The last record of each image, by image name."""
        self.checksums: set[str] = set()
        """A file whose checksum is not among these is user-owned."""
        self.legend: Legend | None = None
        """The model's legend. Earlier releases did not store it."""

    def load_entries(self) -> None:
        """Read the files of all ranks. Invalid records, such as truncated ones, are ignored."""
        for path in self._list_files():
            for line in read_lines(path):
                if not line.startswith("{"):
                    self.checksums.add(line)
                    continue
                with suppress(ValueError):
                    entry = json.loads(line)
                    if "legend" in entry:
                        self.legend = Legend.model_validate(entry["legend"])
                    else:
                        record = ManifestRecord.model_validate(entry)
                        self.records[record.summary.image] = record

    def compute_checksum(self, name: str) -> str | None:
        """Return the current checksum of the file `name`, or None if it does not exist."""
        path = self.root / name
        return compute_file_checksum(name, path) if os.path.exists(path) else None  # noqa: PTH110, as the name may be too long

    def has_file(self, name: str) -> bool:
        """Return whether `name` exists. A directory counts as a file only if it is a Zarr store."""
        path = self.root / name
        return os.path.lexists(path) and (is_zarr(path) or not path.is_dir())

    def find_table_name(self, record: ManifestRecord) -> str | None:
        """Return the name of an unmodified copy of the object table of `record`, if there is one."""
        names = (record.names.get(kind, "") for kind in (TABLE_COPIES_DIRECTORY, MEASUREMENTS_DIRECTORY))
        return next(
            (
                name
                for name in names
                if name in record.files and self.compute_checksum(name) == record.files[name]
            ),
            None,
        )

    def is_generated_file(self, name: str) -> bool:
        """Return whether infer.py wrote the current content of the file `name`."""
        return self.compute_checksum(name) in self.checksums

    def is_user_file(self, name: str) -> bool:
        """Return whether `name` exists and was either not written by infer.py or modified afterwards."""
        return self.has_file(name) and not self.is_generated_file(name)

    def resolve_source_path(self, record: ManifestRecord) -> Path:
        return Path(os.path.normpath(self.root.resolve() / record.source))

    def add_record(self, record: ManifestRecord) -> None:
        self._append_line(_serialize_record(record))
        self.records[record.summary.image] = record

    def add_checksum(self, checksum: str) -> None:
        if checksum not in self.checksums:
            self._append_line(checksum)
            self.checksums.add(checksum)

    def replace_records(self, records: Iterable[ManifestRecord], legend: Legend) -> None:
        """Atomically keep only `records`, `legend` and all checksums, in this rank's file alone."""
        records_by_image = {record.summary.image: record for record in records}
        other_paths = [path for path in self._list_files() if path != self.path]
        if (records_by_image, legend) == (self.records, self.legend) and not other_paths:
            return
        self.load_entries()  # Keep the checksums that a concurrent command has added.
        self.records, self.legend = records_by_image, legend
        legend_line = json.dumps({"legend": legend.model_dump()})
        lines = [*sorted(self.checksums), legend_line, *map(_serialize_record, records_by_image.values())]
        write_file_atomically(self.path, "\n".join(lines).encode())
        # Delete in reading order, so that an interruption cannot make an older record the last of its image.
        for path in other_paths:
            with guard_file_write(path):
                path.unlink()

    def _list_files(self) -> list[Path]:
        """Return the files of all ranks in reading order, but no similarly named file, such as a backup."""
        with wrap_read_errors(self.root):
            return [
                path
                for name in READABLE_MANIFEST_NAMES
                for path in sorted(self.root.glob(f"{name}*"))
                if re.fullmatch(r"(-\d+)?", path.name.removeprefix(name))
            ]

    def _append_line(self, line: str) -> None:
        # The newline is written first, so that a truncated line cannot corrupt the next.
        with guard_file_write(self.path), self.path.open("a") as file:
            file.write(f"\n{line}")


def has_manifest(directory: Path) -> bool:
    return any((directory / name).exists() for name in READABLE_MANIFEST_NAMES)


def compute_file_checksum(name: str, path: Path) -> str:
    return compute_digest(path, os.fsencode(normalize_filename(name)))


def normalize_filename(name: Path | str) -> str:
    """Return `name` in NFC and case-folded, since some file systems ignore case and Unicode form."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def _serialize_record(record: ManifestRecord) -> str:
    return json.dumps(record.model_dump(exclude_defaults=True) | {"summary": record.summary._asdict()})
