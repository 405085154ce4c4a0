"""Tests of tiled training and inference, scaled down to tiles of tens of pixels."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jcas_torch import UNLABELLED, InputError, Segmenter
from jcas_torch.geometry import Tiling, Window
from jcas_torch.io.limits import SizeLimits, use_limits
from jcas_torch.unary.stypboost import windows
from jcas_torch.unary.stypboost.classifier import find_boosted_unary
from jcas_torch.unary.stypboost.word_image import WordImage
from tests.cli.commands import assert_success, read_json, read_summary, run_infer_command, run_train_command
from tests.data.builders import save_image
from tests.scenes import make_labelled_images, make_small_segmenter, read_image_array

TRAINING_DATA = make_labelled_images(range(4))


def make_mosaic(rows, columns):
    """Return an image and a mask made of `rows`×`columns` scenes that are not in the training data."""
    scenes = make_labelled_images(range(100, 100 + rows * columns))
    return [
        torch.cat([torch.cat(tensors[row::rows], -1) for row in range(rows)], -2)
        for tensors in zip(*scenes, strict=True)
    ]


def copy_with_tile_size(model, tile_size):
    model = copy.deepcopy(model)
    model.tiling = Tiling(tile_size)
    return model


def compute_agreement(first, second):
    return (first == second).float().mean().item()


@pytest.fixture(scope="module")
def model():
    return make_small_segmenter().fit(TRAINING_DATA)


@given(st.integers(1, 200), st.integers(1, 200), st.integers(8, 64), st.integers(0, 20), st.integers(1, 12))
def test_tile_cores_partition_image_and_windows_align_to_period(height, width, side, margin, period):
    coverage_counts = torch.zeros(height, width)
    for core, window in Tiling(side).make_tiles((height, width), margin, period):
        coverage_counts[core] += 1
        assert coverage_counts[window].shape == window.size
        padded_core = core.add_margin(margin, coverage_counts.shape)
        assert coverage_counts[window][padded_core.make_relative_to(window)].shape == padded_core.size
        assert all(start % period == 0 for start in (*core.corner, *window.corner))
        assert all(
            (window_size - image_size) % period == 0
            for window_size, image_size in zip(window.size, coverage_counts.shape, strict=True)
        )
    assert (coverage_counts == 1).all()


def test_window_scores_match_whole_map_scores(model):
    words = model.extract_features(make_mosaic(3, 3)[0])["words"].words
    booster = find_boosted_unary(model.unary).models[0]
    expected = booster.calibration(booster([WordImage(words, words[0])])[0].blend_scores())
    for corner, size in ((0, 0), (5, 7)), ((20, 31), (1, 1)), ((40, 3), (8, 57)), ((0, 0), (48, 60)):
        cell_window = Window.from_corner(corner, size)
        actual = windows.WindowScorer(words, near_box_radius=2, box_group_step=8).compute_logits(
            booster, torch.ones(1), cell_window, None
        )
        torch.testing.assert_close(actual, expected[cell_window], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("preset", "unary"),
    [
        ("hybrid", {"stride": 3}),
        ("hybrid", {"styles": {"counts": [2], "kinds": ["appearance"]}}),
        ("stypboost", {"styles": {"counts": [1, 2], "betas": [0.1]}}),
        ("jcas", {}),
    ],
)
def test_tiled_labels_match_untiled_labels(preset, unary):
    model = make_small_segmenter(preset, unary=unary).fit(TRAINING_DATA)
    image = make_mosaic(6, 5)[0][None, :, :-3, :-1]
    assert compute_agreement(copy_with_tile_size(model, 100)(image), model(image)) > 0.995


def test_named_style_applies_to_every_tile():
    class InvertedMaskDataset(list):
        styles = ["positive", "negative"] * 4

    data = InvertedMaskDataset(
        (image, mask.clamp(max=1) ^ index % 2)
        for index, (image, mask) in enumerate(make_labelled_images(range(8)))
    )
    model, image = make_small_segmenter().fit(data), make_mosaic(3, 3)[0][None]
    positive, negative = (copy_with_tile_size(model, 48)(image, [style]) for style in model.styles)
    assert compute_agreement(positive, negative) < 0.3
    assert compute_agreement(positive, model(image, model.styles[:1])) > 0.995


@pytest.mark.usefixtures("untrained_backbones")
@use_limits(SizeLimits(max_scene_pixels=1))
def test_backbone_processes_mosaic_at_training_scale():
    model = make_small_segmenter("dino", unary={"backbone": {"name": "test_vit", "patches": 48}}).fit(
        TRAINING_DATA
    )
    image, mask = make_mosaic(4, 3)
    assert model.extract_features(image)["patches"].words.numel() > 8 * 48
    labels = copy_with_tile_size(model, 48)(image[None])
    assert compute_agreement(labels, model(image[None])) > 0.995
    assert compute_agreement(labels, mask) > 0.85


def test_tiled_probabilities_match_untiled_probabilities(model):
    image = make_mosaic(3, 4)[0][None]
    assert (
        copy_with_tile_size(model, 48).probabilities(image) - model.probabilities(image)
    ).abs().mean() < 1e-3


def test_input_validation_uses_whole_image(model, generator):
    image, model = make_mosaic(2, 10)[0], copy_with_tile_size(model, 48)
    image[..., :240] = model.scale.low[0] + 0.002 * torch.rand(3, 64, 240, generator=generator)
    assert model(image[None]).shape == (1, 64, 400)
    image[0, -1, -1] = torch.inf
    with pytest.raises(InputError, match="infinite"):
        model(image[None])


@pytest.mark.parametrize("preset", ["hybrid", "jcas"])
def test_large_single_scene_images_are_downscaled(preset, tmp_path):
    def upscale_maps(maps):
        return maps.repeat_interleave(3, -1).repeat_interleave(3, -2)[..., :-1, :-2]

    make_small_segmenter(preset, tile=32).fit(
        [tuple(map(upscale_maps, pair)) for pair in TRAINING_DATA]
    ).save(tmp_path / "model")
    model, (image, mask) = Segmenter.load(tmp_path / "model"), map(upscale_maps, make_labelled_images([9])[0])
    assert model.shrink == 3
    assert model.tiling.fits_one_tile(model.extract_features(image).size)
    assert compute_agreement(model(image[None])[0], mask) > 0.85
    assert model.probabilities(image[None]).shape == (1, 3, *mask.shape)


@use_limits(SizeLimits(max_scene_pixels=1))
def test_crops_keep_coordinates_and_unlabelled_crops_are_skipped(generator):
    image, mask = torch.rand(1, 128, 192, generator=generator), torch.zeros(128, 192).long()
    mask[48:], mask[:, 160:] = 1, UNLABELLED
    model = make_small_segmenter(
        tile=32, shrink=1, unary={"booster": {"features": 128}, "styles": {"counts": [1]}}
    ).fit([(image, mask)])
    assert len(model.build_examples([(image, mask)])) == 4 * 5
    assert compute_agreement(model(image.flip(1, 2)[None])[0, :, :160], mask[:, :160]) > 0.9


def test_cli_trains_on_single_mosaic_and_segments_it(tmp_path):
    image, mask = make_mosaic(4, 4)
    save_image((255 * image).round().byte().permute(1, 2, 0).numpy(), tmp_path / "data/images/map.png")
    save_image(mask.byte().numpy(), tmp_path / "data/masks/map.png")
    assert_success(run_train_command(tmp_path / "data", tmp_path / "run", "model.tile=64", "model.shrink=1"))
    assert read_json(tmp_path / "run/metrics.json")["cross_validation"]["full"]["accuracy"] > 85
    assert_success(
        run_infer_command(tmp_path / "run", tmp_path / "data/images", tmp_path / "out", "overlays=true")
    )
    labels = read_image_array(tmp_path / "out/masks/map.png")
    assert (labels == mask.numpy()).mean() > 0.9
    # The colour key is below the image.
    assert read_image_array(tmp_path / "out/overlays/map.png")[: len(mask)].shape == (*mask.shape, 3)
    rows = read_summary(tmp_path / "out")
    assert sorted(int(row["pixels"]) for row in rows) == sorted(np.bincount(labels.ravel()))
    assert all(0.5 < float(row["confidence"]) <= 1 for row in rows)
