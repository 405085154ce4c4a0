"""Tests of block-wise object labelling and measurement against scikit-image's whole-mask results."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import draw
from skimage.measure import label, regionprops
from skimage.morphology import local_maxima, reconstruction

from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.measurement.connected_components import (
    CONSTRICTION_MARGIN_PIXELS,
    MAX_CONSTRICTION_RATIO,
    find_object_markers,
    label_objects,
)
from jcas_torch.measurement.properties import ObjectMeasurements


def make_random_regions(size=(70, 90)):
    """Return a mask of three classes with irregular regions that cross block boundaries many times."""
    noise = np.random.default_rng(0).normal(size=(3, *size))
    return ndimage.gaussian_filter(noise, (0, 1.2, 1.2)).argmax(0).astype(np.uint8)


def draw_ellipses(*shapes, size=(120, 150)):
    mask = np.zeros(size, np.uint8)
    for row, column, *radii in shapes:
        mask[draw.ellipse(row, column, radii[0], radii[-1], size, rotation=0.5)] = 1
    return mask


def is_same_partition(first_ids, second_ids):
    id_pairs = np.unique(np.stack([first_ids.ravel(), second_ids.ravel()]), axis=1)
    return (
        id_pairs.shape[1] == len(np.unique(first_ids)) == len(np.unique(second_ids))
        and ((first_ids > 0) == (second_ids > 0)).all()
    )


@pytest.mark.parametrize("block_size", [7, 32, 1000])
def test_objects_and_measurements_are_independent_of_block_size(block_size):
    labels, spacing = make_random_regions(), (0.5, 2.0)
    image = np.random.default_rng(1).integers(0, 60000, (*labels.shape, 2), np.uint16)
    with use_limits(SizeLimits(array_block_size=block_size)):
        object_map = label_objects(labels, [1, 2])
        measurements = ObjectMeasurements(object_map, labels, image)
    object_ids = object_map.object_ids[...]
    assert is_same_partition(object_ids, label(labels))
    assert object_ids.max() == object_map.object_count > 20

    regions = regionprops(object_ids, image)
    assert measurements.pixel_counts.tolist() == [region.area for region in regions]
    assert measurements.labels.tolist() == [labels[tuple(region.coords[0])] for region in regions]
    np.testing.assert_allclose(measurements.centroids, [region.centroid for region in regions])
    np.testing.assert_allclose(measurements.mean_intensities, [region.intensity_mean for region in regions])
    np.testing.assert_allclose(
        measurements.compute_perimeters((1, 1)), [region.perimeter_crofton for region in regions]
    )
    expected_axis_lengths = [
        (region.axis_minor_length, region.axis_major_length)
        for region in regionprops(object_ids, spacing=spacing)
    ]
    np.testing.assert_allclose(measurements.compute_axis_lengths(spacing), expected_axis_lengths, atol=1e-4)
    border_ids = {*object_ids[[0, -1]].ravel(), *object_ids[:, [0, -1]].ravel()} - {0}
    assert set(np.flatnonzero(measurements.touches_edge) + 1) == border_ids


def test_circle_measurements_account_for_anisotropic_spacing():
    labels = np.zeros((50, 90), np.uint8)
    labels[draw.ellipse(25, 45, 20, 40)] = 1
    measurements = ObjectMeasurements(label_objects(labels, [1]), labels, labels[..., None])
    assert measurements.compute_perimeters((2, 1)) == pytest.approx([2 * np.pi * 40], rel=0.02)
    assert measurements.compute_axis_lengths((2, 1))[0] == pytest.approx([80, 80], rel=0.02)


def test_object_ids_do_not_overflow_16_bits():
    labels = np.zeros((520, 520), np.uint8)
    labels[::2, ::2] = 1
    assert label_objects(labels, [1]).object_ids[...].max() == 260**2


@pytest.mark.parametrize("block_size", [40, 1000])
def test_watershed_splits_touching_discs_but_not_ellipses(block_size):
    discs = (15, 10, 5), (15, 19, 5), (70, 40, 24), (75, 80, 20), (108, 100, 6), (108, 114, 9)
    labels = draw_ellipses(*discs, (25, 70, 8, 22), (30, 125, 5, 15), (70, 130, 1))
    assert label_objects(labels, [1]).object_count == 6
    with use_limits(SizeLimits(array_block_size=block_size)):
        object_map = label_objects(labels, [1], [1])
    object_ids = object_map.object_ids[...]
    assert object_map.object_count == 9
    assert len({object_ids[row, column] for row, column, _ in discs}) == 6
    assert ((object_ids > 0) == labels).all()


def test_only_split_classes_are_split():
    touching_discs = draw_ellipses((20, 20, 10), (20, 38, 10), size=(40, 60))
    labels = np.vstack([touching_discs, 2 * touching_discs])
    object_ids = label_objects(labels, [1, 2], [2]).object_ids[...]
    assert [len(np.unique(object_ids[labels == class_index])) for class_index in (1, 2)] == [1, 2]
    assert label_objects(np.ones((9, 9), np.uint8), [1], [1]).object_count == 1


@pytest.mark.parametrize("block_size", [7, 1000])
def test_min_size_omits_small_objects_and_renumbers(block_size):
    labels = make_random_regions()
    expected_ids = label(labels)
    expected_ids[np.bincount(expected_ids.ravel())[expected_ids] < 12] = 0
    with use_limits(SizeLimits(array_block_size=block_size)):
        object_map = label_objects(labels, [1, 2], min_size=12)
    object_ids = object_map.object_ids[...]
    assert is_same_partition(object_ids, expected_ids)
    assert np.unique(object_ids).tolist() == list(range(object_map.object_count + 1))
    assert np.bincount(object_ids.ravel()).min() == 12
    assert (object_map.labels[object_ids[object_ids > 0] - 1] == labels[object_ids > 0]).all()


@pytest.mark.parametrize("shape", [(1, 9), (40, 50), (9, 14, 16)])
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")  # In scikit-image.
def test_markers_are_the_regional_maxima_of_the_reconstruction(shape, seed):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    distance = ndimage.distance_transform_edt(field > np.quantile(field, 0.4)).astype(np.float32)
    thresholds = (MAX_CONSTRICTION_RATIO * distance - CONSTRICTION_MARGIN_PIXELS).clip(min=0)
    expected = label(local_maxima(reconstruction(thresholds, distance)))
    actual = label(markers := find_object_markers(distance))
    np.testing.assert_array_equal(actual, expected)
    assert len(np.unique(markers)) == expected.max() + 1
