"""Write the microscopy tutorial's synthetic samples: 2D sections of nuclei, and two confocal stacks.

python examples/sample_nuclei.py
"""

from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

STACK_SHAPE, SECTION_SHAPE = (20, 128, 128), (160, 160)
VOXEL_SIZE_MICROMETRES = np.array([1.0, 0.5, 0.5])
"""The voxel depth, height and width."""

SPECIMENS = {"control": (30, 3.5), "treated": (18, 4.5)}
"""The nucleus count and the mean nucleus radius, in micrometres, of each image of a condition."""

SECTIONS_PER_CONDITION = 3

ANNOTATED_SLICES = 6, 13
"""Indices of the slices of the first stack that have scribbles."""

BACKGROUND, NUCLEUS = 1, 2


def generate_nuclei(
    shape: tuple[int, ...], nucleus_count: int, radius: float, rng: np.random.Generator
) -> np.ndarray:
    """Return each voxel's distance to the nearest nucleus centre, in radii. Some nuclei touch."""
    spacing = VOXEL_SIZE_MICROMETRES[-len(shape) :]
    coordinates = np.moveaxis(np.indices(shape), 0, -1) * spacing
    distance, centres = np.full(shape, np.inf), []
    while len(centres) < nucleus_count:
        centre = rng.uniform(1.3 * radius, np.multiply(shape, spacing) - 1.3 * radius)
        if all(np.linalg.norm(centre - other_centre) > 2.1 * radius for other_centre in centres):
            centres.append(centre)
            radii = radius * rng.uniform(0.9, 1.1, len(shape))
            distance = np.minimum(distance, np.linalg.norm((coordinates - centre) / radii, axis=-1))
    return distance


def render_stack(nuclei: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Render 12-bit counts with chromatin texture, haze, bright debris, shot noise and depth attenuation."""

    def generate_noise(sigma_micrometres: float) -> np.ndarray:
        field = ndimage.gaussian_filter(
            rng.standard_normal(nuclei.shape), sigma_micrometres / VOXEL_SIZE_MICROMETRES
        )
        return field / field.std()

    debris = rng.random(nuclei.shape) < 2e-4
    intensity = (
        nuclei * np.exp(0.25 * generate_noise(0.6)) + 0.25 * np.exp(0.45 * generate_noise(4)) + 15 * debris
    )
    intensity = (
        ndimage.gaussian_filter(intensity, (0.6, 0.8, 0.8)) * np.linspace(1, 0.6, len(nuclei))[:, None, None]
    )
    return (100 + 20 * rng.poisson(40 * intensity)).clip(max=4095).astype(np.uint16)


def generate_scribbles(distance: np.ndarray) -> np.ndarray:
    """Return scribbles: lines across each slice, omitted within 5% of a radius from each nucleus boundary."""
    rows, columns = np.indices(distance.shape[-2:])
    lines = (rows + 6 * np.sin(columns / 14)) % 32 < 3
    return (np.select([distance < 0.95, distance > 1.05], [NUCLEUS, BACKGROUND]) * lines).astype(np.uint8)


def save_image(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    calibration = {"axes": "ZYX"[-image.ndim :], "unit": "um", "spacing": VOXEL_SIZE_MICROMETRES[0]}
    tifffile.imwrite(
        path, image, imagej=True, resolution=tuple(1 / VOXEL_SIZE_MICROMETRES[1:]), metadata=calibration
    )


def write_sections(root: Path) -> None:
    """Write the images with scribbles on the first of each condition, and the true masks next to `root`."""
    rng = np.random.default_rng(0)
    for condition, specimen in SPECIMENS.items():
        for index in range(SECTIONS_PER_CONDITION):
            name, distance = f"{condition}/{index + 1}", generate_nuclei(SECTION_SHAPE, *specimen, rng)
            save_image(root / f"images/{name}.tif", render_stack(distance[None] < 1, rng)[0])
            true_mask = np.where(distance < 1, NUCLEUS, BACKGROUND).astype(np.uint8)
            save_image(root.with_name(f"{root.name}_truth") / f"{name}.tif", true_mask)
            if index == 0:
                save_image(root / f"scribbles/{name}.tif", generate_scribbles(distance))


def write_stacks(root: Path) -> None:
    rng = np.random.default_rng(0)
    distances = {name: generate_nuclei(STACK_SHAPE, *specimen, rng) for name, specimen in SPECIMENS.items()}
    for name, distance in distances.items():
        save_image(root / "images" / f"{name}.tif", render_stack(distance < 1, rng))
    is_annotated = np.isin(np.arange(STACK_SHAPE[0]), ANNOTATED_SLICES)[:, None, None]
    save_image(root / "scribbles/control.tif", generate_scribbles(distances["control"]) * is_annotated)


if __name__ == "__main__":
    for root, write_sample in (
        (Path("samples/sections"), write_sections),
        (Path("samples/nuclei"), write_stacks),
    ):
        if not root.exists():  # Do not overwrite scribbles that the user added.
            write_sample(root)
            (root / "classes.txt").write_text("background\nnucleus\n")
        print(f"A sample is in {root}.")
