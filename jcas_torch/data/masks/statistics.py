"""Per-mask statistics, collected in one pass so that values are interpreted jointly for all masks."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jcas_torch.data.labelled_image import ImageSize
from jcas_torch.data.masks.reader import (
    NODATA_CODE,
    MaskSource,
    compute_codes,
    encode_colours,
    encode_runs,
    read_codes,
)
from jcas_torch.geometry import Window

MIN_CONSECUTIVE_INSTANCE_IDS = 4
"""Minimum number of regions to infer instance ids, if they are numbered 1..n and n varies between files."""

MIN_ARBITRARY_INSTANCE_IDS = 8
"""Minimum number of values with one connected region each to infer instance ids, for any numbering."""


@dataclass(frozen=True)
class MaskFileStatistics:
    """Statistics of one mask."""

    size: ImageSize
    pixel_counts: Counter[int]
    """The number of pixels with each code."""
    interior_counts: Counter[int]
    """The number of those whose 3×3 neighbourhood is uniform. It is near 0 for codes caused by edge blur."""
    palette: list[int] | None
    """The colour code of each palette index, or None if the codes are not palette indices."""
    is_single_channel: bool
    is_lossy: bool
    nodata_count: int = 0
    """The number of nodata pixels, which `pixel_counts` excludes."""
    nodata_value: float | None = None
    """The nodata value that the file declares."""
    most_diverse_window: Window | None = None
    """For a large mask or a stack, the window with the most distinct codes."""

    @classmethod
    def from_source(cls, source: MaskSource) -> Self:
        window_stats = [cls._from_window(source, window) for window in source.list_windows()]
        if not (last_window := window_stats[-1].most_diverse_window):
            return window_stats[0]
        pixel_counts, interior_counts = sum_code_counts(window_stats)
        return replace(
            max(window_stats, key=lambda stats: len(stats.pixel_counts)),
            size=(last_window.spans[-2].stop, last_window.spans[-1].stop),
            pixel_counts=pixel_counts,
            interior_counts=interior_counts,
            palette=max((stats.palette for stats in window_stats if stats.palette), key=len, default=None),
            nodata_count=sum(stats.nodata_count for stats in window_stats),
        )

    @classmethod
    def _from_window(cls, source: MaskSource, window: Window | None) -> Self:
        raster = source.read_raster(window)
        codes = compute_codes(source, raster)
        is_row_uniform = (codes[:, 1:-1] == codes[:, :-2]) & (codes[:, 1:-1] == codes[:, 2:])
        centre = codes[1:-1, 1:-1]
        is_interior = (
            is_row_uniform[1:-1]
            & is_row_uniform[:-2]
            & is_row_uniform[2:]
            & (centre == codes[:-2, 1:-1])
            & (centre == codes[2:, 1:-1])
        )
        pixel_counts, interior_counts = _count_codes(codes), _count_codes(centre[is_interior])
        nodata_count = pixel_counts.pop(NODATA_CODE, 0)
        del interior_counts[NODATA_CODE]
        palette = None
        if raster.palette is not None:
            indices = range(max([255, *pixel_counts]) + 1)
            palette = encode_colours(raster.palette).take(indices, mode="clip").tolist()
        is_single_channel = raster.pixels.shape[2] == 1 and palette is None
        return cls(
            codes.shape,
            pixel_counts,
            interior_counts,
            palette,
            is_single_channel,
            raster.is_lossy,
            nodata_count,
            raster.nodata,
            window,
        )

    def convert_nodata_to_background(self) -> Self:
        """Return a copy in which nodata pixels are counted as code 0."""
        background = Counter({0: self.nodata_count})
        return replace(
            self,
            pixel_counts=self.pixel_counts + background,
            interior_counts=self.interior_counts + background,
            nodata_count=0,
            nodata_value=None,
        )

    def convert_indices_to_colours(self) -> Self:
        """Return a copy in which palette indices are replaced by their colour codes."""
        if self.palette is None:
            return self
        pixel_counts, interior_counts = Counter[int](), Counter[int]()
        for index, count in self.pixel_counts.items():
            pixel_counts[self.palette[index]] += count
            interior_counts[self.palette[index]] += self.interior_counts[index]
        return replace(self, pixel_counts=pixel_counts, interior_counts=interior_counts, palette=None)


def _count_codes(codes: np.ndarray) -> Counter[int]:
    if not codes.size:
        return Counter()
    unique_codes, run_indices, run_lengths = encode_runs(codes)
    counts = np.bincount(run_indices, run_lengths).astype(int)
    return Counter(dict(zip(unique_codes.tolist(), counts.tolist(), strict=True)))


def sum_code_counts(mask_stats: Iterable[MaskFileStatistics]) -> tuple[Counter[int], Counter[int]]:
    """Return the total `pixel_counts` and the total `interior_counts` of `mask_stats`."""
    pixel_counts, interior_counts = Counter[int](), Counter[int]()
    for stats in mask_stats:
        pixel_counts.update(stats.pixel_counts)
        interior_counts.update(stats.interior_counts)
    return pixel_counts, interior_counts


def find_mask_with_codes(
    mask_stats: Mapping[MaskSource, MaskFileStatistics], codes: Collection[int]
) -> MaskSource:
    """Return the first mask that contains any of `codes`, or else the first mask, for an error message."""
    return min(mask_stats, key=lambda source: mask_stats[source].pixel_counts.keys().isdisjoint(codes))


def find_instance_mask(
    mask_stats: Mapping[MaskSource, MaskFileStatistics], by_index: bool
) -> MaskSource | None:
    """Return the mask with the most codes if the masks appear to contain instance ids, as from Cellpose."""
    most_diverse_sources = sorted(
        mask_stats, key=lambda source: len(mask_stats[source].pixel_counts), reverse=True
    )[:3]
    nonzero_code_sets = [stats.pixel_counts.keys() - {0} for stats in mask_stats.values()]
    code_counts = {len(codes) for codes in nonzero_code_sets if codes}
    is_consecutive = len(code_counts) > 1 and all(
        codes == set(range(1, len(codes) + 1)) for codes in nonzero_code_sets
    )
    if max(code_counts, default=0) < (
        MIN_CONSECUTIVE_INSTANCE_IDS if is_consecutive else MIN_ARBITRARY_INSTANCE_IDS
    ):
        return None
    if not all(
        0 in mask_stats[source].pixel_counts or mask_stats[source].nodata_count
        for source in most_diverse_sources
    ):
        return None
    is_connected = np.concatenate(
        [
            _compute_connectedness(read_codes(source, by_index, mask_stats[source].most_diverse_window))
            for source in most_diverse_sources
        ]
    )
    return most_diverse_sources[0] if is_connected.mean() >= 0.85 else None


def _compute_connectedness(codes: np.ndarray) -> np.ndarray:
    """Return, for each non-zero code in `codes`, whether its pixels form one connected component."""
    from skimage.measure import label

    codes = np.where(codes == NODATA_CODE, 0, codes)
    components, component_count = label(codes, return_num=True)
    component_codes = np.zeros(component_count + 1, codes.dtype)
    component_codes[components] = codes
    return np.unique(component_codes[1:], return_counts=True)[1] == 1
