"""Interest point detectors for the top-down histograms.

Each detector returns N×2 pixel coordinates (y, x) and their N×128 RootSIFT descriptors, on the image's
device. N may be zero.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_greyscale
from jcas_torch.features.visual_words.sift import SIFT_DIMENSIONS, compute_dense_sift
from jcas_torch.features.visual_words.vocabulary import WordMap
from jcas_torch.runtime.transfers import copy_to_device

DENSE_POINT_COUNT = 1000
"""The approximate number of points in the dense grid, for any image size."""

DENSE_STRIDE = 6
DENSE_BIN_SIZE = 4
"""The grid stride and SIFT bin size, in pixels of the image after it is resampled to fit the grid."""


def detect_sparse_points(features: ImageFeatures) -> tuple[Tensor, Tensor]:
    """Detect Lowe's difference-of-Gaussians extrema, and describe each at its scale and orientation."""
    import cv2

    image = features.pixels
    grey_image = to_greyscale(image)[0].mul(255).round().byte().cpu().numpy()
    keypoints, raw_descriptors = cv2.SIFT.create(enable_precise_upscale=True).detectAndCompute(
        grey_image, None
    )
    coordinates = image.new_tensor([keypoint.pt[::-1] for keypoint in keypoints]).view(-1, 2)
    descriptors = image.new_tensor(raw_descriptors if keypoints else []).view(-1, SIFT_DIMENSIONS)
    return coordinates.round().long(), F.normalize(descriptors, p=1).sqrt()


def detect_dense_points(features: ImageFeatures) -> tuple[Tensor, Tensor]:
    """Compute upright descriptors on a regular grid whose spacing and scale grow with the image size."""
    shape, coordinates = _make_point_grid(features)
    size = [cell_count * DENSE_STRIDE for cell_count in shape]
    resampled = F.interpolate(to_greyscale(features.pixels)[None], size, mode="bilinear", antialias=True)
    return coordinates, compute_dense_sift(resampled, DENSE_BIN_SIZE, DENSE_STRIDE)[0].flatten(1).T


def detect_shared_points(features: ImageFeatures) -> tuple[Tensor, Tensor]:
    """Describe the dense grid by the centres of the cached SIFT words, which costs almost nothing.

    If the model has no SIFT words, fall back to `detect_dense_points`.
    """
    if "words" not in features.extractors or "sift" not in features["words"].centres:
        return detect_dense_points(features)
    word_map: WordMap = features["words"]
    _, coordinates = _make_point_grid(features)
    rows, columns = (
        (coordinates + copy_to_device(features.window.corner, coordinates.device)) // word_map.grid.stride
    ).T
    words = word_map.words[list(word_map.centres).index("sift"), rows, columns]
    return coordinates, word_map.centres["sift"][words.long()]


DETECTORS = {"shared": detect_shared_points, "dense": detect_dense_points, "sparse": detect_sparse_points}


def _make_point_grid(features: ImageFeatures) -> tuple[list[int], Tensor]:
    """Return the row and column counts of the dense grid, and the N×2 coordinates of its points."""
    spacing = max(1, math.sqrt(math.prod(features.size) / DENSE_POINT_COUNT))
    shape = [min(DENSE_POINT_COUNT, max(1, round(length / spacing))) for length in features.size]
    centres = (
        (2 * torch.arange(cell_count, device=features.pixels.device) + 1) * length // (2 * cell_count)
        for cell_count, length in zip(shape, features.size, strict=True)
    )
    return shape, torch.cartesian_prod(*centres)
