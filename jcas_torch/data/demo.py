"""Synthetic top-down garden scenes, composed from scikit-image's grass, gravel and brick textures."""

from pathlib import Path

import numpy as np
from PIL import Image

from jcas_torch.data import folder
from jcas_torch.data.benchmarks.download import CACHE_ENVIRONMENT_VARIABLE, get_cache_directory
from jcas_torch.data.dataset import DatasetSplits
from jcas_torch.errors import InputError
from jcas_torch.io.legend import Legend
from jcas_torch.io.registry import MaskWriter
from jcas_torch.utils.filesystem import StrPath, create_directory_atomically

SCENE_SIZE = 192, 256
SCENE_COUNTS = {"train": 16, "test": 8}
MATERIAL_TINTS = {
    "grass": [(0.33, 0.50, 0.20), (0.47, 0.54, 0.24), (0.62, 0.54, 0.33)],
    "gravel": [(0.58, 0.57, 0.55), (0.64, 0.55, 0.40), (0.62, 0.44, 0.35), (0.48, 0.53, 0.37)],
    "brick": [(0.64, 0.38, 0.29), (0.66, 0.53, 0.38), (0.54, 0.52, 0.51)],
}
"""RGB tints. They overlap (dry grass, moss, sandstone), so colour alone does not separate the classes."""
MASK_COLOURS = (60, 200, 110), (90, 140, 250), (240, 80, 70)
"""The palette colour of each material in the mask files."""
ILLUMINANT_GAINS = {
    "noon": (1.15, 1.13, 1.05),
    "evening": (1.17, 0.93, 0.7),
    "cloud": (0.85, 0.9, 0.97),
    "dusk": (0.56, 0.65, 0.92),
}


def load(root: StrPath | None = None) -> DatasetSplits:
    """Load the demo dataset. The first call writes it to the cache as a labelled directory."""
    # The demo is the default dataset, so a `root` means that `dataset=folder` was omitted.
    if root is not None:
        raise InputError(f"dataset.root: the demo dataset takes no root; to read {root}, add dataset=folder")
    cache_directory = get_cache_directory("demo")
    try:
        if not any(cache_directory.glob("*")):
            with create_directory_atomically(cache_directory) as temporary_directory:
                _write_dataset(temporary_directory)
    except OSError as error:
        raise InputError(
            f"{cache_directory}: cannot be written: {error.strerror}; "
            f"set {CACHE_ENVIRONMENT_VARIABLE} to another directory"
        ) from error
    return folder.load(cache_directory)


def _write_dataset(root: Path) -> None:
    from skimage import data

    legend = Legend(names=tuple(MATERIAL_TINTS), values=(0, 1, 2), palette=MASK_COLOURS)
    rng = np.random.default_rng(0)
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(MATERIAL_TINTS) + "\n")
    textures = [getattr(data, name)() / 255 for name in MATERIAL_TINTS]
    illuminants = list(ILLUMINANT_GAINS) * max(SCENE_COUNTS.values())
    for split, scene_count in SCENE_COUNTS.items():
        stems = [
            f"{split}_{index:02}_{illuminant}" for index, illuminant in enumerate(illuminants[:scene_count])
        ]
        (root / f"{split}.txt").write_text("\n".join(stems) + "\n")
        # The training and test splits use disjoint halves of each texture, which prevents leakage.
        texture_halves = [np.hsplit(texture, 2)[split == "test"] for texture in textures]
        for stem, illuminant in zip(stems, illuminants, strict=False):
            mask = _generate_mask(rng)
            Image.fromarray(_render_scene(mask, texture_halves, illuminant, rng)).save(
                root / "images" / f"{stem}.png"
            )
            MaskWriter().write_mask(root / "masks" / f"{stem}.png", legend.value_table[mask], legend)


def _generate_mask(rng: np.random.Generator) -> np.ndarray:
    """Generate an H×W mask: grass with regions of gravel, crossed by a sinusoidal brick path."""
    lateral_coordinate, axial_coordinate = _sample_rotated_grid(rng)
    lateral_offset = rng.uniform(15, 35) * np.sin(
        axial_coordinate / rng.uniform(45, 80) + rng.uniform(0, 2 * np.pi)
    )
    path_mask = np.abs(
        lateral_coordinate + lateral_offset + rng.uniform(-40, 40)
    ) + 0.5 * _sample_smooth_noise(3, rng) < rng.uniform(20, 32)
    gravel_field = _sample_smooth_noise(34, rng) + 0.035 * _sample_smooth_noise(2.5, rng)
    return np.where(path_mask, 2, gravel_field > np.quantile(gravel_field, rng.uniform(0.5, 0.7))).astype(
        np.uint8
    )


def _render_scene(
    mask: np.ndarray, textures: list[np.ndarray], illuminant: str, rng: np.random.Generator
) -> np.ndarray:
    """Render an H×W×3 uint8 image: `textures` composited by `mask`, under `illuminant` and random shadows."""
    from scipy.ndimage import gaussian_filter, map_coordinates

    scene = np.zeros((*SCENE_SIZE, 3))
    for label, (texture, tints) in enumerate(zip(textures, MATERIAL_TINTS.values(), strict=True)):
        coordinates = _sample_rotated_grid(rng) * rng.uniform(1.2, 1.6) + rng.uniform(100, 400, (2, 1, 1))
        texture_gain = map_coordinates(gaussian_filter(texture, 0.5), coordinates, order=1, mode="mirror")
        texture_gain = 1 + 0.26 * (texture_gain - texture_gain.mean()) / texture_gain.std()
        first_tint, second_tint = rng.permutation(tints)[:2]
        blend_weight = (0.3 + 0.25 * _sample_smooth_noise(25, rng)).clip(0, 1)[..., None]
        alpha = gaussian_filter((mask == label).astype(float), 0.7)
        edge_gain = 0.7 + 0.3 * gaussian_filter(alpha, 2) if label else 1
        scene += (alpha * texture_gain * edge_gain)[..., None] * (
            first_tint + blend_weight * (second_tint - first_tint)
        )
    shadow = (
        np.tanh(2 * _sample_smooth_noise(18, rng) + 0.4 * _sample_smooth_noise(3, rng) - 1.5)[..., None] / 2
        + 0.5
    )
    scene *= np.array(ILLUMINANT_GAINS[illuminant]) * (1 - shadow * (0.36, 0.33, 0.24))
    return (255 * scene.clip(0, 1)).round().astype(np.uint8)


def _sample_rotated_grid(rng: np.random.Generator) -> np.ndarray:
    """Return 2×H×W coordinates relative to the image centre, rotated by a random angle."""
    rows, columns = np.indices(SCENE_SIZE) - np.array(SCENE_SIZE)[:, None, None] / 2
    rotated = (rows + 1j * columns) * np.exp(2j * np.pi * rng.random())
    return np.stack([rotated.real, rotated.imag])


def _sample_smooth_noise(scale: float, rng: np.random.Generator) -> np.ndarray:
    """Return H×W smooth noise of unit variance, with features about `scale` pixels wide."""
    from scipy.ndimage import fourier_gaussian

    field = np.fft.ifft2(fourier_gaussian(np.fft.fft2(rng.standard_normal(SCENE_SIZE)), scale)).real
    return (field - field.mean()) / field.std()
