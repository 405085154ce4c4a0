"""Discovery of infer.py's input images and of their styles in styles.csv."""

from collections.abc import Collection
from pathlib import Path

from jcas_torch.cli.infer.previous_outputs import find_previous_outputs
from jcas_torch.data.masks.reader import find_masks
from jcas_torch.data.style_table import STYLES_FILENAME, read_styles
from jcas_torch.errors import InputError
from jcas_torch.io.image import find_images
from jcas_torch.io.registry import find_skipped_images, format_skipped_warnings, list_images
from jcas_torch.utils.filesystem import (
    find_child,
    format_count,
    format_list,
    get_relative_stem,
    is_zarr,
    require_directory,
)


def find_inputs(source: Path, mask_directory: Path | None) -> tuple[Path, list[Path]]:
    """Return the base directory of the image names, and the image paths in `source`.

    Ground-truth masks in `mask_directory` and the outputs of earlier runs are excluded.
    """
    if is_zarr(source) or not source.is_dir():
        return source.parent, list_images(source) or [source]
    mask_paths = (
        {path.resolve() for path in find_masks(require_directory(mask_directory))}
        if mask_directory
        else set()
    )

    images, skipped_images = find_images(source), find_skipped_images(source)
    previous_outputs = find_previous_outputs(images + skipped_images, source)

    def is_input(path: Path) -> bool:
        return not (path in previous_outputs or (mask_paths and path.resolve() in mask_paths))

    paths = list(filter(is_input, images))
    for note in format_skipped_warnings(list(filter(is_input, skipped_images))):
        print(note)
    if not paths:
        raise InputError(f"{source}: contains no readable images")
    return source, paths


def find_styles(
    known_styles: Collection[str], csv_file: Path | None, directory: Path, paths: Collection[Path]
) -> dict[Path, str]:
    """Return the style of each image in `paths` that the CSV file assigns to one of `known_styles`.

    The model infers the style of the other images.
    """
    if not known_styles:
        if csv_file:
            raise InputError(f"{csv_file}: the model was not trained with a {STYLES_FILENAME}")
        return {}
    input_directory = image_root = directory.absolute()
    csv_file = csv_file or find_child(input_directory, STYLES_FILENAME)
    # In a labelled dataset, styles.csv is next to images/, and its stems are relative to images/.
    for ancestor in (input_directory, *input_directory.parents):
        if ancestor.name.casefold() == "images" and (
            sibling_csv_file := find_child(ancestor.parent, STYLES_FILENAME)
        ):
            image_root, csv_file = ancestor, csv_file or sibling_csv_file
            break
    stems = {path: get_relative_stem(path.absolute(), image_root) for path in paths}
    # Include the other images, so that a row for a same-named image in another directory matches that image.
    other_stems = (
        []
        if image_root == input_directory
        else [get_relative_stem(path, image_root) for path in find_images(image_root)]
    )
    styles_by_stem = read_styles(csv_file, {*stems.values(), *other_stems}) if csv_file else {}
    styles = {path: styles_by_stem[stem] for path, stem in stems.items() if stem in styles_by_stem}
    if unknown_styles := sorted(set(styles.values()) - set(known_styles)):
        print(
            f"{csv_file}: the model's styles are {format_list(known_styles, len(known_styles))}, "
            f"so it infers a style for {format_list(unknown_styles)}."
        )
    if len(styles) < len(paths):
        unassigned_count_text = format_count(len(paths) - len(styles), "image")
        print(f"No {STYLES_FILENAME} names the style of {unassigned_count_text}, so the model infers it.")
    return {path: style for path, style in styles.items() if style in known_styles}
