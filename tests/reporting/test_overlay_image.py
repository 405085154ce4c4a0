import numpy as np

from jcas_torch.constants import UNLABELLED
from jcas_torch.io.legend import Legend
from jcas_torch.reporting.overlay_image import render_result_overlay

LEGEND = Legend.from_classes(["background", "cell", "absent"])
IMAGE = np.random.default_rng(0).integers(0, 256, (20, 120, 1), np.uint8)


def make_labels():
    labels = np.zeros((20, 120), np.uint8)
    labels[5:15, 10:30], labels[:, 100:] = 1, UNLABELLED
    return labels


def find_colour(pixels, label):
    return (pixels == LEGEND.colours[label]).all(-1)


def test_background_is_untinted_and_key_lists_present_classes():
    labels = make_labels()
    pixels, key = np.split(np.asarray(render_result_overlay(IMAGE, labels, LEGEND)), [20])
    assert (pixels == IMAGE)[labels == 0].all()
    assert not pixels[labels == UNLABELLED].any()
    assert find_colour(pixels, 1).sum() == 10 * 20 - 8 * 18
    assert [find_colour(key, label).any() for label in range(3)] == [False, True, False]


def test_outlines_separate_split_objects_and_skip_omitted_ones():
    object_ids = np.zeros((20, 120), np.uint16)
    object_ids[5:15, 10:16], object_ids[5:15, 16:22] = 1, 2
    pixels = np.asarray(render_result_overlay(IMAGE, make_labels(), LEGEND, object_ids))
    assert np.flatnonzero(find_colour(pixels[10], 1)).tolist() == [10, 15, 16, 21]


def test_wide_intensities_are_stretched_without_nodata():
    image = np.where(make_labels()[..., None] == UNLABELLED, -9999, 1000 + IMAGE / 10)
    pixels = np.asarray(render_result_overlay(image, make_labels(), LEGEND))[:20].astype(int)
    assert np.abs(pixels - IMAGE)[make_labels() == 0].max() <= 1


def test_stack_is_a_montage_in_row_major_order():
    image = np.arange(10, 60, 10, dtype=np.uint8).reshape(5, 1, 1, 1) * np.ones((4, 4, 1), np.uint8)
    pixels = np.asarray(render_result_overlay(image, np.zeros((5, 4, 4), np.uint8), LEGEND))
    assert pixels[:8:4, ::4, 0].tolist() == [[10, 20, 30], [40, 50, 0]]
