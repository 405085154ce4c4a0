"""Object positions, shapes and intensities, computed from sums that are accumulated block by block."""

from collections.abc import Callable
from itertools import product

import numpy as np
from scipy import ndimage
from scipy.spatial import SphericalVoronoi

from jcas_torch.constants import UNLABELLED
from jcas_torch.geometry import Window
from jcas_torch.io.lazy_array import LazyArray, get_block_size
from jcas_torch.measurement.connected_components import ObjectMap
from jcas_torch.measurement.thickness import ThicknessMap
from jcas_torch.utils.progress import track_progress


class ObjectMeasurements:
    """Per-object measurements. Each array has one row per object, ordered by id. Lengths are in pixels."""

    def __init__(
        self,
        object_map: ObjectMap,
        labels: LazyArray,
        image: LazyArray,
        spacing: tuple[float, ...] = (1, 1),
        get_relative_areas: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """Measure `object_map`. `image` is H×W×C or D×H×W×C. Thicknesses have the unit of `spacing`.

        `get_relative_areas` is that of the image's `MeasurementScale`.
        """
        object_count, self.size, ndim = object_map.object_count, labels.shape, len(labels.shape)
        self._offsets = np.array(
            [offset for offset in product((-1, 0, 1), repeat=ndim) if offset > (0,) * ndim]
        )
        """The neighbour offsets along which boundary crossings are counted."""
        self.labels, self.pixel_counts = object_map.labels, np.zeros(object_count, np.int64)
        self.touches_edge = np.zeros(object_count, bool)
        """Whether the object touches the image border or a nodata pixel, and so may be truncated."""
        self._coordinate_sums = np.zeros((object_count, ndim))
        self._coordinate_product_sums = np.zeros((object_count, ndim, ndim))
        self._intensity_sums = np.zeros((object_count, image.shape[-1]))
        self._crossing_counts = np.zeros((object_count, len(self._offsets)))
        self.max_thicknesses, self._thickness_sums = np.zeros(object_count), np.zeros(object_count)
        self._get_relative_areas, self._relative_area_sums = get_relative_areas, np.zeros(object_count)
        thickness_map = ThicknessMap(object_map.object_ids, spacing)
        for window in track_progress(
            Window.from_size(self.size).split_blocks(get_block_size(self.size)),
            "Measuring objects",
        ):
            self._accumulate_block(window, object_map.object_ids, labels, image, thickness_map)

    @property
    def centroids(self) -> np.ndarray:
        """The centroid of each object, with one coordinate per axis."""
        return self._coordinate_sums / self.pixel_counts[:, None]

    @property
    def mean_intensities(self) -> np.ndarray:
        """The mean of each channel over each object."""
        return self._intensity_sums / self.pixel_counts[:, None]

    @property
    def relative_areas(self) -> np.ndarray:
        """Each object's mean pixel area, relative to that of the spacing. It varies only on a map."""
        return (
            self._relative_area_sums / self.pixel_counts
            if self._get_relative_areas
            else np.ones(len(self.labels))
        )

    @property
    def mean_thicknesses(self) -> np.ndarray:
        """The mean of the local thickness over each object."""
        return self._thickness_sums / self.pixel_counts

    def compute_axis_lengths(self, spacing: tuple[float, ...]) -> np.ndarray:
        """Return the axis lengths, ascending, of the ellipse or ellipsoid with equal second moments."""
        covariance = (
            self._coordinate_product_sums / self.pixel_counts[:, None, None]
            - self.centroids[:, None] * self.centroids[..., None]
        )
        variances = np.linalg.eigvalsh(covariance * np.outer(spacing, spacing)).clip(min=0)
        return 2 * np.sqrt((len(spacing) + 2) * variances)

    def compute_perimeters(self, spacing: tuple[float, ...]) -> np.ndarray:
        """Return each object's perimeter or, in 3D, its surface area.

        Crofton's formula sums the boundary crossings of lines over their offsets and directions.
        """
        offsets = self._offsets * spacing
        lengths = np.linalg.norm(offsets, axis=1)
        directions = offsets / lengths[:, None]
        sector_sizes = SphericalVoronoi(np.concatenate([directions, -directions])).calculate_areas()[
            : len(offsets)
        ]
        return (
            self._crossing_counts
            @ (sector_sizes * np.prod(spacing) / lengths)
            / (2 if len(spacing) == 2 else np.pi)
        )

    def _accumulate_block(
        self,
        window: Window,
        object_ids: LazyArray,
        labels: LazyArray,
        image: LazyArray,
        thickness_map: ThicknessMap,
    ) -> None:
        context_window = window.add_margin(1, self.size)
        context_ids, core = object_ids[context_window], window.make_relative_to(context_window)
        block_ids = context_ids[core]
        if not (foreground := block_ids > 0).any():
            return
        object_indices = block_ids[foreground].astype(np.intp) - 1
        context_labels = labels[context_window]
        is_edge_pixel = (
            ndimage.maximum_filter(context_labels, 3, mode="constant", cval=UNLABELLED) == UNLABELLED
        )
        self.touches_edge[object_indices[is_edge_pixel[core][foreground]]] = True
        np.add.at(self.pixel_counts, object_indices, 1)
        for sums, values in zip(self._intensity_sums.T, image[window.spans][foreground].T, strict=True):
            np.add.at(sums, object_indices, values.astype(float))
        thicknesses = thickness_map[window][foreground].astype(float)
        np.add.at(self._thickness_sums, object_indices, thicknesses)
        np.maximum.at(self.max_thicknesses, object_indices, thicknesses)

        coordinates = np.array(foreground.nonzero()) + np.array(window.corner)[:, None]
        if self._get_relative_areas:
            np.add.at(self._relative_area_sums, object_indices, self._get_relative_areas(coordinates.T))
        for axis, axis_coordinates in enumerate(coordinates):
            np.add.at(self._coordinate_sums[:, axis], object_indices, axis_coordinates.astype(float))
            for other_axis, other_coordinates in enumerate(coordinates):
                np.add.at(
                    self._coordinate_product_sums[:, axis, other_axis],
                    object_indices,
                    axis_coordinates.astype(float) * other_coordinates,
                )

        padded_ids = np.pad(context_ids, 1)
        padded_coordinates = coordinates - np.array(context_window.corner)[:, None] + 1
        for crossings, offset in zip(self._crossing_counts.T, self._offsets, strict=True):
            # A line enters an object as often as it exits, so each exit counts as two crossings.
            np.add.at(
                crossings,
                object_indices[padded_ids[*(padded_coordinates + offset[:, None])] != object_indices + 1],
                2.0,
            )
