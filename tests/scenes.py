"""Tiny synthetic scenes that a few boosting rounds can learn, and small models that train quickly."""

import numpy as np
import torch
from PIL import Image

from jcas_torch import Segmenter
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet, TrainingExample
from jcas_torch.features.grid import MaskStatistics
from tests.data.builders import save_image

SCENE_SIZE = 32, 40
CLASS_COLOURS = np.array([(60, 130, 70), (190, 80, 60), (70, 90, 200), (200, 190, 80)])

SMALL_UNARY_SETTINGS = {
    "boost": {"booster": {"rounds": 32, "features": 16, "samples": 1000}, "stride": 2},
    "svm": {"words": 20, "samples": 40, "folds": 2, "hops": [0], "colour": 4},
}
"""Settings overrides for each kind of unary."""

PIXEL_TRAINING_STEPS = 40
"""The pixel classifier's training steps."""


def make_scene(seed, classes=(0, 1, 2), size=SCENE_SIZE):
    """Return an H×W×3 uint8 image and its mask: `classes[0]` as background, and a box of each other class."""
    rng = np.random.default_rng(seed)
    mask = np.full(size, classes[0], np.uint8)
    for index, label in enumerate(classes[1:]):
        top, left = rng.integers(2, size[0] // 2), index * size[1] // 2 + rng.integers(1, 6)
        mask[top : top + size[0] // 2 - 2, left : left + size[1] // 3] = label
    return (CLASS_COLOURS[mask] + rng.normal(0, 18, (*size, 3))).clip(0, 255).astype(np.uint8), mask


def make_scribbles(mask):
    """Return scribbles on every fourth row of `mask`, with classes numbered from 1 and 0 elsewhere."""
    return np.where(np.arange(len(mask))[:, None] % 4 == 2, mask + 1, 0).astype(np.uint8)


def make_labelled_images(seeds):
    """Return one (image, mask) pair per seed, with float images in [0, 1]."""
    scenes = map(make_scene, seeds)
    return [
        (torch.from_numpy(image).permute(2, 0, 1) / 255, torch.from_numpy(mask).long())
        for image, mask in scenes
    ]


def make_examples(data, num_classes=3, validation=(), **feature_options):
    """Convert (image, mask) pairs to `Examples`. `feature_options` are passed to every `ImageFeatures`."""
    items = [
        TrainingExample(
            ImageFeatures(image, **feature_options),
            mask,
            index,
            is_validation=index >= len(data),
            is_sparse=MaskStatistics([mask]).is_sparse,
        )
        for index, (image, mask) in enumerate([*data, *validation])
    ]
    return ExampleSet(items, num_classes, MaskStatistics(mask for _, mask in data))


def get_small_unary_settings(preset):
    unary = Segmenter.preset(preset).settings.unary
    return SMALL_UNARY_SETTINGS[unary.kind] | (
        {"pixels": {"steps": PIXEL_TRAINING_STEPS}} if getattr(unary, "pixels", None) else {}
    )


def make_small_segmenter(preset="hybrid", **overrides):
    return Segmenter(
        Segmenter.preset(preset, unary=get_small_unary_settings(preset)).settings.copy_with_overrides(
            overrides
        )
    )


def write_dataset(
    root, train=4, val=0, test=2, encode_mask=lambda mask: mask, names=("lawn", "brick", "pond")
):
    """Write a dataset with stems train0, train1, ... `encode_mask` maps labels to a mask file's pixels."""
    seeds = iter(range(train + val + test))
    for split, count in {"train": train, "val": val, "test": test}.items():
        for index in range(count):
            image, mask = make_scene(next(seeds), size=(SCENE_SIZE[0] + 3 * index, SCENE_SIZE[1]))
            if split == "val":  # Shift it: a near-duplicate of a training image would not be scored.
                image, mask = (np.roll(array, (8, 10), (0, 1)) for array in (image, mask))
            save_image(image, root / "images" / f"{split}{index}.png")
            save_image(encode_mask(mask), root / "masks" / f"{split}{index}.png")
        if count:
            (root / f"{split}.txt").write_text("\n".join(f"{split}{index}" for index in range(count)))
    if names:
        (root / "classes.txt").write_text("\n".join(names), "utf-8")
    return root


def read_image_array(path, mode=None):
    with Image.open(path) as pil_image:
        return np.array(pil_image.convert(mode) if mode else pil_image)
