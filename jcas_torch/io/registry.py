"""The file formats: detection, opening of files, the choice of a mask writer, and unsupported images."""

import mimetypes
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np

from jcas_torch.errors import InputError
from jcas_torch.io.formats.base import ImageFile
from jcas_torch.io.lazy_array import LazyArray
from jcas_torch.io.legend import Legend
from jcas_torch.io.raster import NO_HEADER, ImageHeader, StoredGeometry
from jcas_torch.io.unsupported import describe_unsupported_image
from jcas_torch.utils.filesystem import (
    NIFTI_SUFFIXES,
    ZARR_SUFFIX,
    find_files,
    format_list,
    get_container_path,
    get_suffix,
    make_member_path,
    wrap_read_errors,
)
from jcas_torch.utils.optional_imports import require_extra

IMAGE_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+", b"\x89PNG", b"\xff\xd8\xff", b"GIF8")

SIDECAR_SUFFIXES = {".ovr", ".msk", ".thm"}
"""Overviews, masks and thumbnails that programs store next to an image."""


class FileFormat(NamedTuple):
    """A registry entry. It names its `ImageFile` class, so that the format's library is imported lazily."""

    class_name: str
    """`module:Class`, within `jcas_torch.io.formats`."""
    suffixes: tuple[str, ...]
    signatures: tuple[bytes, ...] = ()
    """The leading bytes that identify a file regardless of its extension. If empty, `suffixes` do."""
    mask_suffix: str | None = None
    """The extension of a written mask. None means that of its image."""
    extra: str = ""
    """The extra that installs the format's library, if that is optional."""

    def load_class(self, path: Path) -> type[ImageFile]:
        """Import the class. `path` is the file that the error names if the extra is missing."""
        with require_extra(self.extra, path) if self.extra else nullcontext():
            return resolve_name(f"jcas_torch.io.formats.{self.class_name}")

    def matches_file(self, path: Path) -> bool:
        if not self.signatures:
            return get_suffix(path) in self.suffixes
        with wrap_read_errors(path), get_container_path(path).open("rb") as file:
            return file.read(max(map(len, self.signatures))).startswith(self.signatures)


TIFF_FORMAT = FileFormat(
    "tiff:TiffImageFile", (".tif", ".tiff", ".gtif", ".gtiff", ".btf", ".svs"), (b"II", b"MM"), ".tif"
)
PILLOW_FORMAT = FileFormat(
    "pillow:PillowFile",
    (".png", ".jpg", ".jpeg", ".jfif", ".heic", ".heif", ".bmp", ".webp", ".gif", ".pgm", ".ppm"),
    mask_suffix=".png",
)
"""The fallback for a file that matches no format."""

IMAGE_FORMATS = (
    FileFormat("zarr:ZarrFile", (ZARR_SUFFIX,), extra="large"),
    FileFormat("nifti:NiftiFile", NIFTI_SUFFIXES, extra="nifti"),
    TIFF_FORMAT,
    PILLOW_FORMAT,
)
"""In the order of detection."""

MASK_FORMATS = (FileFormat("numpy:NumpyFile", (".npy",)), *IMAGE_FORMATS)

IMAGE_SUFFIXES = {suffix for file_format in IMAGE_FORMATS for suffix in file_format.suffixes}
MASK_SUFFIXES = {suffix for file_format in MASK_FORMATS for suffix in file_format.suffixes}


def detect_format(path: Path, formats: Sequence[FileFormat] = IMAGE_FORMATS) -> FileFormat:
    return next((file_format for file_format in formats if file_format.matches_file(path)), PILLOW_FORMAT)


@contextmanager
def open_file(path: Path, formats: Sequence[FileFormat] = IMAGE_FORMATS) -> Iterator[ImageFile]:
    """Open `path` as one of `formats`. An exception in the block becomes an `InputError` that names it."""
    with wrap_read_errors(path), closing(detect_format(path, formats).load_class(path)(path)) as file:
        yield file


def list_images(path: Path) -> list[Path]:
    """Return `path`, or the member path of each of its images if it holds several series or wells.

    An unreadable file is returned as it is, since decoding reports the error.
    """
    with suppress(InputError), wrap_read_errors(path):
        members = detect_format(path).load_class(path).list_members(path) if path.exists() else [""]
        paths = [make_member_path(path, member) if member else path for member in members]
        # A file with a member's name would hide that member.
        if members == [""] or not any(map(os.path.lexists, paths)):
            return paths
    return [path]


def list_embedded_masks(path: Path) -> list[Path]:
    """Return the member paths of the masks that are stored in the same file as the image at `path`."""
    with suppress(InputError), open_file(path) as file:
        return [make_member_path(get_container_path(path), member) for member in file.list_label_members()]
    return []


def read_header(path: Path) -> ImageHeader:
    with open_file(path) as file:
        return file.header


def try_read_header(path: Path) -> ImageHeader:
    """Return the header of `path`, or `NO_HEADER` if it is corrupt. Decoding reports the error later."""
    with suppress(InputError):
        return read_header(path)
    return NO_HEADER


def read_stored_geometry(path: Path) -> StoredGeometry:
    """Return the stored size and the orientation of the image, without decoding its pixels."""
    with open_file(path) as file:
        return file.read_stored_geometry()


@dataclass(frozen=True)
class MaskWriter:
    """Writes masks with the axes, spacing and georeferencing of one image. The default writes a plain PNG.

    It keeps no file open, so a job can hold one for each of its images.
    """

    file_format: FileFormat = PILLOW_FORMAT
    image_path: Path = Path()
    header: ImageHeader = NO_HEADER

    @property
    def suffix(self) -> str:
        return self.file_format.mask_suffix or get_suffix(self.image_path)

    @property
    def object_id_writer(self) -> "MaskWriter":
        """A writer whose format can store 32-bit object ids."""
        return replace(self, file_format=TIFF_FORMAT) if self.file_format == PILLOW_FORMAT else self

    @property
    def probabilities_suffix(self) -> str:
        """The extension of the image's own format for a stack or a GeoTIFF, and otherwise `.npy`."""
        return self.object_id_writer.suffix if self.header.stack or self.header.geotags else ".npy"

    def write_probabilities(self, path: Path, probabilities: np.ndarray, legend: Legend) -> None:
        """Write float32 `probabilities`, which are L×H×W or, for a stack, L×N×H×W, to `path`."""
        if self.probabilities_suffix == ".npy":
            np.save(path, probabilities)
        else:
            file_class = self.object_id_writer.file_format.load_class(self.image_path)
            file_class.write_probabilities(path, probabilities, legend.names, self.image_path)

    def write_mask(self, path: Path, values: LazyArray, legend: Legend | None = None) -> None:
        """Write `values`, which are H×W or, for a stack, N×H×W, to `path`.

        With a `legend`, they are its class values and its `nodata` value. Without one, they are object ids.
        """
        file_class = self.file_format.load_class(self.image_path)
        file_class.write_mask(path, values, legend, self.image_path, self.header)


def select_writer(image_path: Path, mask_format: str = "auto") -> MaskWriter:
    """Return the writer for masks of the image at `image_path`. Only the image's header is read.

    A mask has the format of its image, except that a 2D TIFF or Pillow image gets a PNG or a TIFF.
    """
    header = try_read_header(image_path)
    file_format = PILLOW_FORMAT
    with suppress(InputError):
        file_format = detect_format(image_path)
    if file_format in (TIFF_FORMAT, PILLOW_FORMAT) and not header.stack:
        needs_tiff = header.is_large or mask_format == "tiff" or (header.geotags and mask_format != "png")
        file_format = TIFF_FORMAT if needs_tiff else PILLOW_FORMAT
    return MaskWriter(file_format, image_path, header)


def find_skipped_images(root: Path) -> list[Path]:
    """Return the unsupported image files under `root`, recursively, detected by extension or signature."""
    candidates = (
        path for path in find_files(root) if get_suffix(path) not in IMAGE_SUFFIXES | SIDECAR_SUFFIXES
    )
    return [
        path
        for path in candidates
        if describe_unsupported_image(path) or _has_image_media_type(path) or _has_image_signature(path)
    ]


def format_skipped_warnings(paths: Iterable[Path]) -> list[str]:
    """Return one warning message for each format in `paths`, with advice on how to convert it."""
    paths_by_description: dict[str, list[Path]] = {}
    for path in paths:
        description = (
            describe_unsupported_image(path) or "in an unsupported format; save it as TIFF, PNG or JPEG"
        )
        paths_by_description.setdefault(description, []).append(path)
    return [
        f"These files look like images, but are skipped: {format_list(files)}. Each is {description}."
        for description, files in paths_by_description.items()
    ]


def _has_image_media_type(path: Path) -> bool:
    return mimetypes.types_map.get(path.suffix.lower(), "").startswith("image/")


def _has_image_signature(path: Path) -> bool:
    if path.is_file():  # Opening a FIFO would block indefinitely.
        with suppress(OSError), path.open("rb") as file:
            leading_bytes = file.read(132)
            return leading_bytes.startswith(IMAGE_SIGNATURES) or leading_bytes[128:] == b"DICM"
    return False
