"""Detection of the thumbnails, overviews and slide labels that a container stores beside its images."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

PREVIEW_NAME_PATTERN = re.compile(
    r"(?i)(?<![a-z])(thumb(nail)?|preview|overview|macro|label|map|probability)([ _]?image)?(?![a-z])"
)
"""The names that slide scanners and Bio-Formats give to such images."""


class ImageCandidate(NamedTuple):
    name: str
    size: tuple[int, int]
    pixel_type: object = None
    """The dtype and the samples per pixel."""
    is_declared: bool = True
    """Whether the container's metadata lists it as an image."""
    pixel_width: str | None = None
    """The physical pixel width, if the container states one."""


def remove_previews(candidates: Mapping[str, ImageCandidate]) -> list[str]:
    """Return the keys of the `candidates` that are data. At least one is kept."""
    unnamed = [image for image in candidates.values() if not PREVIEW_NAME_PATTERN.fullmatch(image.name)]
    if not unnamed:
        return list(candidates)
    largest = max(unnamed, key=lambda image: math.prod(image.size))
    return [key for key, image in candidates.items() if not _is_preview(image, largest)]


def _is_preview(image: ImageCandidate, largest: ImageCandidate) -> bool:
    if PREVIEW_NAME_PATTERN.fullmatch(image.name):
        return True
    (height, width), (largest_height, largest_width) = image.size, largest.size
    if height * width >= largest_height * largest_width:
        return False
    if PREVIEW_NAME_PATTERN.search(image.name):
        return True
    # A reduced copy has the same aspect ratio, up to the rounding of its size.
    is_reduced_copy = 2 * width <= largest_width + 1 and (
        abs(height * largest_width - width * largest_height) <= largest_width + largest_height
    )
    if image.is_declared:
        # Bio-Formats can list the levels of a pyramid as images, and then calibrates only the first.
        return is_reduced_copy and bool(largest.pixel_width) and not image.pixel_width
    return is_reduced_copy or image.pixel_type != largest.pixel_type
