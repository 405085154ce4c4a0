"""Near-duplicate detection: frames, slices, overlapping tiles and augmented copies.

Two images are compared by aligning them and correlating their fine detail.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from jcas_torch.geometry import subsample_pixels
from jcas_torch.preprocessing.intensity import as_float
from jcas_torch.runtime.threads import map_in_threads

MAX_IMAGE_SIZE = 192
"""A larger image is downsampled to the area of a square of this size."""

MAX_SAMPLED_PIXELS = 1 << 22
"""The maximum number of pixels that are read from an image."""

MAX_INTEREST_POINTS = 128
MIN_INLIER_COUNT = 6
"""The minimum number of interest points that must agree on an alignment."""

MAX_DISTANCE_RATIO = 0.8
"""Lowe's ratio test: the best match's distance must be below this fraction of the second best's."""

MAX_SCALE_FACTOR = 3
"""The maximum factor by which a copy may be enlarged or reduced."""

MIN_OVERLAP_FRACTION = 0.15
"""The minimum fraction of an image that a near-duplicate covers."""

BLOCK_SIZE = 16
"""Detail is correlated in square blocks of this size."""

NOISE_GREY_LEVELS = 1.0
"""Detail below this amplitude, in grey levels out of 255, is mostly noise and is attenuated."""

SQUARE_SYMMETRIES = [
    np.array(axes) * [[x_sign], [y_sign]]
    for axes in ([[1, 0], [0, 1]], [[0, 1], [1, 0]])
    for x_sign in (1, -1)
    for y_sign in (1, -1)
]
"""The eight flips and rotations of a square about its centre, as 2×2 matrices. The first is the identity."""

MIN_DUPLICATE_SIMILARITY = 0.35
"""The similarity threshold of near-duplicates. Thick slices of a stack score 0.5, different retinas 0.2."""

MIN_COPY_SIMILARITY = 0.9
"""The similarity threshold of a copy, even a flipped, cropped, brightened or compressed one."""

CANDIDATE_COUNT = 4
"""An image is compared with this many matches by interest points, and as many matches by thumbnail."""

MAX_GROUP_FRACTION = 0.9
"""Holding out a group with more than this fraction of the images leaves too few for training."""


class ImageFingerprint(NamedTuple):
    """A compact representation of an image for comparison, invariant to brightness and contrast."""

    image: np.ndarray
    """The h×w uint8 greyscale image."""
    points: np.ndarray
    """The N×2 (x, y) coordinates of the interest points."""
    sift: np.ndarray
    """The N×128 uint8 SIFT descriptors."""

    @classmethod
    def from_image(cls, image: Tensor) -> Self:
        """Build the fingerprint of a C×H×W `image` with any intensity range."""
        grey = as_float(subsample_pixels(image.detach(), MAX_SAMPLED_PIXELS)).mean(0).cpu().numpy()
        factor = min(1, MAX_IMAGE_SIZE / math.sqrt(grey.size))
        size = [max(1, round(factor * length)) for length in grey.shape[::-1]]
        grey = cv2.resize(grey, size, interpolation=cv2.INTER_AREA)
        normalized = ((grey - grey.min()) * (255 / (np.ptp(grey) or 1))).round().astype(np.uint8)
        keypoints, sift = cv2.SIFT.create(MAX_INTEREST_POINTS, contrastThreshold=0.02).detectAndCompute(
            normalized, None
        )
        # OpenCV returns all points of equal strength, and a regular pattern has thousands.
        points = np.array([point.pt for point in keypoints[:MAX_INTEREST_POINTS]], np.float32).reshape(-1, 2)
        return cls(
            normalized,
            points,
            np.array(sift[:MAX_INTEREST_POINTS] if keypoints else [], np.uint8).reshape(-1, 128),
        )

    def compute_root_sift(self, mirrored: bool = False) -> np.ndarray:
        """Return the RootSIFT descriptor of each point, as in the mirror image if `mirrored`."""
        sift = self.sift.astype(np.float32)
        if mirrored:
            sift = sift.reshape(-1, 4, 4, 8)[:, ::-1, :, -np.arange(8)].reshape(-1, 128)
        return np.sqrt(sift / sift.sum(1, keepdims=True).clip(min=1))

    def compute_thumbnail(self, symmetry: np.ndarray = SQUARE_SYMMETRIES[0]) -> np.ndarray:
        """Return the image as a short unit vector, which suffices to retrieve candidates for comparison."""
        downsampled = cv2.resize(self.image, (12, 12), interpolation=cv2.INTER_AREA).astype(np.float32)
        transformed = cv2.warpAffine(
            downsampled, _compute_resize_affine(downsampled, downsampled, symmetry), downsampled.shape
        )
        centred = transformed.ravel() - transformed.mean()
        return centred / max(float(np.linalg.norm(centred)), 1)


def compute_similarity(
    source: ImageFingerprint, target: ImageFingerprint, symmetry: np.ndarray = SQUARE_SYMMETRIES[0]
) -> float:
    """Return the correlation of two aligned images' detail in their overlap: 1 for copies, 0 if unrelated.

    They are aligned by their interest points, and also edge to edge after `symmetry`, which needs no points.
    """
    alignments = [
        _compute_resize_affine(source.image, target.image, symmetry),
        *_estimate_alignments(source, target),
    ]
    return max(_compute_correlation(source.image, target.image, affine) for affine in alignments)


def _compute_resize_affine(
    source_image: np.ndarray, target_image: np.ndarray, symmetry: np.ndarray
) -> np.ndarray:
    """Return the 2×3 affine map that applies `symmetry` to `source_image` and resizes it to the target."""
    source_size, target_size = np.array(source_image.shape[::-1]), np.array(target_image.shape[::-1])
    linear = target_size[:, None] * symmetry / source_size
    return np.column_stack([linear, (target_size - 1) / 2 - linear @ (source_size - 1) / 2])


def _estimate_alignments(source: ImageFingerprint, target: ImageFingerprint) -> Iterator[np.ndarray]:
    """Yield the 2×3 affine maps from `source` to `target` that have at least `MIN_INLIER_COUNT` inliers."""
    if min(len(source.points), len(target.points)) < MIN_INLIER_COUNT:
        return
    for mirrored in False, True:
        squared_distances = 2 - 2 * source.compute_root_sift(mirrored) @ target.compute_root_sift().T
        best, second_best = np.partition(squared_distances, 1)[:, :2].T
        is_distinctive = best < MAX_DISTANCE_RATIO**2 * second_best
        if is_distinctive.sum() < MIN_INLIER_COUNT:
            continue
        source_points = source.points[is_distinctive]
        target_points = target.points[squared_distances.argmin(1)[is_distinctive]]
        affine, inlier_mask = cv2.estimateAffine2D(
            source_points, target_points, ransacReprojThreshold=2, maxIters=300
        )
        if affine is None or not np.isfinite(affine).all():
            continue
        # SIFT returns a point once per orientation.
        inlier_points = {tuple(point) for point in target_points[inlier_mask[:, 0] > 0]}
        scale_factors = np.linalg.svd(affine[:, :2], compute_uv=False)
        if (
            len(inlier_points) >= MIN_INLIER_COUNT
            and scale_factors.min() > 1 / MAX_SCALE_FACTOR
            and scale_factors.max() < MAX_SCALE_FACTOR
        ):
            yield affine


def _compute_correlation(source_image: np.ndarray, target_image: np.ndarray, affine: np.ndarray) -> float:
    size = target_image.shape[::-1]
    overlap_mask = cv2.warpAffine(np.ones_like(source_image), affine, size, flags=cv2.INTER_NEAREST) > 0
    if overlap_mask.mean() < MIN_OVERLAP_FRACTION:
        return 0
    warped = cv2.warpAffine(source_image, affine, size, borderMode=cv2.BORDER_REFLECT)
    source_detail = _extract_detail(warped) * overlap_mask
    target_detail = _extract_detail(target_image) * overlap_mask
    covariances = _average_blocks(source_detail * target_detail)
    variances = _average_blocks((source_detail * source_detail + target_detail * target_detail) / 2)
    if not variances.any():
        return 0
    # Use the median, because unrelated images match exactly in a few blocks, e.g. a lens rim or a caption.
    return float(
        np.quantile(covariances / variances.clip(min=1e-6), 0.5, weights=variances, method="inverted_cdf")
    )


def _average_blocks(values: np.ndarray) -> np.ndarray:
    """Return the means of `values` over blocks about `BLOCK_SIZE` pixels wide."""
    size = [-(-length // BLOCK_SIZE) for length in values.shape[::-1]]
    return cv2.resize(values, size, interpolation=cv2.INTER_AREA).ravel()


def _extract_detail(image: np.ndarray) -> np.ndarray:
    """Return the contrast-normalised band-pass `image`, so that lighting and strong edges do not dominate."""
    grey = image.astype(np.float32)
    band_pass = cv2.GaussianBlur(grey, (0, 0), 1) - cv2.GaussianBlur(grey, (0, 0), 3)
    return band_pass / np.sqrt(cv2.blur(band_pass * band_pass, (11, 11)).clip(min=0) + NOISE_GREY_LEVELS**2)


class DuplicateLink(NamedTuple):
    """A pair of near-duplicates and their similarity."""

    similarity: float
    image_index: int
    original_index: int


class DuplicateGroups(NamedTuple):
    group_ids: list[int]
    """The group id of each image: the index of the first image in its group."""
    is_single_scene: bool
    """Whether nearly all images form one group. It is then split at its weakest links, to allow folds."""


def group_duplicates(fingerprints: Sequence[ImageFingerprint]) -> DuplicateGroups:
    """Group `fingerprints` by the transitive closure of the near-duplicate relation."""
    links = sorted(find_links(fingerprints, fingerprints), reverse=True)
    group_ids = _merge_groups(links, len(fingerprints), max_group_size=len(fingerprints))
    if np.bincount(group_ids).max() <= max(1, MAX_GROUP_FRACTION * len(fingerprints)):
        return DuplicateGroups(group_ids, is_single_scene=False)
    return DuplicateGroups(
        _merge_groups(links, len(fingerprints), max_group_size=(len(fingerprints) + 1) // 2),
        is_single_scene=True,
    )


def find_links(
    fingerprints: Sequence[ImageFingerprint], originals: Sequence[ImageFingerprint]
) -> list[DuplicateLink]:
    """Return some near-duplicates of each of `fingerprints` among `originals`, which may be the same list.

    A nearest-neighbour index proposes a few candidates per image, so the run time is about linear.
    """
    point_index = _NearestNeighbourIndex([original.compute_root_sift() for original in originals])
    thumbnail_index = _NearestNeighbourIndex([original.compute_thumbnail()[None] for original in originals])
    candidates: dict[tuple[int, int], int] = {}
    for image_index, fingerprint in enumerate(fingerprints):
        excluded_index = image_index if fingerprints is originals else None
        point_matches = point_index.find_nearest_images(
            np.concatenate([fingerprint.compute_root_sift(), fingerprint.compute_root_sift(True)]),
            excluded_index,
        )
        thumbnail_matches = thumbnail_index.find_nearest_images(
            np.stack([fingerprint.compute_thumbnail(symmetry) for symmetry in SQUARE_SYMMETRIES]),
            excluded_index,
        )
        symmetry_indices = dict.fromkeys(point_matches, 0) | thumbnail_matches
        for original_index, symmetry in symmetry_indices.items():
            if excluded_index is None or (original_index, image_index) not in candidates:
                candidates[image_index, original_index] = symmetry

    def score_pair(pair: tuple[int, int]) -> DuplicateLink:
        return DuplicateLink(
            compute_similarity(
                fingerprints[pair[0]], originals[pair[1]], SQUARE_SYMMETRIES[candidates[pair]]
            ),
            *pair,
        )

    return [
        link
        for link in map_in_threads(score_pair, list(candidates))
        if link.similarity >= MIN_DUPLICATE_SIMILARITY
    ]


def _merge_groups(links: Sequence[DuplicateLink], image_count: int, max_group_size: int) -> list[int]:
    """Return each image's group id, merging `links` in order while no group exceeds `max_group_size`."""
    disjoint_set = DisjointSet(range(image_count))
    for _, left, right in links:
        if disjoint_set.subset_size(left) + disjoint_set.subset_size(right) <= max_group_size:
            disjoint_set.merge(left, right)
    group_ids_by_root: dict[int, int] = {}
    return [
        group_ids_by_root.setdefault(disjoint_set[image_index], image_index)
        for image_index in range(image_count)
    ]


class _NearestNeighbourIndex:
    """An approximate nearest-neighbour index of unit vectors, with any number of vectors per image."""

    def __init__(self, vectors: Sequence[np.ndarray]) -> None:
        self.image_indices = np.repeat(
            np.arange(len(vectors)), [len(image_vectors) for image_vectors in vectors]
        )
        self.vectors = np.concatenate(vectors)
        if len(self.vectors):
            cv2.setRNGSeed(0)  # FLANN's k-d trees are randomised.
            self.trees = cv2.flann.Index(self.vectors, {"algorithm": 1, "trees": 4})

    def find_nearest_images(self, queries: np.ndarray, excluded_index: int | None) -> dict[int, int]:
        """Map the images with the most vectors near `queries` to the index of their nearest query."""
        if not (len(self.vectors) and len(queries)):
            return {}
        neighbour_count = min(CANDIDATE_COUNT + 1, len(self.vectors))
        neighbour_indices, squared_distances = self.trees.knnSearch(
            queries, neighbour_count, params={"checks": 32}
        )
        image_indices = self.image_indices[neighbour_indices.astype(np.intp)]
        votes = np.where(image_indices == excluded_index, 0, (squared_distances + 0.02) ** -2)
        voted_images, inverse_indices = np.unique(image_indices, return_inverse=True)
        vote_totals = np.bincount(inverse_indices.ravel(), votes.ravel())
        best_images = [
            int(voted_images[index]) for index in np.argsort(-vote_totals, kind="stable")[:CANDIDATE_COUNT]
        ]
        return {
            image_index: int((votes * (image_indices == image_index)).max(1).argmax())
            for image_index in best_images
            if image_index != excluded_index
        }
