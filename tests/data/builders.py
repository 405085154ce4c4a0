"""A small labelled dataset, and helpers that write it in different formats."""

import json

import numpy as np
from PIL import Image

IMAGE_SIZE = 48, 64
CLASS_COLOURS = np.array([(0, 0, 0), (0, 90, 255), (60, 245, 60), (250, 50, 80)], np.uint8)
CLASS_NAMES = ["soil", "leaf", "stem", "fruit"]


def _make_mask(shift, classes):
    mask = np.zeros(IMAGE_SIZE, np.uint8)
    for label in classes:
        mask[5 + shift : 35 + shift, 18 * label - 13 : 18 * label + 2] = label
    return mask


# Each mask has a different set of classes, so that decoding files independently fails the tests.
MASKS = [_make_mask(0, [1, 2, 3]), _make_mask(3, [2, 3]), _make_mask(7, [3]), _make_mask(9, [1])]
BINARY_MASKS = [(mask > 0).astype(np.uint8) for mask in MASKS]
IMAGES = np.random.default_rng(0).integers(0, 256, (len(MASKS), *IMAGE_SIZE, 3), np.uint8)


def create_parent_directory(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_text_or_json(path, content):
    create_parent_directory(path).write_text(
        content if isinstance(content, str) else json.dumps(content), "utf-8"
    )


def save_image(image, path, **options):
    create_parent_directory(path)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def make_palette_image(indices, colours=CLASS_COLOURS):
    pil_image = Image.fromarray(indices.astype(np.uint8))
    pil_image.putpalette(np.array(colours, np.uint8).tobytes())
    return pil_image


def write_dataset(root, masks=MASKS, mask_name="masks/p{}.png", image_name="images/p{}.png", **text_files):
    """Write a dataset to `root`. Each of `text_files` is a file: `classes_txt="a"` writes classes.txt."""
    for index, mask in enumerate(masks):
        save_image(IMAGES[index], root / image_name.format(index))
        save_image(mask, root / mask_name.format(index))
    for name, text in text_files.items():
        (root / ".".join(name.rsplit("_", 1))).write_bytes(text.encode())
    return root


def stack_labels(dataset):
    return np.stack([mask.numpy() for _, mask in dataset])


def make_ring(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def make_box_mask(*boxes):
    """Return a mask with `boxes` filled in order. Each box is (label, left, top, right, bottom)."""
    mask = np.zeros(IMAGE_SIZE, np.uint8)
    for label, left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = label
    return mask
