"""Block-wise connected-component labelling, which supports masks of any size."""

from collections.abc import Collection
from itertools import product
from typing import NamedTuple

import numpy as np
from edt import edt
from scipy import ndimage, sparse
from skimage.measure import label
from skimage.segmentation import watershed

from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, allocate_zeros, get_block_size, make_lookup_view
from jcas_torch.runtime.jit import compile_kernel
from jcas_torch.utils.progress import track_progress

SPLIT_MARGIN_PIXELS = 128
"""Context around a block for watershed splitting. Smaller objects split identically at any position."""

MAX_CONSTRICTION_RATIO = 0.9
"""A lobe is a separate object if its constriction is narrower than this fraction of its width."""

CONSTRICTION_MARGIN_PIXELS = 0.5
"""An additional margin, because discretisation creates small constrictions in every boundary."""


class ObjectMap(NamedTuple):
    object_ids: LazyArray
    """Object ids from 1, with 0 for background."""
    labels: np.ndarray
    """The label of each object, ordered by id."""

    @property
    def object_count(self) -> int:
        return len(self.labels)

    @classmethod
    def from_ids(cls, object_ids: LazyArray, labels: LazyArray) -> "ObjectMap":
        """Restore the result of `label_objects` on `labels` from its `object_ids`."""
        object_labels = np.zeros(1, np.uint8)
        for window in Window.from_size(labels.shape).split_blocks(get_block_size(labels.shape)):
            ids = object_ids[window]
            object_labels = np.pad(object_labels, (0, max(0, int(ids.max()) + 1 - len(object_labels))))
            object_labels[ids] = labels[window]
        return cls(object_ids, object_labels[1:])


def label_objects(
    labels: LazyArray,
    classes: Collection[int],
    split_classes: Collection[int] = (),
    spacing: tuple[float, ...] = (1, 1),
    min_size: int = 0,
) -> ObjectMap:
    """Assign an id to each connected component of each of `classes`, with diagonal connectivity.

    Components of `split_classes` are further split at their constrictions. Objects that then have fewer than
    `min_size` pixels are omitted.
    """
    size = labels.shape
    fragment_ids = allocate_zeros(size, np.uint32)
    fragment_count, equivalences = 0, []
    fragment_labels, fragment_sizes = [np.zeros(1, np.uint8)], [np.zeros(1, np.intp)]
    margin = SPLIT_MARGIN_PIXELS if split_classes else 1
    tiles = Window.from_size(size).split_tiles(get_block_size(size), margin)
    for core, window in track_progress(tiles, "Finding objects"):
        border_window = core.add_margin(1, size)
        window_labels = labels[window]
        local_ids = _label_window_objects(
            window_labels, border_window.make_relative_to(window), classes, split_classes, spacing
        )
        local_labels = np.zeros(local_ids.max() + 1, np.uint8)
        local_labels[local_ids] = window_labels
        local_sizes = np.bincount(
            local_ids[core.make_relative_to(window)].ravel(), minlength=len(local_labels)
        )
        in_core = local_sizes > 0
        in_core[0] = False
        fragment_labels.append(local_labels[in_core])
        fragment_sizes.append(local_sizes[in_core])
        global_ids = np.where(in_core, fragment_count + in_core.cumsum(), 0).astype(np.uint32)[local_ids]
        fragment_count += int(in_core.sum())
        # Where an earlier block has labelled a pixel of the border, the two ids belong to one object.
        previous_ids = fragment_ids[border_window]
        current_ids = global_ids[border_window.make_relative_to(window)]
        overlap = (previous_ids > 0) & (current_ids > 0)
        equivalences.append(np.stack([previous_ids[overlap], current_ids[overlap]]))
        fragment_ids[core] = global_ids[core.make_relative_to(window)]
    edges = np.concatenate(equivalences, axis=1)
    graph = sparse.coo_array(
        (np.ones(edges.shape[1], bool), tuple(edges)), (fragment_count + 1, fragment_count + 1)
    )
    component_count, component_ids = sparse.csgraph.connected_components(graph, directed=False)
    component_labels = np.zeros(component_count, np.uint8)
    component_labels[component_ids] = np.concatenate(fragment_labels)
    # Component 0 is the background, whose size is counted as 0.
    is_kept = np.bincount(component_ids, np.concatenate(fragment_sizes)) >= max(1, min_size)
    object_ids = (is_kept.cumsum() * is_kept).astype(np.uint16 if is_kept.sum() < 1 << 16 else np.uint32)
    return ObjectMap(make_lookup_view(fragment_ids, object_ids[component_ids]), component_labels[is_kept])


def _label_window_objects(
    labels: np.ndarray,
    core: Window,
    classes: Collection[int],
    split_classes: Collection[int],
    spacing: tuple[float, ...],
) -> np.ndarray:
    """Return the object ids for one window of `labels`, numbered in row-major order.

    Components that lie outside `core` are not split.
    """
    regions = np.where(np.isin(labels, list(classes)), labels.astype(np.int32) + 1, 0)
    for class_index in split_classes:
        if (class_mask := labels == class_index)[core].any():
            if core.size != labels.shape:
                component_ids = label(class_mask)
                class_mask &= np.isin(component_ids, np.unique(component_ids[core]), kind="table")
            regions[class_mask] = _split_touching_objects(class_mask, spacing)[class_mask] + regions.max()
    return label(regions)


def _split_touching_objects(mask: np.ndarray, spacing: tuple[float, ...]) -> np.ndarray:
    """Return an id for each separate object in the binary `mask`, whose pixel size is `spacing`.

    Every foreground pixel is assigned to an object.
    """
    if mask.all():
        return mask.astype(np.int32)
    distance = edt(np.ascontiguousarray(mask), tuple(np.divide(spacing, min(spacing))))
    return watershed(-distance, find_object_markers(distance), connectivity=mask.ndim, mask=mask)


def find_object_markers(distance: np.ndarray) -> np.ndarray:
    """Label the part of each peak of a float32 `distance` map that lies above its split threshold.

    A peak gets no id if it is connected to a higher one at that level. The markers are the regional maxima of
    a morphological reconstruction, for which scikit-image would sort every pixel of the image.
    """
    padded = np.pad(distance, 1)
    values = padded.ravel()
    peaks = np.flatnonzero((padded == ndimage.maximum_filter(padded, 3)) & (padded > 0))
    peaks = peaks[np.argsort(-values[peaks], kind="stable")]
    thresholds = MAX_CONSTRICTION_RATIO * values[peaks] - CONSTRICTION_MARGIN_PIXELS
    offsets = np.array(list(product((-1, 0, 1), repeat=padded.ndim))) @ padded.strides // padded.itemsize
    flood_ids, is_separate = np.zeros(padded.shape, np.int32), np.ones(len(peaks) + 1, bool)
    _flood_peaks(
        flood_ids.ravel(), is_separate, np.empty(padded.size, np.intp), values, peaks, thresholds, offsets
    )
    flood_ids = flood_ids[(slice(1, -1),) * padded.ndim]
    return flood_ids * is_separate[flood_ids]


@compile_kernel
def _flood_peaks(
    flood_ids: np.ndarray,
    is_separate: np.ndarray,
    stack: np.ndarray,
    values: np.ndarray,
    peaks: np.ndarray,
    thresholds: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Give the flat `values` around each of the descending `peaks`, down to its threshold, an id from 1.

    `is_separate` is cleared for an id that touches an earlier one. The border is below every threshold.
    """
    for index in range(len(peaks)):
        if flood_ids[peaks[index]]:
            continue
        flood_id, stack_size = index + 1, 1
        flood_ids[peaks[index]], stack[0] = flood_id, peaks[index]
        while stack_size:
            stack_size -= 1
            pixel = stack[stack_size]
            for offset in offsets:
                neighbour = pixel + offset
                if flood_ids[neighbour]:
                    is_separate[flood_id] &= flood_ids[neighbour] == flood_id
                elif values[neighbour] >= thresholds[index]:
                    flood_ids[neighbour], stack[stack_size] = flood_id, neighbour
                    stack_size += 1
