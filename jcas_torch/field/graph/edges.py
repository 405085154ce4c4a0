"""Pairwise affinities between image segments: the cost of a boundary between two segments."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from jcas_torch.field.solver.energy import CsrMatrix
from jcas_torch.runtime.jit import compile_kernel
from jcas_torch.runtime.threads import parallel_for

MIN_CONTRAST_AFFINITY = 0.2
"""Fraction of the contrast-sensitive cost that remains along the strongest edge."""

SEGMENT_COLOUR_SCALE = 5.0
"""Lab distance at which the mean colours of two segments are clearly different."""

NON_LOCAL_NEIGHBOUR_COUNT = 12
NON_LOCAL_COLOUR_SCALE = 3.0
NON_LOCAL_DISTANCE_SCALE = 0.4
"""Each segment is linked to its `NON_LOCAL_NEIGHBOUR_COUNT` nearest segments.

Distance is measured in units of `NON_LOCAL_COLOUR_SCALE` and `NON_LOCAL_DISTANCE_SCALE`.
"""

MIN_QUERIES_PER_THREAD = 256


class EdgeList(NamedTuple):
    """E pairs of segments. The affinities of a repeated pair are summed."""

    sources: np.ndarray
    targets: np.ndarray
    affinities: np.ndarray


class SegmentedImage:
    """A C×H×W image, in [0, 1] and in Lab, with an H×W segment map. `is_free` segments may change label."""

    def __init__(
        self, image: Tensor, lab: np.ndarray, segment_ids: np.ndarray, is_free: np.ndarray, area: float
    ) -> None:
        self.image = image
        self.segment_ids = segment_ids
        self.is_free = is_free
        self.reference_length = math.sqrt(area)
        sums = _sum_over_segments(segment_ids, lab, len(is_free))
        self.pixel_counts = sums[:, -1]
        self.colours, self.centroids = np.split(sums[:, :-1] / sums[:, -1:], [-2], 1)
        """Each segment's mean colour, and its centroid as (row, column)."""
        self.sources, self.targets, self._boundary_indices, self.squared_contrast = _find_boundaries(
            segment_ids, is_free, lab
        )
        """The two segments of each boundary. `squared_contrast` has a value for each pixel pair on them."""

    def compute_segment_means(self, channels: np.ndarray) -> np.ndarray:
        """Average the C×H×W `channels` over each segment: N×C."""
        return (
            _sum_over_segments(self.segment_ids, channels, len(self.is_free))[:, :-3]
            / self.pixel_counts[:, None]
        )

    def sum_over_boundaries(self, pixel_affinities: np.ndarray | None = None) -> np.ndarray:
        """Sum an affinity of each pixel pair, by default 1, over each boundary."""
        return np.bincount(self._boundary_indices, pixel_affinities, len(self.sources))

    def make_boundary_edges(self, affinities: np.ndarray) -> EdgeList:
        return EdgeList(self.sources, self.targets, affinities / self.reference_length)

    def compute_colour_distances(self, colours: np.ndarray) -> np.ndarray:
        """Return the distance between the two segments' N×C `colours` for each boundary."""
        return np.sqrt(
            sum(np.square(channel.take(self.sources) - channel.take(self.targets)) for channel in colours.T)
        )


def compute_contrast_affinity(segments: SegmentedImage) -> EdgeList:
    """Compute the standard contrast-sensitive affinity, exp(−d²/2⟨d²⟩) for each pair of pixels."""
    affinities = MIN_CONTRAST_AFFINITY + (1 - MIN_CONTRAST_AFFINITY) * np.exp(-segments.squared_contrast / 2)
    return segments.make_boundary_edges(segments.sum_over_boundaries(affinities))


def compute_colour_affinity(segments: SegmentedImage) -> EdgeList:
    """Compute an affinity that is high only where both the pixels and the segments' mean colours are similar.

    It moves label boundaries onto object outlines.
    """
    pixel_similarities = segments.sum_over_boundaries(np.exp(-np.sqrt(segments.squared_contrast)))
    distances = segments.compute_colour_distances(segments.colours) / SEGMENT_COLOUR_SCALE
    return segments.make_boundary_edges(3 * pixel_similarities * np.exp(-distances))


def compute_luv_affinity(segments: SegmentedImage) -> EdgeList:
    """Compute the paper's affinity: boundary length / (1 + distance between mean LUV colours)."""
    colours = segments.colours
    if len(segments.image) == 3:
        from skimage.color.colorconv import rgb2luv

        colours = segments.compute_segment_means(
            np.ascontiguousarray(rgb2luv(segments.image.cpu().numpy(), channel_axis=0))
        )
    distances = segments.compute_colour_distances(colours)
    return segments.make_boundary_edges(10 * segments.sum_over_boundaries() / (1 + distances))


def compute_non_local_affinity(segments: SegmentedImage) -> EdgeList:
    """Link similarly coloured segments that need not be adjacent: a sparse approximation of a dense CRF."""
    from scipy.spatial import KDTree

    points = np.hstack(
        [
            segments.colours / NON_LOCAL_COLOUR_SCALE,
            segments.centroids / segments.reference_length / NON_LOCAL_DISTANCE_SCALE,
        ]
    )
    tree = KDTree(points, leafsize=16, balanced_tree=False)
    # In the tree's order, successive queries visit the same nodes, which halves the time of a large image.
    free_indices = tree.indices[segments.is_free[tree.indices]]
    # The nearest neighbour is the segment itself.
    ranks = range(1, min(NON_LOCAL_NEIGHBOUR_COUNT + 1, len(points)) + 1)
    shape = len(free_indices), len(ranks)
    neighbour_indices, affinities = np.empty(shape, int), np.empty(shape)
    weights = 200 / NON_LOCAL_NEIGHBOUR_COUNT / segments.reference_length**2 * segments.pixel_counts

    def link_segments(start: int, stop: int) -> None:
        indices = free_indices[start:stop]
        distances, neighbours = tree.query(points[indices], ranks)
        neighbour_indices[start:stop] = neighbours
        similarities = np.exp(-(distances**2) / 2)
        affinities[start:stop] = np.minimum(weights[indices, None], weights[neighbours]) * similarities

    parallel_for(link_segments, len(free_indices), MIN_QUERIES_PER_THREAD)
    return EdgeList(free_indices.repeat(len(ranks)), neighbour_indices.ravel(), affinities.ravel())


AFFINITIES: dict[str, Callable[[SegmentedImage], EdgeList]] = {
    "contrast": compute_contrast_affinity,
    "colour": compute_colour_affinity,
    "luv": compute_luv_affinity,
    "lookalikes": compute_non_local_affinity,
}
"""Affinity functions, keyed by the names used in settings and model files."""


def link_sites(
    segments: SegmentedImage, segment_sites: np.ndarray, kinds: Sequence[str]
) -> tuple[CsrMatrix, np.ndarray]:
    """Return the site adjacency matrix, and the F×E affinities of its entries for the F `kinds`.

    `segment_sites` maps each segment to its site.
    """
    edge_lists = [AFFINITIES[kind](segments) for kind in kinds]
    sources, targets, values = map(np.concatenate, zip(*edge_lists, strict=True))
    kind_indices = np.arange(len(kinds)).repeat([len(edge_list.sources) for edge_list in edge_lists])
    edges = EdgeList(segment_sites.take(sources), segment_sites.take(targets), values.astype(float))
    row_offsets, columns, affinities = _merge_edges(
        edges, kind_indices, len(kinds), int(segment_sites.max()) + 1
    )
    affinities = np.ascontiguousarray(affinities.T, np.float32)
    return CsrMatrix(row_offsets, columns, affinities.sum(0)), affinities


@compile_kernel
def _merge_edges(
    edges: EdgeList, kind_indices: np.ndarray, kind_count: int, site_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Symmetrise `edges` and sum duplicates per kind. Return CSR row offsets, columns and E×F values.

    With SciPy, the overhead of many small calls would exceed the time of a small image's graph cuts.
    """
    sources, targets, values = edges
    # Each site's edges form a linked list, in which edge e is 2e at its first end and 2e + 1 at its second.
    list_heads, next_links = np.full(site_count, -1, np.int32), np.empty(2 * len(sources), np.int32)
    for edge in range(len(sources)):
        if sources[edge] != targets[edge]:
            next_links[2 * edge], list_heads[sources[edge]] = list_heads[sources[edge]], 2 * edge
            next_links[2 * edge + 1], list_heads[targets[edge]] = list_heads[targets[edge]], 2 * edge + 1

    row_offsets, columns = np.zeros(site_count + 1, np.uint32), np.empty(len(next_links), np.uint32)
    sums = np.empty((len(next_links), kind_count))
    entry_indices = np.full(site_count, -1, np.int32)
    entry_count = 0
    for site in range(site_count):
        link, row_start = list_heads[site], entry_count
        while link >= 0:
            edge = link // 2
            neighbour = sources[edge] + targets[edge] - site
            if entry_indices[neighbour] < row_start:
                entry_indices[neighbour], columns[entry_count], sums[entry_count] = entry_count, neighbour, 0
                entry_count += 1
            sums[entry_indices[neighbour], kind_indices[edge]] += values[edge]
            link = next_links[link]
        row_offsets[site + 1] = entry_count
    return row_offsets, columns[:entry_count].copy(), sums[:entry_count]


@compile_kernel
def _sum_over_segments(segment_ids: np.ndarray, channels: np.ndarray, segment_count: int) -> np.ndarray:
    """Return N×(C + 3) sums per segment: the C×H×W `channels`, row index, column index and pixel count."""
    channel_count = len(channels)
    sums = np.zeros((segment_count, channel_count + 3))
    for y in range(segment_ids.shape[0]):
        for x in range(segment_ids.shape[1]):
            segment = np.uint32(segment_ids[y, x])
            for channel in range(channel_count):
                sums[segment, channel] += channels[channel, y, x]
            sums[segment, channel_count] += y
            sums[segment, channel_count + 1] += x
            sums[segment, channel_count + 2] += 1
    return sums


@compile_kernel
def _find_boundaries(segment_ids: np.ndarray, is_free: np.ndarray, lab: np.ndarray) -> tuple[np.ndarray, ...]:
    """Find the 4-connected pixel pairs in different segments, at least one of them free.

    A boundary is all such pairs of two segments. Return each boundary's two segments, and each pair's
    boundary and squared colour difference. The latter is divided by its mean over all pairs of the image.
    """
    height, width = segment_ids.shape
    # The boundaries with higher segments form a short linked list for each segment.
    list_heads, boundary_count, pair_count = np.full(len(is_free), -1, np.int32), 0, 0
    max_pair_count = 2 * segment_ids.size
    sources, targets = np.empty(max_pair_count, np.int32), np.empty(max_pair_count, np.int32)
    next_links, boundary_indices = np.empty(max_pair_count, np.int32), np.empty(max_pair_count, np.int32)
    contrasts, row_contrasts = np.empty(max_pair_count, np.float32), np.empty(width, np.float32)
    contrast_sum = 0.0
    for y in range(height):
        for dy in range(min(2, height - y)):
            dx = 1 - dy
            for x in range(width):
                row_contrasts[x] = 0
            for channel in range(len(lab)):
                colours, other_colours = lab[channel, y], lab[channel, y + dy, dx:]
                for x in range(width - dx):
                    row_contrasts[x] += (colours[x] - other_colours[x]) * (colours[x] - other_colours[x])
            row_ids, other_ids = segment_ids[y], segment_ids[y + dy, dx:]
            for x in range(width - dx):
                contrast_sum += row_contrasts[x]
                source, target = min(row_ids[x], other_ids[x]), max(row_ids[x], other_ids[x])
                if source == target or not (is_free[source] or is_free[target]):
                    continue
                boundary = list_heads[source]
                while boundary >= 0 and targets[boundary] != target:
                    boundary = next_links[boundary]
                if boundary < 0:
                    boundary, boundary_count = boundary_count, boundary_count + 1
                    sources[boundary], targets[boundary] = source, target
                    next_links[boundary], list_heads[source] = list_heads[source], boundary
                boundary_indices[pair_count], contrasts[pair_count] = boundary, row_contrasts[x]
                pair_count += 1
    mean_contrast = np.float32(contrast_sum / max(1, max_pair_count - height - width) + 1e-9)
    for pair in range(pair_count):
        contrasts[pair] /= mean_contrast
    return (
        sources[:boundary_count],
        targets[:boundary_count],
        boundary_indices[:pair_count],
        contrasts[:pair_count],
    )
