"""Discovery of a dataset's files: the role and split of each directory, and matching to images by stem."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from jcas_torch.data.error_collector import ErrorCollector
from jcas_torch.data.labelled_image import SPLIT_NAMES
from jcas_torch.errors import InputError
from jcas_torch.io.image import find_images
from jcas_torch.io.registry import IMAGE_SUFFIXES
from jcas_torch.utils.filesystem import (
    find_child,
    format_list,
    get_relative_stem,
    get_suffix,
    read_lines,
    remove_suffix,
    wrap_read_errors,
)

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "img_dir", "imgs", "image", "img")
MASK_DIRECTORY_NAMES = (
    *("masks", "scribbles", "segmentationclasspng", "segmentationclass", "labels"),
    *("ann_dir", "annotations", "mask", "label", "ground_truth", "gt"),
)
"""In order of precedence, for a dataset that has several."""

IMAGE_DIRECTORY_FILENAME = "image_directory.txt"
"""In a dataset without images/, this file contains the image directory's path, relative to the dataset."""

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_PATTERN = re.compile(rf"(?i)(?<![a-z])({'|'.join(SPLIT_ALIASES)})(?![a-z])\d*")


def parse_role(name: str) -> str:
    """Return the directory `name` without its split: "masks" for "Train_Masks", and "" for "val2017"."""
    return SPLIT_PATTERN.sub("", name, count=1).strip("-_. ").casefold()


def parse_split(name: str) -> str | None:
    """Return the split that the directory `name` denotes, or None, as for "test tubes"."""
    split_match = SPLIT_PATTERN.search(name)
    if split_match and parse_role(name) in ("", *IMAGE_DIRECTORY_NAMES, *MASK_DIRECTORY_NAMES):
        return SPLIT_ALIASES[split_match[1].lower()]
    return None


def strip_role_directory(
    parts: Sequence[str], roles: Collection[str] = IMAGE_DIRECTORY_NAMES + MASK_DIRECTORY_NAMES
) -> str:
    """Join the path components `parts`, omitting the first directory whose role is in `roles`.

    `images/train/a`, `train/masks/a` and `train_masks/a` all give `train/a`.
    """
    for depth, name in enumerate(parts[:-1]):
        if parse_role(name) in roles:
            split = [split_match[0]] if (split_match := SPLIT_PATTERN.search(name)) else []
            return "/".join([*parts[:depth], *split, *parts[depth + 1 :]])
    return "/".join(parts)


def get_dataset_stem(
    root: Path, path: Path, roles: Collection[str] = IMAGE_DIRECTORY_NAMES + MASK_DIRECTORY_NAMES
) -> str:
    """Return the stem of `path` under `root` without its role directory. An image and its labels share it."""
    return strip_role_directory(get_relative_stem(path, root).split("/"), roles)


def list_subdirectories(directory: Path) -> list[Path]:
    with wrap_read_errors(directory):
        return sorted(path for path in directory.iterdir() if path.is_dir())


def find_split_directories(root: Path) -> list[Path]:
    """Return the subdirectories of `root` whose name is only a split name."""
    return [
        directory
        for directory in list_subdirectories(root)
        if parse_split(directory.name) and not parse_role(directory.name)
    ]


def find_role_directories(root: Path, roles: Collection[str]) -> list[Path]:
    """Return the directories in `root` or in its split directories whose role is in `roles`."""
    parents = root, *find_split_directories(root)
    return [
        directory
        for parent in parents
        for directory in list_subdirectories(parent)
        if parse_role(directory.name) in roles
    ]


def infer_splits_from_directories(stems: Iterable[str]) -> dict[str, list[str]] | None:
    """Call `group_by_split` with the split of the first split directory in each of `stems`."""
    return group_by_split(
        {stem: next(filter(None, map(parse_split, stem.split("/")[:-1])), None) for stem in stems}
    )


def group_by_split(split_by_stem: Mapping[str, str | None]) -> dict[str, list[str]] | None:
    """Return the sorted stems of each split. A stem without a split is in the training split.

    Return None if no stem is explicitly in the training split, since a name such as `test` is then ambiguous.
    """
    splits: dict[str, list[str]] = {}
    for stem, split in sorted(split_by_stem.items()):
        splits.setdefault(split or "train", []).append(stem)
    return splits if "train" in split_by_stem.values() else None


def _compile_affix_patterns(keyword_pattern: str) -> tuple[re.Pattern[str], ...]:
    """Compile the patterns that match `keyword_pattern` as a suffix and as a prefix of a filename."""
    return (
        re.compile(rf"(?i)[-_. ]+({keyword_pattern})$"),
        re.compile(rf"(?i)(?<![^/])({keyword_pattern})[-_. ]*(?=[^/]+$)"),
    )


MASK_KEYWORD_PATTERN = (
    "cp_masks|gtfine_labelids|masks?|labels?|lbl|simple segmentation|segmentation|segmented|seg"
    "|ground_?truth|gt|annotations?|annot|scribbles?|manual1"
)
MASK_AFFIX_PATTERNS = _compile_affix_patterns(
    f"{MASK_KEYWORD_PATTERN}|roiset|rois?|l|m|" + "|".join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES))
)
IMAGE_AFFIX_PATTERNS = _compile_affix_patterns("image|img|raw|rgb|sat|leftimg8bit|training|test")


class StemIndex:
    """Resolves user-written stems, which may have quotes, an extension, or extra or missing directories."""

    def __init__(self, stems: Iterable[str]) -> None:
        self.known_stems = set(stems)
        self.stems_by_basename = defaultdict(list)
        for stem in sorted(self.known_stems):
            self.stems_by_basename[_strip_ome_suffix(stem).rpartition("/")[2].casefold()].append(stem)

    def find_stems(self, text: str) -> list[str]:
        """Return every stem that `text` may refer to."""
        if text in self.known_stems:
            return [text]
        path = PurePosixPath(unicodedata.normalize("NFC", text).strip("\"'").replace("\\", "/"))
        parts = (remove_suffix(path) if get_suffix(path) in IMAGE_SUFFIXES else path).parts
        for start in range(len(parts)):
            for stem in "/".join(parts[start:]), strip_role_directory(parts[start:], IMAGE_DIRECTORY_NAMES):
                if stem in self.known_stems:
                    return [stem]
        path_suffix = _strip_ome_suffix("/".join(["", *parts])).casefold()
        candidates = self.stems_by_basename.get(path_suffix.rpartition("/")[2], [])
        return [stem for stem in candidates if f"/{_strip_ome_suffix(stem)}".casefold().endswith(path_suffix)]

    def resolve_stem(self, text: str, list_path: Path) -> str | None:
        """Return the stem that `text`, an entry of `list_path`, refers to unambiguously, or None."""
        if len(matches := self.find_stems(text)) > 1:
            raise InputError(f"{list_path}: {text!r} could be {format_list(matches)}; include its directory")
        return matches[0] if matches else None


class ImageMatcher:
    """Matches a label file to the image with the same stem, ignoring affixes such as `_mask`."""

    def __init__(self, images: Mapping[str, Path]) -> None:
        self.images = images
        self.stems_by_variant = defaultdict(set)
        for stem in images:
            for variant in _list_stem_variants(stem, IMAGE_AFFIX_PATTERNS):
                self.stems_by_variant[variant.casefold()].add(stem)

    def find_images(self, stem: str) -> list[str]:
        """Return the stem of every image that a label file with `stem` may belong to."""
        variants = _list_stem_variants(stem, MASK_AFFIX_PATTERNS)
        exact_matches = [variant for variant in variants if variant in self.images][:1]
        variant_matches = (
            sorted(self.stems_by_variant[candidate.casefold()])
            for candidate in variants
            if candidate.casefold() in self.stems_by_variant
        )
        return exact_matches or next(variant_matches, [])

    def match_files(
        self, files: Mapping[str, Path], errors: ErrorCollector, *, allow_unmatched: bool = False
    ) -> dict[str, Path]:
        """Re-key `files` from their own stems to the stems of their images.

        A file without an image is reported to `errors`, unless `allow_unmatched` is set.
        """
        masks: dict[str, Path] = {}
        for file_stem, path in files.items():
            matches = self.find_images(file_stem)
            if not matches:
                errors.extend([] if allow_unmatched else [f"{path}: no image has this file's name"])
            elif len(matches) > 1:
                errors.append(
                    f"{path}: could be the labels of {format_list(matches)}; name it after its image"
                )
            elif (existing_path := masks.setdefault(matches[0], path)) != path:
                errors.append(
                    f"{path}: {self.images[matches[0]]} is labelled by {existing_path.name} too; remove one"
                )
        return dict(sorted(masks.items()))


def find_image_directory(root: Path) -> Path:
    """Return the images/ of `root`, or else the directory in `IMAGE_DIRECTORY_FILENAME`, or else `root`."""
    if directory := find_child(root, "images", "JPEGImages"):
        return directory
    if not (path := find_child(root, IMAGE_DIRECTORY_FILENAME)):
        return root
    lines = [line.strip('"').replace("\\", "/") for line in read_lines(path)]
    if len(lines) != 1 or not os.path.isdir(root / lines[0]):  # noqa: PTH112, as the name may be too long
        raise InputError(
            f"{path}: expected one line with the path of the image directory, absolute or relative to "
            f"{root}, but {format_list(map(repr, lines)) or 'an empty file'} is not an existing directory"
        )
    return (root / lines[0]).resolve()


def index_dataset_images(
    root: Path, mask_directories: Collection[Path], errors: ErrorCollector
) -> dict[str, Path]:
    """Return the images of the dataset `root` that are outside `mask_directories`, by stem."""
    directory = find_image_directory(root)
    # Only the stems of images directly under `root` can still contain a role directory, as in train/images/a.
    roles = IMAGE_DIRECTORY_NAMES if directory == root else ()
    return index_files(
        (path for path in find_images(directory) if not any(map(path.is_relative_to, mask_directories))),
        lambda path: get_dataset_stem(directory, path, roles),
        errors,
    )


def index_files(
    paths: Iterable[Path],
    get_stem: Callable[[Path], str],
    errors: ErrorCollector,
    conflict_message: str = "has the same stem; rename or remove one",
) -> dict[str, Path]:
    """Key `paths` by `get_stem`. A duplicate stem, or an `InputError` of `get_stem`, is added to `errors`."""
    index: dict[str, Path] = {}
    for path in paths:
        with errors.collect_error():
            if (existing_path := index.setdefault(get_stem(path), path)) != path:
                existing_name = existing_path.name if existing_path.parent == path.parent else existing_path
                raise InputError(f"{path}: {existing_name} {conflict_message}")
    return index


def index_images(directory: Path, errors: ErrorCollector) -> dict[str, Path]:
    """Return the image files under `directory`, by stem."""
    return index_files(find_images(directory), lambda path: get_relative_stem(path, directory), errors)


def match_masks(images: Mapping[str, Path], directory: Path, errors: ErrorCollector) -> dict[str, Path]:
    """Return the mask files under `directory`, keyed by the stem of the matching entry of `images`."""
    return ImageMatcher(images).match_files(index_images(directory, errors), errors)


def read_split_lists(
    split_lists: Mapping[str, Path], stems: Collection[str], errors: ErrorCollector
) -> dict[str, list[str]]:
    """Return the sorted `stems` of each split.

    If `split_lists` has no training list, all unlisted stems are in the training split.
    """
    stem_index, split_by_stem = StemIndex(stems), dict[str, str]()
    for split, path in split_lists.items():
        with errors.collect_error():
            for line in read_lines(path):
                with errors.collect_error():
                    stem = stem_index.resolve_stem(line, path)
                    if not stem and not line.startswith("#"):
                        raise InputError(f"{path}: {line!r} is not a labelled image; list one stem per line")
                    if stem and (existing_split := split_by_stem.setdefault(stem, split)) != split:
                        raise InputError(f"{path}: {stem} is in {split_lists[existing_split].name} too")
    default_split = None if "train" in split_lists else "train"
    return {
        split: sorted(stem for stem in stems if split_by_stem.get(stem, default_split) == split)
        for split in SPLIT_NAMES
    }


def has_mask_name(stem: str) -> bool:
    """Return whether `stem` has a mask keyword as a prefix or suffix."""
    return bool(
        re.search(
            rf"(?i)[-_. ]({MASK_KEYWORD_PATTERN})$|(^|/)({MASK_KEYWORD_PATTERN})[-_. ][^/]+$",
            _strip_ome_suffix(stem),
        )
    )


def _strip_ome_suffix(stem: str) -> str:
    """Remove the `.ome` that remains in the `stem` of an `.ome.tif` file."""
    return re.sub(r"(?i)\.ome$", "", stem)


def _list_stem_variants(stem: str, affixes: tuple[re.Pattern[str], ...]) -> list[str]:
    variants = [stem, *(affix.sub("", _strip_ome_suffix(stem), count=1) for affix in affixes)]
    return [*variants, *map(_strip_ome_suffix, variants)]
