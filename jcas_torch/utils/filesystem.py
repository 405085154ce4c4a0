"""File discovery, text reading, checksums, atomic writes, and the formatting of their errors."""

import hashlib
import os
import re
import shutil
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory

from jcas_torch.errors import InputError

StrPath = str | os.PathLike[str]

ZARR_SUFFIX = ".zarr"
"""A directory with this extension is treated as a single file."""

NIFTI_SUFFIXES = (".nii", ".nii.gz")

SYSTEM_DIRECTORIES = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
"""Non-hidden directories in which operating systems store thumbnails, indices and deleted files."""

PARTIAL_SUFFIX = ".jcas-partial"
"""The suffix of a hidden temporary directory. Only a killed process leaves one on disk."""

MEMBER_PATTERN = re.compile(r"(?i)(?P<stem>.+)@(?P<member>[^@]+?)(?P<suffix>(\.ome)?\.[^.]+)")
"""The file name of a member path, such as `scan@2.ome.tif` for the series 2 of `scan.ome.tif`."""


def is_zarr(path: Path) -> bool:
    return path.suffix.lower() == ZARR_SUFFIX


def get_suffix(path: PurePath) -> str:
    """Return the lower-case extension of `path`. The two-part `.nii.gz` counts as one extension."""
    return NIFTI_SUFFIXES[1] if path.name.lower().endswith(NIFTI_SUFFIXES[1]) else path.suffix.lower()


def remove_suffix[P: PurePath](path: P) -> P:
    stripped_path = path.with_suffix("")
    return stripped_path.with_suffix("") if get_suffix(path) == NIFTI_SUFFIXES[1] else stripped_path


def make_member_path(container_path: Path, member: str) -> Path:
    """Return the path that names one of several images in a file. It does not exist on disk.

    `member` is a series index or the path of a Zarr group, in which `+` replaces `/`.
    """
    name = re.sub(
        r"(?i)(\.ome)?\.[^.]+$", lambda suffix: f"@{member.replace('/', '+')}{suffix[0]}", container_path.name
    )
    return container_path.with_name(name)


def split_member_path(path: Path) -> tuple[Path, str]:
    """Return the arguments of `make_member_path` that give `path`, or `path` and "" for any other path."""
    if (match := MEMBER_PATTERN.fullmatch(path.name)) and not os.path.lexists(path):
        container_path = path.with_name(match["stem"] + match["suffix"])
        if container_path.exists():
            return container_path, match["member"].replace("+", "/")
    return path, ""


def get_container_path(path: Path) -> Path:
    """Return the file on disk that holds the image at `path`, which may be a member path."""
    return split_member_path(path)[0]


def get_file_version(path: Path) -> tuple[Path, int, int, int]:
    """Return a cache key that changes when the file that holds `path` is modified or replaced."""
    stat = get_container_path(path).stat()
    return path.absolute(), stat.st_ino, stat.st_mtime_ns, stat.st_size


def require_directory(path: StrPath) -> Path:
    directory = Path(str(path)).expanduser()
    if not directory.is_dir():
        raise InputError(f"{directory}: {'not a' if directory.exists() else 'no such'} directory")
    return directory


def find_files(root: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """Return the non-hidden files under `root`, sorted, following symbolic links.

    If `suffixes` is given, only files with one of those lower-case extensions are returned.
    """

    def walk_directory(directory: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
        if (resolved_path := directory.resolve()) in ancestors:
            return
        with wrap_read_errors(directory):
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in SYSTEM_DIRECTORIES:
                continue
            path = directory / entry.name
            if entry.is_dir() and not is_zarr(path):
                yield from walk_directory(path, ancestors | {resolved_path})
            elif suffixes is None or get_suffix(path) in suffixes:
                yield path

    return list(walk_directory(root, frozenset()))


def find_child(directory: Path, *names: str) -> Path | None:
    """Return the entry of `directory` that matches the first existing of `names`, ignoring case, or None."""
    with wrap_read_errors(directory):
        entries = {path.name.casefold(): path for path in sorted(directory.iterdir())}
    return next((entries[name.casefold()] for name in names if name.casefold() in entries), None)


def get_relative_stem(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, without its extension, in NFC and with forward slashes."""
    return unicodedata.normalize("NFC", remove_suffix(path.relative_to(directory)).as_posix())


def read_lines(path: Path) -> list[str]:
    """Return the non-blank lines of a UTF-8 text file, stripped and normalised to NFC."""
    with wrap_read_errors(path):
        text = unicodedata.normalize("NFC", path.read_text("utf-8-sig"))
    return [line.strip() for line in text.split("\n") if line.strip()]


def compute_digest(path: Path, extra_bytes: bytes = b"") -> str:
    """Return the SHA-256 of the file's bytes followed by `extra_bytes`.

    For a directory, such as a Zarr store, the digest covers the names and contents of all its entries.
    For a member path, it covers the member's group in a store, or else the whole file and the member's name.
    """
    with wrap_read_errors(path):
        container_path, member = split_member_path(path)
        if member and container_path.is_dir():
            return compute_digest(container_path / member, extra_bytes)
        if member:
            container_digest = _compute_container_digest(get_file_version(container_path))
            digest = hashlib.sha256(f"{container_digest}@{member}".encode())
        elif path.is_dir():
            digest = hashlib.sha256()
            for entry in sorted(path.iterdir()):
                digest.update(compute_digest(entry, os.fsencode(entry.name)).encode())
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
    digest.update(extra_bytes)
    return digest.hexdigest()


@lru_cache(maxsize=16)
def _compute_container_digest(version: tuple[Path, int, int, int]) -> str:
    """Hash a file once for all of its members. `version` is the result of `get_file_version`."""
    return compute_digest(version[0])


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception in the block, except `MemoryError`, to an `InputError` that names `path`.

    Decoders raise almost any exception type on corrupt data.
    """
    try:
        yield
    except (InputError, MemoryError):
        raise
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "strerror", None)
        raise InputError(f"{path}: cannot be read: {' '.join(str(cause or error).split())}") from error


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Prefix `path` to an `InputError` raised in the block, replacing the generic prefix `images`."""
    try:
        yield
    except InputError as error:
        cause = str(error).removeprefix(f"{path}: ").removeprefix("images: ")
        raise InputError(f"{path}: {cause}") from error


def format_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` of `items` with commas, followed by the count of those omitted."""
    texts = list(map(str, items))
    return ", ".join(texts[:max_items]) + (
        f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    )


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or plural of `noun`, such as "1 image" or "2 images"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def write_file_atomically(path: Path, content: bytes) -> None:
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextmanager
def replace_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the file name of `path`, then `fsync` it and rename it to `path`.

    The `fsync` ensures that the file also survives a power failure.
    """
    with guard_file_write(path), make_staging_path(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)


@contextmanager
def replace_directory(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a directory, then swap it for the existing directory `path`."""
    with guard_file_write(path), make_staging_path(path) as temporary_path:
        yield temporary_path
        path.rename(temporary_path.with_suffix(PARTIAL_SUFFIX))
        temporary_path.rename(path)


@contextmanager
def create_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a directory, then rename it to `path`.

    If a concurrent process has created `path` in the meantime, its directory is kept.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with make_staging_path(path) as temporary_path:
        yield temporary_path
        try:
            temporary_path.replace(path)
        except OSError:
            if not any(path.glob("*")):
                raise


@contextmanager
def make_staging_path(path: Path) -> Iterator[Path]:
    """Yield a path with the file name of `path`, in a hidden temporary directory next to it.

    The directory and its contents are removed on exit.
    """
    with TemporaryDirectory(PARTIAL_SUFFIX, ".", path.parent) as directory:
        yield Path(directory, path.name)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files and directories that a killed process left in `directory`."""
    for path in directory.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def guard_file_write(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and convert `OSError` to an `InputError` that names `path`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cause = (
            f"{error.filename} is not a directory" if isinstance(error, FileExistsError) else error.strerror
        )
        raise InputError(f"{path}: cannot be written: {cause or error}") from error
