"""Download and caching of published dataset archives."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

import pooch

from jcas_torch.errors import InputError
from jcas_torch.utils.filesystem import (
    StrPath,
    create_directory_atomically,
    require_directory,
    wrap_read_errors,
)

CACHE_ENVIRONMENT_VARIABLE = "JCAS_CACHE"

MAX_NESTING_DEPTH = 4
"""The number of directory levels that are searched for a dataset's files. Archives differ in nesting."""


def get_cache_directory(name: str) -> Path:
    """Return the directory of dataset `name`, under $JCAS_CACHE or else the user's cache directory."""
    return (
        Path(os.environ.get(CACHE_ENVIRONMENT_VARIABLE) or pooch.os_cache("jcas-torch")).expanduser() / name
    )


def ensure_local_copy(name: str, root: StrPath | None, archives: Mapping[str, str | None]) -> Path:
    """Return `root` if given, or else a cache directory with `archives` (URL: checksum) extracted."""
    if root is not None:
        return require_directory(root)
    cache_directory = get_cache_directory(name)
    for url, checksum in archives.items():
        archive = cache_directory / url.rpartition("/")[2]
        if archive.with_suffix("").is_dir():
            continue
        try:
            _download_archive(url, checksum, archive)
        except (OSError, ValueError) as error:
            cause = error if isinstance(error, ValueError) else getattr(error, "strerror", None)
            raise InputError(
                f"dataset={name}: cannot download {url} ({cause or type(error).__name__}). "
                f"Put these files into {cache_directory}, or extract them into one directory "
                "and set dataset.root to it:" + "".join(f"\n  {url}" for url in archives)
            ) from error
        _extract_archive(archive)
    return cache_directory


def find_nested_path(root: Path, name: str) -> Path | None:
    """Return the shallowest file or directory under `root` that is called `name`, ignoring case."""
    for depth in range(MAX_NESTING_DEPTH + 1):
        if paths := sorted(root.glob("[!._]*/" * depth + name, case_sensitive=False)):
            return paths[0]
    return None


def require_nested_path(root: Path, name: str, advice: str) -> Path:
    """Call `find_nested_path`, and raise an `InputError` with `advice` if nothing is found."""
    if not (path := find_nested_path(root, name)):
        raise InputError(f"dataset.root: {root} contains no {name}; {advice}")
    return path


def _download_archive(url: str, checksum: str | None, archive: Path) -> None:
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16)
    pooch.retrieve(url, checksum, archive.name, archive.parent, downloader=downloader)


def _extract_archive(archive: Path) -> None:
    """Extract `archive` atomically into a sibling directory.

    `zipfile` creates no symbolic links, and strips `..` and absolute prefixes from member paths.
    """
    try:
        # By default pooch extracts in place, so an interruption would leave a partial dataset.
        with wrap_read_errors(archive), create_directory_atomically(archive.with_suffix("")) as directory:
            pooch.Unzip(extract_dir=str(directory.absolute()))(str(archive), "download", None)
    except InputError as error:
        raise InputError(f"{error}; delete it to download it again") from error
