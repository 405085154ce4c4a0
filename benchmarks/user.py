"""A simulated user who always paints in the largest misclassified region."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy import ndimage
from skimage.morphology import skeletonize

UNLABELLED = 255

STROKE_LENGTH_PIXELS = 60
"""The length of a stroke, in pixels. The brush is three pixels wide."""

PaintingTool = Callable[[np.ndarray], np.ndarray]
"""Maps an image's accumulated H×W strokes to its labels. Classes start at 1 in both."""


def simulate_session(
    tool: PaintingTool, ground_truth: np.ndarray, correction_count: int
) -> Iterator[np.ndarray]:
    """Yield the 0-based labels after one stroke per class, then after each correction."""
    strokes = np.zeros_like(ground_truth)
    for label in np.unique(ground_truth[ground_truth != UNLABELLED]):
        strokes[_draw_stroke(_find_largest_component(ground_truth == label))] = label + 1
    for _ in range(correction_count + 1):
        # For every tool, the strokes override the prediction.
        labels = np.where(strokes > 0, strokes, tool(strokes.copy())).astype(np.uint8) - 1
        yield labels
        error_mask = (labels != ground_truth) & (ground_truth != UNLABELLED)
        if error_mask.any():
            region = max(
                (
                    _find_largest_component(error_mask & (ground_truth == label))
                    for label in np.unique(ground_truth[error_mask])
                ),
                key=np.sum,
            )
            strokes[_draw_stroke(region)] = ground_truth[region][0] + 1


def _find_largest_component(mask: np.ndarray) -> np.ndarray:
    component_ids, _ = ndimage.label(mask)
    return component_ids == np.bincount(component_ids[mask]).argmax()


def _draw_stroke(region: np.ndarray) -> np.ndarray:
    """Return the mask of a stroke along the skeleton of `region`, at its widest point."""
    boundary_distance = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    skeleton_points = np.argwhere(skeletonize(region))
    distances = np.linalg.norm(
        skeleton_points - np.unravel_index(boundary_distance.argmax(), boundary_distance.shape), axis=1
    )
    line = np.zeros_like(region)
    line[tuple(skeleton_points[distances.argsort(kind="stable")[:STROKE_LENGTH_PIXELS]].T)] = True
    return ndimage.binary_dilation(line, np.ones((3, 3))) & region
