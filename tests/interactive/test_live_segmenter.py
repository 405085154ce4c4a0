import gc
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from jcas_torch import InputError, LiveSegmenter, presets
from jcas_torch.interactive.feature_cache import TileFeatureCache
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.unary.pixel.classifier import PixelClassifier
from jcas_torch.unary.pixel.network import MultilayerPerceptron
from tests.devices import SIMULATED_DEVICE, SimulatedDeviceMode
from tests.scenes import make_scene, make_scribbles

STROKE_VALUES = np.array([3, 7, 300], np.uint16)
FAST_SETTINGS = presets.load_preset("hybrid").copy_with_overrides({"unary": {"pixels": {"steps": 60}}})
(IMAGE, MASK), (OTHER_IMAGE, OTHER_MASK) = make_scene(0), make_scene(1)


def make_annotated_segmenter(images, strokes, model=FAST_SETTINGS, **options):
    live = LiveSegmenter(images, model, **options)
    live.learn(0, strokes)
    return live


@pytest.fixture
def computed_tiles(monkeypatch):
    """The ids of the tiles whose features are computed, in order."""
    tile_ids, compute_features = [], TileFeatureCache._compute_features
    monkeypatch.setattr(
        TileFeatureCache,
        "_compute_features",
        lambda self, tile_id: tile_ids.append(tile_id) or compute_features(self, tile_id),
    )
    return tile_ids


def test_predict_returns_stroke_values_on_unannotated_image():
    live = make_annotated_segmenter([IMAGE, OTHER_IMAGE], np.append(0, STROKE_VALUES)[make_scribbles(MASK)])
    assert (live.predict(1) == STROKE_VALUES[OTHER_MASK]).mean() > 0.9


def test_strokes_override_prediction_with_zero_uncertainty():
    strokes = make_scribbles(MASK)
    strokes[0, 0] = 3
    labels, uncertainty = make_annotated_segmenter([IMAGE], strokes).predict_with_uncertainty(0)
    assert (labels == strokes)[strokes > 0].all()
    assert labels[1, 1] == 1
    assert not uncertainty[strokes > 0].any()
    assert 0 < uncertainty.max() <= 1


def test_class_probabilities_sum_to_one_and_agree_with_labels():
    live = make_annotated_segmenter([IMAGE], np.append(0, STROKE_VALUES)[make_scribbles(MASK)])
    probabilities = np.stack([live.predict_probability(0, int(value)) for value in STROKE_VALUES])
    assert np.allclose(probabilities.sum(0), 1)
    assert np.array_equal(STROKE_VALUES[probabilities.argmax(0)], live.predict(0))
    assert not live.predict_probability(0, 5).any()


def test_added_stroke_resumes_training_on_cached_features(computed_tiles, monkeypatch):
    training_calls, fit_network = [], MultilayerPerceptron.fit

    def record_training(self, batches, template_row, num_classes, config, generator, resume):
        training_calls.append((config.steps, resume))
        fit_network(self, batches, template_row, num_classes, config, generator, resume)

    monkeypatch.setattr(MultilayerPerceptron, "fit", record_training)
    strokes = make_scribbles(MASK)
    live = make_annotated_segmenter([IMAGE], strokes)
    live.predict(0)
    strokes[0, :5] = 1
    for _ in range(2):
        live.learn(0, strokes)
        assert (live.predict(0) == MASK + 1).mean() > 0.9
    assert len(computed_tiles) == 1
    assert [resume for _, resume in training_calls] == [False, False, True, True]
    assert training_calls[2][0] < training_calls[0][0]


def test_added_stroke_recomputes_context_of_its_tile_and_the_oldest_only(monkeypatch):
    strokes = make_scribbles(MASK)
    live = LiveSegmenter([IMAGE] * 5, FAST_SETTINGS)
    for index in range(5):
        live.learn(index, strokes)
    live.predict(0)
    coarse_grids, compute_context_features = [], PixelClassifier.compute_context_features
    monkeypatch.setattr(
        PixelClassifier,
        "compute_context_features",
        lambda self, coarse_grid: (
            coarse_grids.append(coarse_grid) or compute_context_features(self, coarse_grid)
        ),
    )
    for column in range(4):
        strokes[0, column] = 1
        live.learn(2, strokes)
        live.predict(2)
    assert len(coarse_grids) == 2 * 4
    assert len(set(map(id, coarse_grids))) == 5


def test_update_after_interrupt_retrains_from_scratch(monkeypatch):
    strokes = make_scribbles(MASK)
    live = make_annotated_segmenter([IMAGE, OTHER_IMAGE], strokes)
    expected = live.predict_with_uncertainty(1).uncertainty
    live.learn(1, np.where(np.arange(len(MASK))[:, None] == 0, OTHER_MASK + 1, 0))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PixelClassifier, "compute_context_features", Mock(side_effect=KeyboardInterrupt))
        live.predict(1)
    live.learn(1, np.zeros_like(MASK))
    assert np.array_equal(live.predict_with_uncertainty(1).uncertainty, expected)


def test_removing_strokes_restores_previous_prediction():
    live = make_annotated_segmenter([IMAGE, OTHER_IMAGE], make_scribbles(MASK))
    initial_uncertainty = live.predict_with_uncertainty(1).uncertainty
    live.learn(1, np.where(OTHER_MASK == 1, 3, 0))
    assert not np.array_equal(live.predict_with_uncertainty(1).uncertainty, initial_uncertainty)
    live.learn(1, np.zeros_like(OTHER_MASK))
    assert np.array_equal(live.predict_with_uncertainty(1).uncertainty, initial_uncertainty)


def test_refit_is_independent_of_stroke_order():
    strokes = make_scribbles(MASK)
    batch_uncertainty = (
        make_annotated_segmenter([IMAGE, OTHER_IMAGE], strokes).predict_with_uncertainty(1).uncertainty
    )
    live = make_annotated_segmenter([IMAGE, OTHER_IMAGE], np.where(np.arange(MASK.shape[1]) < 35, strokes, 0))
    live.predict(0)
    live.learn(0, strokes)
    assert not np.array_equal(live.predict_with_uncertainty(1).uncertainty, batch_uncertainty)
    live.refit()
    assert np.array_equal(live.predict_with_uncertainty(1).uncertainty, batch_uncertainty)


def test_class_can_be_added_after_first_fit():
    strokes = make_scribbles(MASK)
    live = make_annotated_segmenter([IMAGE], np.where(strokes == 1, 1, 0))
    assert (live.predict(0) == 1).all()
    live.learn(0, strokes)
    assert (live.predict(0) == MASK + 1).mean() > 0.9


def add_alpha_channel(image):
    return np.dstack([image, np.full_like(image[..., 0], 255)])


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image[..., 2].astype(np.int16) - image[..., 0],
        lambda image: (image.astype(">u2") * 16)[:, :, ::-1],
        lambda image: np.dstack([image, image, image]) * 1e3,
        lambda image: np.moveaxis(np.dstack([image, image]), -1, 0),
        add_alpha_channel,
    ],
    ids=["signed grey", "12 bits", "nine float channels", "channels first", "alpha"],
)
def test_supports_image_dtypes_and_channel_layouts(convert):
    live = make_annotated_segmenter([convert(IMAGE), convert(OTHER_IMAGE)], make_scribbles(MASK))
    assert (live.predict(1) == OTHER_MASK + 1).mean() > 0.85


def test_nodata_pixels_get_label_zero():
    image = IMAGE / 255
    image[:2] = np.nan
    labels = make_annotated_segmenter([image], make_scribbles(MASK)).predict(0)
    assert not labels[:2].any()
    assert (labels == MASK + 1)[2:].mean() > 0.9


def test_stack_prediction_uses_adjacent_slices():
    # Odd slices are blank, so their classes can be inferred only from adjacent slices.
    stack = np.stack([MASK * (z % 2 == 0) for z in range(7)]) / 2
    strokes = np.zeros(stack.shape, np.uint8)
    strokes[1] = MASK + 1
    scores = [
        (
            make_annotated_segmenter([stack], strokes, slice_step=step).predict(0, np.s_[5:6, :, :])
            == MASK + 1
        ).mean()
        for step in (1, None)
    ]
    assert scores[0] > 0.85 > scores[1]


def test_stack_regions_are_plain_slices_and_keep_fixed_labels():
    stack = np.stack([IMAGE / 255] * 3)
    stack[1, :2] = np.nan
    strokes = np.zeros(stack.shape[:3], np.uint8)
    strokes[1] = make_scribbles(MASK)
    strokes[1, 3, 3] = 3
    live = make_annotated_segmenter([stack], strokes)
    assert live.regions(0, np.s_[-2:, :8, 2:999]) == [np.s_[1:2, 0:8, 2:40], np.s_[2:3, 0:8, 2:40]]
    assert type(live.suggest().region) is tuple
    labels, uncertainty = live.predict_with_uncertainty(0, np.s_[-2:, :8, 2:999])
    assert labels.shape == uncertainty.shape == (2, 8, 38)
    assert labels[:, 3, 1].tolist() == [3, 1]
    assert not labels[0, :2].any()
    assert labels[1].all()
    assert live.predict(0, np.s_[2:1, :, :]).shape == (0, *MASK.shape)


def test_large_image_computes_only_annotated_and_requested_tiles(computed_tiles):
    image, mask = np.tile(IMAGE, (20, 16, 1)), np.tile(MASK, (20, 16))
    strokes = np.zeros_like(mask)
    strokes[160:192, 160:200] = make_scribbles(MASK)
    live = make_annotated_segmenter([image], strokes, FAST_SETTINGS.copy_with_overrides({"tile": 128}))
    region = np.s_[370:400, 490:530]
    labels = live.predict(0, region)
    assert (labels == mask[region] + 1).mean() > 0.9
    assert len(computed_tiles) == 1 + len(live.regions(0, region)) == 5
    assert np.array_equal(live.predict(0)[region], labels)
    assert (live.predict(0, np.s_[150:170, 150:190]) == strokes[150:170, 150:190])[
        strokes[150:170, 150:190] > 0
    ].all()


def test_evicted_features_are_recomputed_identically(computed_tiles):
    images, results = [make_scene(seed)[0] for seed in range(4)], []
    for memory in 1, 4e-4:
        computed_tiles.clear()
        live = make_annotated_segmenter(images, make_scribbles(MASK), memory=memory)
        results.append(([live.predict(index) for index in 2 * [0, 1, 2, 3]], len(computed_tiles)))
    assert np.array_equal(results[0][0], results[1][0])
    assert results[0][1] == 4 < results[1][1]


@pytest.mark.parametrize("slice_count", [1, 3])
def test_discarded_segmenter_frees_features_without_garbage_collection(slice_count, monkeypatch):
    references, compute_features = [], TileFeatureCache._compute_features

    def record_features(self, tile_id):
        tile_features = compute_features(self, tile_id)
        references.append(weakref.ref(tile_features.inputs.fine))
        return tile_features

    monkeypatch.setattr(TileFeatureCache, "_compute_features", record_features)
    image, strokes = (np.stack([array] * slice_count).squeeze() for array in (IMAGE, make_scribbles(MASK)))
    # A kernel's first call leaves reference cycles inside Numba.
    make_annotated_segmenter([image], strokes).predict(0)
    references.clear()
    gc.disable()
    try:
        make_annotated_segmenter([image], strokes).predict(0)
        assert [reference() for reference in references] == [None] * slice_count
    finally:
        gc.enable()


def test_suggest_returns_most_uncertain_image():
    ambiguous_image = OTHER_IMAGE.copy()
    ambiguous_image[4:28, 4:36] = 130, 85, 130
    live = make_annotated_segmenter(
        [IMAGE, OTHER_IMAGE, "no image", ambiguous_image, make_scene(2)[0]], make_scribbles(MASK)
    )
    assert live.suggest().image == 3


@pytest.mark.usefixtures("untrained_backbones")
@pytest.mark.parametrize(("image_count", "annotated_count"), [(2, 2), (12, 4)])
def test_dino_runs_backbone_once_per_annotated_image(image_count, annotated_count, monkeypatch):
    from jcas_torch.features.backbone import Backbone

    backbone_calls, call_backbone = [], Backbone.__call__
    monkeypatch.setattr(
        Backbone, "__call__", lambda self, images: backbone_calls.append(1) or call_backbone(self, images)
    )
    model = FAST_SETTINGS.copy_with_overrides({"unary": {"backbone": {"name": "test_vit", "patches": 20}}})
    live = make_annotated_segmenter([IMAGE] + [OTHER_IMAGE] * (image_count - 1), make_scribbles(MASK), model)
    for index in range(1, annotated_count):
        live.learn(index, make_scribbles(OTHER_MASK))
    assert (live.predict(1) == OTHER_MASK + 1).mean() > 0.85
    assert len(backbone_calls) == annotated_count


def test_predicts_on_non_default_device(device):
    labels, _ = make_annotated_segmenter(
        [IMAGE], make_scribbles(MASK), device=device
    ).predict_with_uncertainty(0)
    assert (labels == MASK + 1).mean() > 0.9


def test_added_stroke_synchronizations_are_independent_of_annotated_image_count():
    def count_synchronizations(image_count):
        with SimulatedDeviceMode() as device, use_single_thread():
            live = LiveSegmenter([IMAGE] * image_count, FAST_SETTINGS, device=SIMULATED_DEVICE)
            strokes = make_scribbles(MASK)
            for index in range(image_count):
                live.learn(index, strokes)
            live.predict(0)
            strokes[0, :5] = 1
            live.learn(1, strokes)
            device.sync_counts.clear()
            assert (live.predict(0) == MASK + 1).mean() > 0.9
            return device.sync_counts

    sync_counts = count_synchronizations(2)
    assert count_synchronizations(5) == sync_counts
    assert sync_counts["to"] == 1  # The upload of the changed tile's pixel coordinates.


def test_autocast_and_inference_mode_do_not_change_labels():
    with torch.inference_mode(), torch.autocast("cpu"):
        labels = make_annotated_segmenter([IMAGE], make_scribbles(MASK)).predict(0)
    assert np.array_equal(labels, make_annotated_segmenter([IMAGE], make_scribbles(MASK)).predict(0))


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda live: LiveSegmenter([]), "images: expected a sequence"),
        (lambda live: LiveSegmenter([IMAGE], "jcas"), "hybrid and dino"),
        (lambda live: LiveSegmenter([IMAGE]).predict(0), "nothing is drawn"),
        (lambda live: live.learn(3, MASK), "there are 3 images"),
        (lambda live: live.learn(0, MASK.T), r"shape \(40, 32\)"),
        (lambda live: live.learn(0, MASK / 2), "expected integers"),
        (lambda live: live.learn(0, np.arange(MASK.size).reshape(MASK.shape)), "limit of 255 classes"),
        (lambda live: live.learn(1, MASK), r"images\[1\]: expected H×W×3"),
        (lambda live: live.predict(2), r"images\[2\]: some values are infinite"),
        (lambda live: live.predict(0, np.s_[::2, :]), "region"),
    ],
)
def test_invalid_input_raises_and_preserves_state(invalid_call, message):
    live = make_annotated_segmenter([IMAGE, np.dstack([IMAGE, IMAGE]), IMAGE + np.inf], make_scribbles(MASK))
    with pytest.raises(InputError, match=message):
        invalid_call(live)
    assert (live.predict(0) == MASK + 1).mean() > 0.9


def test_rgb_image_can_be_annotated_after_greyscale_images():
    images = [IMAGE[..., 0]] * 6
    images[1] = OTHER_IMAGE[..., [0, 0, 0]]
    live = make_annotated_segmenter(images, make_scribbles(MASK))
    live.learn(1, make_scribbles(OTHER_MASK))
    assert (live.predict(1) == OTHER_MASK + 1).mean() > 0.8
