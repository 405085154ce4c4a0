"""Read access to the results in an output directory of infer.py."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import numpy as np

from jcas_torch.data.class_matching import match_classes
from jcas_torch.data.results.manifest import MASKS_DIRECTORY, Manifest, ManifestRecord
from jcas_torch.data.results.mask_file import open_mask_labels
from jcas_torch.data.results.migrations import recover_legend
from jcas_torch.errors import InputError
from jcas_torch.io.image import open_intensity_array
from jcas_torch.io.lazy_array import LazyArray, make_lookup_view
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import IMAGE_SUFFIXES, select_writer, try_read_header
from jcas_torch.utils.filesystem import (
    StrPath,
    compute_digest,
    find_files,
    get_suffix,
    remove_suffix,
    replace_directory,
    replace_file_atomically,
    require_directory,
)

INVALID_MASK_ADVICE = "correct it again, or move it elsewhere to predict it again"


@dataclass(frozen=True, eq=False)
class StoredResult:
    """One image's result in an output directory."""

    manifest: Manifest
    record: ManifestRecord
    legend: Legend
    """The legend of the output directory."""

    @property
    def image_name(self) -> str:
        """The image's POSIX path relative to the input directory, as in summary.csv."""
        return self.record.summary.image

    @property
    def image_path(self) -> Path:
        """The absolute path of the image when it was segmented. See `check_image`."""
        return self.manifest.resolve_source_path(self.record)

    @property
    def mask_path(self) -> Path:
        return self.manifest.root / self.record.mask_name

    @property
    def group(self) -> str:
        """The top-level subdirectory of the input that contains the image, or "" if there is none."""
        first_part, *other_parts = PurePosixPath(self.image_name).parts
        return first_part if other_parts and get_suffix(Path(first_part)) not in IMAGE_SUFFIXES else ""

    @cached_property
    def is_corrected(self) -> bool:
        """Whether the user has modified the mask file. The first access computes the file's checksum."""
        return self.manifest.is_user_file(self.record.mask_name)

    def find_current_measurements(self) -> Path | None:
        """Return the CSV file of the image's objects, unless the mask has changed since it was written."""
        derivation, name = self.record.derivation, self.manifest.find_table_name(self.record)
        is_current = derivation and derivation.mask_checksum == self.manifest.compute_checksum(
            self.record.mask_name
        )
        return self.manifest.root / name if name and is_current else None

    def has_unchanged_image(self) -> bool:
        """Return whether `image_path` is readable and still has the content that was segmented."""
        return try_compute_digest(self.image_path) == self.record.digest

    def check_image(self) -> None:
        """Raise `InputError` unless `has_unchanged_image`."""
        if not self.has_unchanged_image():
            raise InputError(
                f"{self.image_path}: the image of {self.mask_path} was moved or modified; restore it, or run "
                f"infer.py again with its new location as input and output={self.manifest.root}"
            )

    def check_mask_shape(self, mask_shape: Sequence[int]) -> None:
        """Raise `InputError` if a corrected mask has another shape than the image, if that still exists."""
        if self.has_unchanged_image():
            image_shape = open_intensity_array(self.image_path).shape[:-1]
            if tuple(mask_shape) != tuple(image_shape):
                mask_size, image_size = (
                    "×".join(map(str, shape[::-1])) for shape in (mask_shape, image_shape)
                )
                raise InputError(
                    f"{self.mask_path}: the mask is {mask_size}, but its image is {image_size}; "
                    f"{INVALID_MASK_ADVICE}"
                )

    def open_labels(self) -> LazyArray:
        """Open the mask as uint8 labels of `legend`, with `UNLABELLED` for nodata: H×W, or N×H×W for a stack.

        A large mask is decoded lazily, so index the result with a `Window`.
        """
        mask_legend = self.record.mask_legend or self.legend
        labels = open_mask_labels(self.mask_path, mask_legend, try_read_header(self.image_path).stack)
        if mask_legend.names == self.legend.names:
            return labels
        return make_lookup_view(labels, match_classes(mask_legend, self.legend))

    def write_labels(self, labels: np.ndarray) -> Self:
        """Replace the mask with `labels`, in the form of `open_labels`, and return the updated result."""
        path, record = self.mask_path, self.record.model_copy(update={"mask_legend": None})
        writer = select_writer(self.image_path, "png" if get_suffix(path) == ".png" else "tiff")
        with (replace_directory if path.is_dir() else replace_file_atomically)(path) as temporary_path:
            writer.write_mask(temporary_path, self.legend.value_table[labels], self.legend)
        if record != self.record:
            self.manifest.add_record(record)
        return replace(self, record=record)


def try_compute_digest(path: Path) -> str | None:
    """Return the digest of `path`, or None if it is missing or unreadable."""
    with suppress(InputError):
        return compute_digest(path)
    return None


class StoredResults(NamedTuple):
    legend: Legend
    """The classes of the model that wrote the directory."""
    results: list[StoredResult]
    """The results whose mask file exists, sorted by image name."""


def adopt_converted_masks(manifest: Manifest) -> None:
    """Point each record at its correction if an editor saved that with another extension, in memory."""
    recorded_names = {name for record in manifest.records.values() for name in record.file_names}
    mask_directory = manifest.root / MASKS_DIRECTORY
    paths = find_files(mask_directory, IMAGE_SUFFIXES) if mask_directory.is_dir() else []
    names_by_stem = {
        remove_suffix(path.relative_to(mask_directory)).as_posix(): name
        for path in paths
        if (name := path.relative_to(manifest.root).as_posix()) not in recorded_names
    }
    for image_name, record in manifest.records.items():
        name = names_by_stem.get(record.stem, "")
        if name and manifest.is_user_file(name) and not manifest.is_user_file(record.mask_name):
            names = record.names | {MASKS_DIRECTORY: name}
            manifest.records[image_name] = record.model_copy(update={"names": names})


def read_results(output_directory: StrPath) -> StoredResults:
    """Read the manifest of `output_directory`. Raise `InputError` if it is empty."""
    manifest = Manifest(require_directory(output_directory))
    manifest.load_entries()
    adopt_converted_masks(manifest)
    records = [
        record for _, record in sorted(manifest.records.items()) if manifest.has_file(record.mask_name)
    ]
    if not records:
        raise InputError(
            f"{manifest.root}: contains no results of infer.py; expected its whole `output` directory, "
            "including the hidden files"
        )
    legend = manifest.legend or recover_legend(manifest, records)
    return StoredResults(legend, [StoredResult(manifest, record, legend) for record in records])
