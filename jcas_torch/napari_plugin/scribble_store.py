"""The files of a dataset directory that is being annotated: its images, strokes and class names."""

import os
import re
import shutil
import threading
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

import numpy as np
import tifffile
from filelock import FileLock, Timeout

from jcas_torch.data.class_table import (
    CLASS_LIST_FILENAMES,
    UNLABELLED_NAMES,
    ClassTable,
    assign_class_names,
    read_class_table,
)
from jcas_torch.data.discovery import (
    MASK_DIRECTORY_NAMES,
    ImageMatcher,
    find_image_directory,
    get_dataset_stem,
    has_mask_name,
    index_dataset_images,
)
from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.masks.directory import assign_mask_stacks
from jcas_torch.data.masks.reader import MaskSource, find_masks
from jcas_torch.data.scribbles import read_mask_stroke_table
from jcas_torch.errors import InputError
from jcas_torch.io.image import decode_raster, find_images, get_intensities, load_stack
from jcas_torch.io.limits import get_limits
from jcas_torch.io.registry import read_header, try_read_header
from jcas_torch.napari_plugin.stroke_files import (
    get_stroke_suffix,
    lacks_alignment_metadata,
    read_stroke_file,
    write_stroke_file,
)
from jcas_torch.napari_plugin.stroke_root import resolve_stroke_root
from jcas_torch.utils.filesystem import (
    find_child,
    guard_file_write,
    make_staging_path,
    replace_file_atomically,
    write_file_atomically,
)

BACKUP_DIRECTORY_NAME = ".originals"
"""The hidden directory that keeps a file from before its conversion, or from before a class was deleted."""


class ScribbleStore:
    """Reads and writes strokes and class names. Writes are synchronous and atomic, from any thread.

    A file lock restricts the directory to one window at a time.
    """

    def __init__(self, directory: Path) -> None:
        self.root, errors = resolve_stroke_root(directory), ErrorCollector()
        self.image_directory = find_image_directory(self.root)
        all_paths = index_dataset_images(self.root, (), errors)
        errors.raise_errors()
        image_paths = {stem: path for stem, path in all_paths.items() if not has_mask_name(stem)} or all_paths
        self.stems, self.paths = list(image_paths), list(image_paths.values())
        self._scribble_directory = find_child(self.root, "scribbles") or self.root / "scribbles"
        self._stroke_files: dict[int, list[Path]] = {}
        """The stroke files that are named after each image, by image index."""
        self._shared_sources: dict[int, MaskSource] = {}
        """Each image's strokes in a file for a whole directory, such as napari's Labels.tif."""
        self._file_access_lock = threading.RLock()
        self._mask_table: ClassTable | None = None
        """The classes of the dataset's masks, if it has any."""
        with suppress(InputError):  # Invalid masks must not prevent painting. Training reports them.
            self._mask_table = read_mask_stroke_table(self.root)
        self._index_stroke_files(image_paths)
        self._lock = FileLock(self.root / ".jcas-paint.lock", thread_local=False)
        with guard_file_write(Path(self._lock.lock_file)):
            try:
                self._lock.acquire(blocking=False)
            except Timeout:
                raise InputError(f"{self.root}: is open in another window; close that first") from None

    def release_lock(self) -> None:
        self._lock.release()

    @property
    def annotated_indices(self) -> list[int]:
        """The indices of the images that have a stroke file."""
        with self._file_access_lock:
            return sorted(self._stroke_files.keys() | self._shared_sources.keys())

    def read_strokes(self, index: int, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Read the D×H×W uint8 strokes of image `index`, which must have `shape` if that is given.

        Raise `InputError` for a file that could not be written back without loss.
        """
        strokes = np.zeros(shape, np.uint8) if shape else None
        with self._file_access_lock:
            for source in self._list_sources(index):
                values = read_stroke_file(source, self.paths[index])
                check_label_shape(source, values.shape, values.shape if strokes is None else strokes.shape)
                strokes = values if strokes is None else np.where(values, values, strokes)
        assert strokes is not None, "an image without a stroke file needs `shape`"
        return strokes

    def write_strokes(self, index: int, strokes: np.ndarray) -> None:
        with self._file_access_lock:
            if self._mask_table and self._read_table() is self._mask_table:
                # State the stroke values, which train.py would otherwise infer from the masks again.
                self.write_classes(self.read_classes(set()))
            self._split_shared_files()
            self._write_stroke_file(index, strokes)

    def convert_stroke_files(self) -> None:
        """Rewrite the files that train.py would refuse, or would align differently from `read_strokes`."""
        with self._file_access_lock:
            for index in self.annotated_indices:
                sources = self._list_sources(index)
                has_conflict = self._shared_sources and index in self._stroke_files
                if has_conflict or lacks_alignment_metadata(sources[-1], self.paths[index]):
                    self._replace_strokes(index, self.read_strokes(index))

    def erase_value(self, value: int) -> None:
        """Erase the strokes with `value` from every image. The previous files are backed up."""
        indices = [index for index in self.annotated_indices if (self.read_strokes(index) == value).any()]
        for index in indices:
            strokes = self.read_strokes(index)
            self._replace_strokes(index, np.where(strokes == value, 0, strokes))

    def read_classes(self, used_values: set[int]) -> dict[int, str]:
        """Return the class name of each value, as train.py would for strokes that contain `used_values`."""
        if not (table := self._read_table()):
            return {value: f"class {value}" for value in sorted(used_values)}
        return assign_class_names(used_values, {0}, table, 1, lambda _: self._scribble_directory)

    def validate_classes(self, names: Mapping[int, str]) -> Path:
        """Return the file for `write_classes`, or raise `InputError` if it cannot store `names`."""
        table = self._read_table()
        for name in self._mask_table.names if self._mask_table else ():
            if table and name in table.names and name not in names.values():
                raise InputError(f"{name!r} is a class of the masks, so it cannot be renamed or deleted here")
        if table and table.path.name.casefold() not in CLASS_LIST_FILENAMES:
            raise InputError(f"{table.path}: names this dataset's classes; add, rename or delete them there")
        for name in names.values():
            if not name.strip() or not name.isprintable() or name.casefold() in UNLABELLED_NAMES:
                raise InputError(f"{name!r} cannot be the name of a class")
            if list(names.values()).count(name) > 1:
                raise InputError(f"there is a class called {name!r} already")
        return table.path if table else self.root / "classes.txt"

    def write_classes(self, names: Mapping[int, str]) -> None:
        """Write one class name per line, prefixed by its value if a plain list would be ambiguous."""
        path = self.validate_classes(names)
        is_plain_list = sorted(names) == list(range(1, len(names) + 1))
        is_plain_list = is_plain_list and not any(re.match(r"[\d#]", name) for name in names.values())
        lines = (
            f"{name}\n" if is_plain_list else f"{value}: {name}\n" for value, name in sorted(names.items())
        )
        if names:
            write_file_atomically(path, "".join(lines).encode())
        else:  # An empty class list is invalid.
            with guard_file_write(path):
                path.unlink(missing_ok=True)

    def _read_table(self) -> ClassTable | None:
        directory = self._scribble_directory
        stroke_table = read_class_table(directory) if directory.is_dir() else None
        return stroke_table or self._mask_table or read_class_table(self.root)

    def _index_stroke_files(self, image_paths: Mapping[str, Path]) -> None:
        matcher, unmatched_files = ImageMatcher(image_paths), dict[str, Path]()
        stem_indices = {stem: index for index, stem in enumerate(image_paths)}
        for path in find_masks(self._scribble_directory) if self._scribble_directory.is_dir() else ():
            file_stem = get_dataset_stem(self.root, path, MASK_DIRECTORY_NAMES)
            if len(stems := matcher.find_images(file_stem)) == 1:
                self._stroke_files.setdefault(stem_indices[stems[0]], []).append(path)
            elif not stems:
                unmatched_files[file_stem] = path
        # Among per-image files, an unmatched file may instead belong to an image that was removed.
        with suppress(InputError) if self._stroke_files else nullcontext():
            self._shared_sources = {
                stem_indices[stem]: source
                for stem, source in assign_mask_stacks(unmatched_files, image_paths, []).items()
                if not self._stroke_files or source.page_index is not None or source.path.stem == "Labels"
            }
        # Raise for an invalid page now, since it would otherwise make every save fail.
        for index in self._shared_sources:
            self.read_strokes(index)

    def _list_sources(self, index: int) -> list[MaskSource]:
        """Return the sources of image `index`, in ascending precedence.

        There are two after an interrupted `_split_shared_files`, or if an earlier release saved strokes next
        to a shared file.
        """
        files = self._stroke_files.get(index, [])
        if len(files) > 1:
            if (stroke_path := self._get_stroke_path(index)) not in files:
                raise InputError(
                    f"{files[0]}: {self.paths[index]} is labelled by {files[1].name} too; remove one"
                )
            files = [stroke_path]
        return [*filter(None, [self._shared_sources.get(index)]), *map(MaskSource, files)]

    def _split_shared_files(self) -> None:
        """Replace the shared files with one file for each image, since train.py does not read both kinds."""
        for index in self._shared_sources:
            self._write_stroke_file(index, self.read_strokes(index))
        for path in {source.path for source in self._shared_sources.values()}:
            back_up_file(path, self._scribble_directory)
            self._shared_sources = {
                index: source for index, source in self._shared_sources.items() if source.path != path
            }

    def _replace_strokes(self, index: int, strokes: np.ndarray) -> None:
        if (stroke_path := self._get_stroke_path(index)).exists():
            back_up_file(stroke_path, self._scribble_directory, keep_original=True)
        self.write_strokes(index, strokes)

    def _write_stroke_file(self, index: int, strokes: np.ndarray) -> None:
        stroke_path = self._get_stroke_path(index)
        with replace_file_atomically(stroke_path) as temporary_path:
            write_stroke_file(temporary_path, strokes, self.paths[index])
        for old_path in set(self._stroke_files.get(index, ())) - {stroke_path}:
            back_up_file(old_path, self._scribble_directory)
        self._stroke_files[index] = [stroke_path]

    def _get_stroke_path(self, index: int) -> Path:
        return self._scribble_directory / f"{self.stems[index]}{get_stroke_suffix(self.paths[index])}"


def check_label_shape(source: object, shape: tuple[int, ...], image_shape: tuple[int, ...]) -> None:
    if shape != image_shape:
        raise InputError(
            f"{source}: has shape {shape} (slices, rows, columns), but its image has {image_shape}"
        )


def back_up_file(path: Path, directory: Path, *, keep_original: bool = False) -> None:
    """Move `path`, or copy it if `keep_original`, to an unused path in the backups of `directory`."""
    candidate_paths = (
        directory / BACKUP_DIRECTORY_NAME / str(version) / path.relative_to(directory) for version in count(1)
    )
    backup_path = next(backup_path for backup_path in candidate_paths if not os.path.lexists(backup_path))
    with guard_file_write(backup_path):
        if keep_original:
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, backup_path)
        else:
            path.rename(backup_path)


def check_fits_in_memory(path: Path) -> None:
    if read_header(path).is_large:
        raise InputError(
            f"{path}: napari must load the whole image, so the limit is {get_limits().max_pixels // 10**6} "
            "megapixels; paint on crops of it, and run infer.py on the whole image"
        )


def read_image_array(path: Path) -> np.ndarray:
    """Read `path` as an upright D×H×W×C array of raw values, with NaN for no data. D is 1 for a 2-D image."""
    check_fits_in_memory(path)
    header = read_header(path)
    header.check_axes_named(path)
    raster = load_stack(path).raster if header.stack else decode_raster(path)
    pixels = get_intensities(path, raster)
    if raster.missing_mask is not None:
        pixels = np.where(raster.missing_mask[..., None], np.float32("nan"), pixels.astype(np.float32))
    return pixels.reshape(header.stack.slice_count if header.stack else 1, -1, *pixels.shape[1:])


def read_slice_step(path: Path) -> float | None:
    """Return the slice spacing of a volume in pixels, or None for a time series or a 2-D image."""
    stack = try_read_header(path).stack
    return stack.aspect_ratio if stack and stack.time_count == 1 else None


def add_image(
    root: Path, name: str, pixels: np.ndarray, axes: str, calibration: Mapping[str, object] | None = None
) -> Path:
    """Save `pixels` as a TIFF in `root`/images and return its path.

    `calibration` contains OME attributes, such as `PhysicalSizeX`. An existing file with the same pixels and
    calibration is reused, and no file is overwritten.
    """
    stem = (
        "".join(character if character.isalnum() or character in "-_ " else "_" for character in name).strip()
        or "image"
    )
    image_directory = find_image_directory(root) if root.is_dir() else root
    if image_directory == root:
        if root.is_dir() and find_images(root):
            raise InputError(
                f"{root}: has image files outside images/; choose an empty or a labelled directory"
            )
        image_directory = root / "images"
    pixels = pixels.astype(np.uint8) * 255 if pixels.dtype == bool else pixels
    if calibration and pixels.dtype.name in ("float16", "int64", "uint64"):  # OME has no such types.
        pixels = pixels.astype(np.result_type(pixels.dtype, np.float32))
    path = image_directory / f"{stem}.tif"
    with guard_file_write(path), make_staging_path(path) as temporary_path:
        tifffile.imwrite(
            temporary_path,
            pixels,
            photometric="rgb" if axes.endswith("S") else "minisblack",
            ome=bool(calibration),
            metadata={"axes": axes, **(calibration or {})},
        )
        header = read_header(temporary_path)
        for copy_number in count(2):
            if not any(image_directory.glob(f"{path.stem}.*")):
                temporary_path.rename(path)
                break
            if try_read_header(path) == header and np.array_equal(
                tifffile.imread(path).squeeze(), pixels.squeeze(), equal_nan=True
            ):
                break
            path = image_directory / f"{stem}-{copy_number}.tif"
    return path
