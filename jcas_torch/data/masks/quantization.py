"""Recovery of class codes from masks that were blurred by JPEG compression or interpolation."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from math import dist

import numpy as np

from jcas_torch.constants import MAX_CLASSES
from jcas_torch.data.masks.reader import COLOUR_FLAG, decode_colour, encode_colours

JPEG_FLAT_ERROR_LEVELS = 4
"""Maximum JPEG error in a uniform region, in 8-bit levels."""

JPEG_EDGE_ERROR_LEVELS = 24
"""Maximum JPEG error near an edge, in 8-bit levels."""

MAX_THIN_CLASSES = 8
"""If more codes than this have no interior pixels, they are caused by blur and are not thin classes."""


def detect_blur(pixel_counts: Counter[int], interior_counts: Counter[int]) -> bool:
    thin_codes = [code for code in pixel_counts if not _has_interior(code, pixel_counts, interior_counts)]
    return len(thin_codes) > max(MAX_THIN_CLASSES, len(pixel_counts) / 2) and max(thin_codes) > 127


def find_class_codes(pixel_counts: Counter[int], interior_counts: Counter[int], is_lossy: bool) -> list[int]:
    """Return the annotated codes, or an empty list if JPEG has made them too close to separate."""
    codes, counts = map(np.array, zip(*pixel_counts.most_common(), strict=True))
    colours, class_codes = _decode_colours(codes), list[int]()
    for code in codes[:1].tolist() + [
        code for code in codes.tolist() if _has_interior(code, pixel_counts, interior_counts)
    ]:
        min_distance = _compute_colour_distances(_decode_colours([code]), class_codes).min(initial=255)
        if min_distance > (JPEG_EDGE_ERROR_LEVELS if is_lossy else 0) and len(class_codes) <= MAX_CLASSES:
            class_codes.append(code)
        elif (
            min_distance > JPEG_FLAT_ERROR_LEVELS
            and codes.max() < COLOUR_FLAG
            and pixel_counts[code] > 0.02 * counts.sum()
        ):
            return []
    # Thin scribbles have no interior pixels, but form a histogram peak among the remaining outliers.
    while (
        is_outlier := (min_distances := _compute_colour_distances(colours, class_codes).min(1))
        > JPEG_EDGE_ERROR_LEVELS
    ).any():
        peak_index = int(is_outlier.argmax())
        cluster_pixel_count = counts[
            is_outlier
            & (_compute_colour_distances(colours, [codes[peak_index]])[:, 0] <= JPEG_EDGE_ERROR_LEVELS / 2)
        ].sum()
        if (
            min_distances[peak_index] <= 2 * JPEG_EDGE_ERROR_LEVELS
            or cluster_pixel_count < counts[is_outlier].sum() / 4
            or cluster_pixel_count < 1e-4 * counts.sum()
        ):
            break
        if not is_lossy and _is_blend(codes[peak_index], class_codes):
            break
        class_codes.append(int(codes[peak_index]))
    if len(class_codes) == 1 and codes.max() <= 255 and np.ptp(codes) > 127:
        class_codes.append(255 if class_codes[0] < 128 else 0)
    if is_lossy:
        class_colours = _decode_colours(class_codes)
        class_codes = encode_colours(
            np.select(
                [class_colours <= JPEG_FLAT_ERROR_LEVELS, class_colours >= 255 - JPEG_FLAT_ERROR_LEVELS],
                [0, 255],
                class_colours,
            )
        ).tolist()
    return class_codes if len(class_codes) > 1 or len(codes) == 1 else []


def snap_codes(codes: Sequence[int], class_codes: Sequence[int]) -> dict[int, int]:
    """Map each of `codes` to the nearest of `class_codes`.

    With three or more classes, a code maps to -1 unless the second nearest is at least twice as distant.
    """
    distances = _compute_colour_distances(_decode_colours(codes), class_codes)
    snapped = np.array(class_codes)[distances.argmin(1)]
    if len(class_codes) > 2:
        nearest_distance, second_distance = np.partition(distances, 1)[:, :2].T
        snapped[2 * nearest_distance > second_distance] = -1
    return dict(zip(codes, snapped.tolist(), strict=True))


def find_outlier_codes(codes: Sequence[int], class_codes: Sequence[int]) -> list[int]:
    """Return the `codes` that are too distant from all `class_codes` to be caused by blur."""
    return [
        code
        for code in codes
        if _compute_colour_distances(_decode_colours([code]), class_codes).min() > JPEG_EDGE_ERROR_LEVELS
    ]


def _has_interior(code: int, pixel_counts: Counter[int], interior_counts: Counter[int]) -> bool:
    return interior_counts[code] >= max(9, pixel_counts[code] / 50)


def _is_blend(code: int, class_codes: Sequence[int]) -> bool:
    """Return whether the colour `code` is on the line segment between two of `class_codes`."""
    colour = decode_colour(code)
    colour_pairs = combinations(map(decode_colour, class_codes), 2)
    return any(
        dist(start_colour, colour) + dist(colour, end_colour)
        < dist(start_colour, end_colour) + JPEG_FLAT_ERROR_LEVELS
        for start_colour, end_colour in colour_pairs
    )


def _decode_colours(codes: Sequence[int] | np.ndarray) -> np.ndarray:
    column = np.array(codes, np.int32)[:, None]
    return np.where(column >= COLOUR_FLAG, column >> np.array([16, 8, 0]) & 255, column).astype(np.int32)


def _compute_colour_distances(colours: np.ndarray, codes: Sequence[int]) -> np.ndarray:
    """Return the Chebyshev RGB distances, of shape `len(colours)` × `len(codes)`."""
    distances = np.empty((len(colours), len(codes)), np.int32)
    for column, colour in enumerate(_decode_colours(codes)):
        distances[:, column] = np.abs(colours - colour).max(1)
    return distances
