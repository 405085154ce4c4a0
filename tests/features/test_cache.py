"""The feature cache: each feature is computed once, and shared by the unary and the field."""

from unittest.mock import Mock, patch

import pytest
import torch

from jcas_torch.features import color, interest_points
from jcas_torch.features.cache import ImageFeatures, compute_batched_feature
from jcas_torch.features.superpixels import quickshift
from jcas_torch.features.visual_words import descriptors
from jcas_torch.geometry import HORIZONTAL_FLIP_AXES, NormalizedBox, Tiling, Window
from jcas_torch.preprocessing.scaled_image import ScaledImage
from tests.scenes import make_labelled_images, make_small_segmenter

TRAINING_PAIRS = make_labelled_images(range(4))
TEST_IMAGE = make_labelled_images([9])[0][0]


def spy_on_calls(owner, name):
    return patch.object(owner, name, side_effect=getattr(owner, name), autospec=True)


def test_release_evicts_transient_features_but_not_persistent_ones():
    features, transient, persistent, promoted = ImageFeatures(TEST_IMAGE), Mock(), Mock(), Mock()
    features.get_feature(promoted)
    for _ in range(2):
        for feature, is_persistent in [(transient, False), (persistent, True), (promoted, True)] * 2:
            assert features.get_feature(feature, is_persistent) is feature.return_value
        features.release_features()
    assert [feature.call_count for feature in (transient, persistent, promoted)] == [2, 1, 1]


def test_batch_computes_only_uncached_features():
    first, *others = batch = [ImageFeatures(TEST_IMAGE) for _ in range(3)]
    feature = Mock(return_value="alone", extract_batch=Mock(return_value="ab"))
    first.get_feature(feature)
    compute_batched_feature(batch, feature)
    feature.extract_batch.assert_called_once_with(others)
    assert [features.get_feature(feature) for features in batch] == ["alone", "a", "b"]


def test_crop_has_window_pixels_and_full_image_extractor_features():
    full_image = ImageFeatures(TEST_IMAGE, {"words": (words := Mock())})
    crop = full_image.crop_window(Window.from_corner((4, 30), (9, 99)))
    assert crop.size == (9, 10)
    assert crop.pixels.equal(TEST_IMAGE[:, 4:13, 30:])
    assert crop["words"] is full_image["words"]
    words.assert_called_once_with(full_image)
    # Windows are always relative to the full image.
    assert crop.crop_window(Window.from_corner((0, 0), (2, 3))).pixels.equal(TEST_IMAGE[:, :2, :3])
    assert crop.crop_window(Window.from_size((99, 99))) is full_image
    assert crop.crop_window(crop.window) is crop


def test_small_image_is_one_tile_and_large_image_is_read_in_tiles():
    small_image, large_image = ImageFeatures(TEST_IMAGE), ImageFeatures(TEST_IMAGE, tiling=Tiling(16))
    assert [crop for _, crop in small_image.iter_tiles(margin=4)] == [small_image]
    merged = torch.zeros_like(TEST_IMAGE)
    for tile, crop in large_image.iter_tiles(margin=4):
        assert max(crop.size) <= 16 + 2 * 4
        merged[tile.core] = crop.pixels[tile.core_in_window]
    assert merged.equal(TEST_IMAGE)


def test_flip_recomputes_features_and_preserves_style():
    features = ImageFeatures(TEST_IMAGE, style=2, crop_box=NormalizedBox(0.5, 0, 0.5, 0.25))
    lab, flipped = features.lab, features.flip_axes(HORIZONTAL_FLIP_AXES)
    torch.testing.assert_close(flipped.lab, lab.flip(-1))
    assert flipped.crop_window(window := Window.from_corner((3, 5), (7, 11))).pixels.equal(
        TEST_IMAGE.flip(-1)[window]
    )
    assert flipped.style == 2
    assert flipped.crop_box == NormalizedBox(0.5, 0.75, 0.5, 0.25)


def test_pixels_are_clipped_and_values_are_not():
    features = ImageFeatures(torch.tensor([[[-1.0, 0.5, 3]]]))
    assert features.pixels.tolist() == [[[0, 0.5, 1]]]
    assert features.values.tolist() == [[[-1, 0.5, 3]]]


@pytest.mark.parametrize("preset", ["hybrid", "jcas"])
def test_prediction_scales_image_and_converts_to_lab_once(preset):
    model = make_small_segmenter(preset).fit(TRAINING_PAIRS)
    model.field.model.full.data.clamp_(min=0.05)
    with (
        spy_on_calls(ScaledImage, "__getitem__") as scale_spy,
        spy_on_calls(color, "launch_kernel") as lab_spy,
    ):
        model(TEST_IMAGE[None])
    assert scale_spy.call_count == 1
    # Interest points and the SVM's cells also convert mean colours, but only small tensors of them.
    assert [call.args[2].numel() >= TEST_IMAGE.numel() for call in lab_spy.call_args_list].count(True) == 1


@pytest.mark.parametrize(("points", "expected_call_count"), [("shared", 0), ("dense", 1)])
def test_shared_points_reuse_unary_sift(points, expected_call_count):
    model = make_small_segmenter(field={"points": points}).fit(TRAINING_PAIRS)
    model.field.model.full.data.clamp_(min=0.05)
    model.unary.mixing.weight.fill_(0.5)
    with (
        spy_on_calls(descriptors, "compute_dense_sift") as word_spy,
        spy_on_calls(interest_points, "compute_dense_sift") as point_spy,
    ):
        model(TEST_IMAGE[None])
    assert (word_spy.call_count, point_spy.call_count) == (1, expected_call_count)


def test_shared_point_descriptor_is_unchanged_by_cropping():
    features = make_small_segmenter().fit(TRAINING_PAIRS).extract_features(TEST_IMAGE.tile(2, 2))
    crop = features.crop_window(Window.from_corner((10, 24), (30, 30)))
    words, (coordinates, point_descriptors) = features["words"], interest_points.detect_shared_points(crop)
    rows, columns = (coordinates + torch.tensor([10, 24])).T // words.grid.stride
    assert point_descriptors.equal(words.centres["sift"][words.words[0, rows, columns].long()])
    assert len(point_descriptors.unique(dim=0)) > 10


def test_quickshift_runs_once_per_image_in_training_and_prediction():
    with spy_on_calls(quickshift, "_label_trees") as quickshift_spy:
        model = make_small_segmenter("jcas").fit(TRAINING_PAIRS)
        assert quickshift_spy.call_count == len(TRAINING_PAIRS)
        model(TEST_IMAGE[None])
        assert quickshift_spy.call_count == len(TRAINING_PAIRS) + 1
