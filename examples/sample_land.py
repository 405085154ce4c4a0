"""Write the land-cover tutorial's sample to samples/land: two synthetic satellite tiles, with polygons.

    python examples/sample_land.py

Requires the `geo` extra.
"""

from pathlib import Path

import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine
from scipy import ndimage
from skimage.segmentation import expand_labels

TILE_NAMES, TILE_SIZE = ("west", "east"), 224
SCENE_SIZE = TILE_SIZE, len(TILE_NAMES) * TILE_SIZE
CRS, GRID_TRANSFORM = "EPSG:32633", Affine(10, 0, 500_000, 0, -10, 5_300_000)
"""Pixels of 10 m, in a UTM zone."""

FARMLAND, FOREST, TOWN, WATER = range(4)
CLASS_NAMES = "farmland", "forest", "town", "water"

# Reflectance times 10,000, in the red, green, blue and near-infrared bands.
CROP_SPECTRA = np.array([(500, 900, 450, 4200), (1500, 1300, 900, 2600), (1000, 1100, 650, 3300)])
TREE_SPECTRUM, ROOF_SPECTRUM, WATER_SPECTRUM = np.array(
    [(350, 620, 350, 3000), (1400, 1300, 1200, 2000), (380, 600, 700, 300)]
)

POLYGONS_PER_CLASS, POLYGON_WIDTH_PIXELS = 10, 10
"""The number of square polygons per class, and their width in pixels."""


def generate_noise(scale: float, rng: np.random.Generator) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(SCENE_SIZE), scale)
    return (field - field.mean()) / field.std()


def generate_land_cover(rng: np.random.Generator) -> np.ndarray:
    """Return H×W land-cover labels: forest and towns among farmland, with a river and lakes."""
    rows, columns = np.indices(SCENE_SIZE)
    river = np.abs(rows - 40 - 0.3 * columns - 20 * np.sin(columns / 30)) < 4
    lakes, towns, woods = (
        generate_noise(scale, rng) + 0.1 * generate_noise(3, rng) for scale in (16, 14, 12)
    )
    return np.select([river | (lakes > 1.5), towns > 1.2, woods > 0.4], [WATER, TOWN, FOREST], FARMLAND)


def render_bands(cover: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render `cover` as 4×H×W bands. One corner is outside the satellite's swath, with nodata value 0."""
    seeds = (rng.random(cover.shape) < 0.003) * rng.integers(1, len(CROP_SPECTRA) + 1, cover.shape)
    fields = CROP_SPECTRA[expand_labels(seeds, TILE_SIZE) - 1]
    texture = [
        0.03 * generate_noise(2, rng),
        0.16 * generate_noise(0.9, rng),
        0.3 * generate_noise(0.6, rng),
        0,
    ]
    brightness = 1 + np.choose(cover, texture) + 0.05 * generate_noise(30, rng)
    scene = (
        np.choose(cover[..., None], [fields, TREE_SPECTRUM, ROOF_SPECTRUM, WATER_SPECTRUM])
        * brightness[..., None]
    )
    scene = ndimage.gaussian_filter(scene, (0.5, 0.5, 0)) + rng.normal(0, 25, scene.shape)
    return np.where(make_swath_mask(), scene.clip(min=1).transpose(2, 0, 1), 0).astype(np.uint16)


def make_swath_mask() -> np.ndarray:
    rows, columns = np.indices(SCENE_SIZE)
    return columns - 0.3 * rows < SCENE_SIZE[1] - 40


def sample_squares(class_mask: np.ndarray, rng: np.random.Generator) -> list[shapely.Polygon]:
    """Return non-overlapping squares that lie entirely inside `class_mask`, in map coordinates."""
    available, squares = ndimage.minimum_filter(class_mask, POLYGON_WIDTH_PIXELS + 3, mode="constant"), []
    while available.any() and len(squares) < POLYGONS_PER_CLASS:
        row, column = rng.choice(np.argwhere(available))
        available[
            max(0, row - 2 * POLYGON_WIDTH_PIXELS) : row + 2 * POLYGON_WIDTH_PIXELS,
            max(0, column - 2 * POLYGON_WIDTH_PIXELS) : column + 2 * POLYGON_WIDTH_PIXELS,
        ] = 0
        centre = shapely.Point(GRID_TRANSFORM @ (column, row))
        squares.append(centre.buffer(GRID_TRANSFORM.a * POLYGON_WIDTH_PIXELS / 2, cap_style="square"))
    return squares


def write_tiles(directory: Path, bands: np.ndarray) -> None:
    directory.mkdir(parents=True)
    for tile_index, (name, tile) in enumerate(
        zip(TILE_NAMES, np.split(bands, len(TILE_NAMES), axis=2), strict=True)
    ):
        transform = GRID_TRANSFORM @ Affine.translation(tile_index * TILE_SIZE, 0)
        profile = {
            "width": TILE_SIZE,
            "height": TILE_SIZE,
            "count": len(tile),
            "dtype": tile.dtype,
            "nodata": 0,
        }
        with rasterio.open(directory / f"{name}.tif", "w", crs=CRS, transform=transform, **profile) as file:
            file.write(tile)


def write_polygons(path: Path, squares: dict[str, list[shapely.Polygon]]) -> None:
    path.parent.mkdir()
    shapes = shapely.to_wkb([square for class_squares in squares.values() for square in class_squares])
    names = np.array([name for name, class_squares in squares.items() for _ in class_squares], object)
    pyogrio.raw.write(path, shapes, [names], ["class"], crs=CRS, geometry_type="Polygon")


def write_sample(root: Path) -> None:
    rng = np.random.default_rng(0)
    cover = generate_land_cover(rng)
    write_tiles(root / "images", render_bands(cover, rng))
    squares = {
        name: sample_squares((cover == label) & make_swath_mask(), rng)
        for label, name in enumerate(CLASS_NAMES)
    }
    write_polygons(root / "polygons/cover.gpkg", squares)
    (root / "test.txt").write_text(f"{TILE_NAMES[-1]}\n")


if __name__ == "__main__":
    if not (root := Path("samples/land")).exists():  # Do not overwrite polygons that the user added.
        write_sample(root)
    print(f"The sample is in {root}.")
