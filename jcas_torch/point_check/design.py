"""The stored sampling design: the strata's sizes and a fixed order of points, including a reserve.

The masks are read only when a frame is drawn. Its points therefore stay a valid sample of its images, and
can be extended, after the masks are corrected or predicted again.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import ValidationError

from jcas_torch.data.results.reader import StoredResult
from jcas_torch.errors import InputError
from jcas_torch.point_check.strata import SamplePoint, Stratification
from jcas_torch.settings import Settings
from jcas_torch.utils.filesystem import wrap_read_errors, write_file_atomically

DESIGN_FILE = ".jcas-check"

DEFAULT_POINT_COUNT = 200

MIN_CAPACITY, CAPACITY_FACTOR = 2000, 4
"""A frame stores the larger of `MIN_CAPACITY` points and this multiple of the requested count."""

ImageKey = tuple[str, str]
"""An image's name and the digest of its file."""


def get_image_key(result: StoredResult) -> ImageKey:
    return result.image_name, result.record.digest


class SamplingFrame(Settings):
    """The images that were sampled together, as one group. Images that are added later form another frame."""

    images: tuple[ImageKey, ...]
    stratum_sizes: tuple[int, ...]
    capacity: int
    """The number of points that was drawn. Very small images have fewer distinct ones."""
    points: tuple[SamplePoint, ...]

    @classmethod
    def from_results(
        cls, results: Sequence[StoredResult], point_count: int, rng: np.random.Generator
    ) -> Self:
        """Draw a frame from the `results` of one group, of which `point_count` points will be checked."""
        mask_openers = [result.open_labels for result in results]
        strata = Stratification(mask_openers, len(results[0].legend.names), point_count)
        capacity = max(MIN_CAPACITY, CAPACITY_FACTOR * point_count)
        return cls(
            images=tuple(map(get_image_key, results)),
            stratum_sizes=tuple(strata.sizes.tolist()),
            capacity=capacity,
            points=tuple(strata.locate_points(*strata.draw_ranks(capacity, rng))),
        )


class SampleDesign(Settings):
    format: Literal[1] = 1
    seed: int = 0
    point_count: int = DEFAULT_POINT_COUNT
    """The requested number of points in each group."""
    frames: tuple[SamplingFrame, ...] = ()

    @property
    def image_keys(self) -> set[ImageKey]:
        return {key for frame in self.frames for key in frame.images}

    @classmethod
    def from_directory(cls, output_directory: Path) -> Self:
        """Read the design of `output_directory`, or return an empty one if it has none."""
        if not (path := output_directory / DESIGN_FILE).exists():
            return cls()
        with wrap_read_errors(path):
            try:
                return cls.model_validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(
                    f"{path}: is damaged, or from a newer release; restore it, or delete it and checks.csv"
                ) from None

    def index_results(self, results: Sequence[StoredResult]) -> dict[ImageKey, StoredResult]:
        """Return `results` by key. An image that was renamed after it was sampled has its sampled key."""
        sampled_keys, current_keys = self.image_keys, list(map(get_image_key, results))
        vacated_keys = defaultdict(list)
        for key in sorted(sampled_keys.difference(current_keys), reverse=True):
            vacated_keys[key[1]].append(key)
        return {
            vacated_keys[key[1]].pop() if key not in sampled_keys and vacated_keys[key[1]] else key: result
            for key, result in zip(current_keys, results, strict=True)
        }

    def write_file(self, output_directory: Path) -> None:
        write_file_atomically(output_directory / DESIGN_FILE, self.model_dump_json().encode())
