"""Benchmark inputs: subsets of the real datasets, and synthetic scenes of any size."""

import math
import shutil
from collections.abc import Iterable
from importlib import import_module
from itertools import cycle, product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

TILE_SIZE, STACK_DEPTH = 512, 24

FILE_KINDS = "photo", "map", "stack"

DATASETS_WITH_LOADER = "graz02", "corel", "msrc21", "camvid"
"""The datasets that have a dedicated loader. The others use the `folder` loader."""


def load_dataset(data_directory: Path, name: str) -> Any:
    """Return the splits of the dataset in `data_directory / name`."""
    return import_module(
        f"jcas_torch.data.benchmarks.{name}" if name in DATASETS_WITH_LOADER else "jcas_torch.data.folder"
    ).load(data_directory / name)


def select_evenly_spaced(split: Any, count: int) -> list[Any]:
    """Return `count` labelled images of `split`, evenly spaced in stem order."""
    pairs = sorted(split.samples, key=lambda pair: pair.stem)
    return [pairs[index] for index in np.linspace(0, len(pairs) - 1, count).round().astype(int)]


def copy_labelled_images(
    root: Path, data_directory: Path, name: str, count: int | None, repeat_count: int = 1
) -> None:
    """Copy `count` training images and masks (all if `None`) to `root`, each under `repeat_count` names."""
    split = load_dataset(data_directory, name).train
    for index, pair in enumerate(select_evenly_spaced(split, count or len(split)) * repeat_count):
        with Image.open(pair.image_path) as pil_image:
            mask = Image.fromarray(pair.read_labels(pil_image.size[::-1]))
        shutil.copy(pair.image_path, _prepare_path(root / "images", f"{index}{pair.image_path.suffix}"))
        mask.save(_prepare_path(root / "masks", f"{index}.png"))


def copy_test_images(directory: Path, data_directory: Path, name: str, count: int) -> None:
    """Copy `count` test images of dataset `name` to `directory`, repeating them if there are fewer."""
    split = load_dataset(data_directory, name).test
    for index, pair in zip(range(count), cycle(select_evenly_spaced(split, min(count, len(split))))):
        shutil.copy(pair.image_path, _prepare_path(directory, f"{index}{pair.image_path.suffix}"))


def write_synthetic_dataset(
    root: Path, num_classes: int, size: tuple[int, int], seeds: Iterable[int], region_size: int = 56
) -> None:
    """Write one synthetic image and mask to `root` for each of `seeds`.

    An image is a sinusoidally warped grid of regions `region_size` pixels wide. Each region has the colour of
    one class, plus strong noise.
    """
    class_colours, (height, width) = np.random.default_rng(0).uniform(60, 190, (num_classes, 3)), size
    amplitude, x = region_size * 5 / 14, np.arange(width)
    for seed in seeds:
        rng = np.random.default_rng(seed)
        region_labels = rng.integers(
            num_classes, size=(height // region_size + 3, width // region_size + 3), dtype=np.uint8
        )
        image, mask = np.empty((*size, 3), np.uint8), np.empty(size, np.uint8)
        for y in range(height):
            rows = y + amplitude * (1 + np.sin(1.5 * x / region_size + seed))
            columns = x + amplitude * (1 + math.sin(1.9 * y / region_size + seed))
            mask[y] = region_labels[rows.astype(int) // region_size, columns.astype(int) // region_size]
            image[y] = (class_colours[mask[y]] + rng.uniform(-60, 60, (width, 3))).astype(np.uint8)
        Image.fromarray(image).save(_prepare_path(root / "images", f"{seed}.jpg"), quality=92)
        Image.fromarray(mask).save(_prepare_path(root / "masks", f"{seed}.png"))


def write_synthetic_file(root: Path, kind: str, pixel_count: int, seed: int) -> None:
    """Write one image of about `pixel_count` pixels, and its mask, to `root`. `kind` is in `FILE_KINDS`.

    A map has nodata in one corner. The slices of a stack are shifted copies of one scene.
    """
    import rasterio
    import tifffile

    size = math.isqrt(pixel_count // (STACK_DEPTH if kind == "stack" else 1))
    write_synthetic_dataset(root, 3, (size, size), [seed], region_size=24)
    if kind == "photo":
        return
    for path in root / f"images/{seed}.jpg", root / f"masks/{seed}.png":
        values, tiff_path = np.atleast_3d(Image.open(path)).transpose(2, 0, 1), path.with_suffix(".tif")
        path.unlink()
        if kind == "stack":
            slices = np.stack([np.roll(values[0], depth, 0) for depth in range(STACK_DEPTH)])
            tifffile.imwrite(tiff_path, slices, imagej=True, metadata={"axes": "ZYX"})
            continue
        values = np.where(np.tri(size, k=-size * 2 // 3, dtype=bool), 255, values)
        grid = "EPSG:32633", rasterio.transform.from_origin(500_000, 5_000_000, 10, 10)
        with rasterio.open(tiff_path, "w", "GTiff", size, size, len(values), *grid, "uint8", 255) as file:
            file.write(values)


def write_synthetic_slide(root: Path, size: int, scribbled_tile_count: int = 6) -> None:
    """Write a tiled TIFF that repeats a synthetic scene, with scribbles in `scribbled_tile_count` tiles."""
    import tifffile

    write_synthetic_dataset(root / "scene", 3, (4 * TILE_SIZE, 4 * TILE_SIZE), [0], region_size=256)
    image, mask = (
        np.array(Image.open(next((root / "scene" / name).iterdir()))) for name in ("images", "masks")
    )
    shutil.rmtree(root / "scene")
    mask[np.arange(len(mask)) % 64 > 3] = 255
    corners = list(product(range(0, size, TILE_SIZE), repeat=2))
    scribbled_corners = {
        corners[index] for index in np.random.default_rng(0).choice(len(corners), scribbled_tile_count)
    }

    def crop_tile(scene: np.ndarray, corner: tuple[int, int]) -> np.ndarray:
        y, x = (start % len(scene) for start in corner)
        return scene[y : y + TILE_SIZE, x : x + TILE_SIZE]

    layers = {
        "images": ((crop_tile(image, corner) for corner in corners), (size, size, 3), "jpeg"),
        "scribbles": (
            ((crop_tile(mask, corner) + 1) * (corner in scribbled_corners) for corner in corners),
            (size, size),
            "zlib",
        ),
    }
    for name, (tiles, shape, codec) in layers.items():
        path = _prepare_path(root / name, "slide.tif")
        tifffile.imwrite(
            path, tiles, shape=shape, dtype="u1", tile=(TILE_SIZE, TILE_SIZE), compression=codec, bigtiff=True
        )


def _prepare_path(directory: Path, name: str) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    return directory / name
