"""The choice of the dataset directory in which the strokes for a directory of images are stored."""

import os
from contextlib import suppress
from pathlib import Path

from jcas_torch.data.annotations.registry import find_mask_directories
from jcas_torch.data.discovery import (
    IMAGE_DIRECTORY_FILENAME,
    MASK_DIRECTORY_NAMES,
    find_image_directory,
    find_role_directories,
    has_mask_name,
)
from jcas_torch.data.folder import load
from jcas_torch.data.masks.reader import find_masks
from jcas_torch.errors import InputError
from jcas_torch.io.image import find_images
from jcas_torch.utils.filesystem import (
    find_child,
    find_files,
    is_zarr,
    require_directory,
    write_file_atomically,
)

ANNOTATION_SUFFIXES = {".json", ".geojson", ".gpkg", ".shp", ".roi", ".zip"}
"""The suffixes of other tools' annotation files. YOLO labels are recognised by their directory name."""


def resolve_stroke_root(directory: Path) -> Path:
    """Return the dataset root in which to store the strokes for `directory`.

    It is `directory` itself if that has images/, and train.py would learn from all strokes saved there.
    Otherwise it is a sibling directory that names the image directory in `IMAGE_DIRECTORY_FILENAME`.
    """
    if directory.is_file() or is_zarr(directory):
        raise InputError(f"{directory}: is a single image; select the directory that contains it")
    root = Path(os.path.abspath(require_directory(directory)))  # noqa: PTH100, since `resolve` would follow links
    if root.name.casefold() == "images":
        root = root.parent
    image_directory = find_image_directory(root)
    if not find_images(image_directory):
        raise InputError(f"{image_directory}: contains no readable images")
    sibling = root.with_name(f"{root.name}_strokes")
    if _refers_to_images(sibling, image_directory):
        return sibling
    if _has_strokes(root):
        if image_directory == root:
            raise InputError(f"{root}: contains scribbles/, but no images/; move the images into images/")
        return root
    if image_directory != root and (not _has_other_labels(root) or _has_only_training_masks(root)):
        return root
    if sibling.is_dir() and find_child(sibling, "images", IMAGE_DIRECTORY_FILENAME):
        raise InputError(
            f"{sibling}: is needed for the strokes on {root.name}, but belongs to other images; move it"
        )
    relative_path = Path("..", os.path.relpath(image_directory, root.parent)).as_posix()
    write_file_atomically(sibling / IMAGE_DIRECTORY_FILENAME, os.fsencode(f"{relative_path}\n"))
    return sibling


def _refers_to_images(root: Path, image_directory: Path) -> bool:
    """Return whether `root` is a dataset of `image_directory`. Earlier releases used a symbolic link."""
    with suppress(InputError):
        return find_image_directory(root).resolve() == image_directory.resolve()
    return False


def _has_only_training_masks(root: Path) -> bool:
    """Return whether `root` has masks that load without options, and no split that could exclude an image."""
    if find_mask_directories(root) and find_child(root, "images") and not find_child(root, "train.txt"):
        with suppress(InputError):
            splits = load(root)
            return not (splits.val or splits.test)
    return False


def _has_strokes(root: Path) -> bool:
    directory = find_child(root, "scribbles")
    return bool(directory and find_masks(directory))


def _has_other_labels(root: Path) -> bool:
    mask_directories = (
        directory
        for directory in find_role_directories(root, MASK_DIRECTORY_NAMES)
        if directory.name.casefold() != "scribbles"
    )
    return any(map(find_files, mask_directories)) or any(
        path.suffix.lower() in ANNOTATION_SUFFIXES or has_mask_name(path.stem) for path in find_files(root)
    )
