"""Reduced size limits, under which an image of a few thousand pixels is processed as a large image."""

import numpy as np

from jcas_torch.io.limits import SizeLimits
from tests.scenes import make_scene

SMALL_LIMITS = SizeLimits(
    max_pixels=6000,
    sample_window_size=8,
    array_block_size=64,
    label_block_size=64,
    subimage_size=40,
    inference_block_size=50,
    inference_block_margin=12,
    max_overlay_size=50,
    min_overview_size=16,
    tiff_tile_size=32,
)


IMAGE, MASK = (
    np.vstack(
        [np.hstack([make_scene(4 * row + column)[field_index] for column in range(3)]) for row in range(4)]
    )
    for field_index in range(2)
)
"""A 128×120 image and its mask."""
