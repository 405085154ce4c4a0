"""Novelty scores of in-distribution and out-of-distribution images."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from jcas_torch import FolderDataset, Segmenter
from jcas_torch.io.image import read_image
from tests.scenes import make_labelled_images, make_small_segmenter

TRAINING_PAIRS = make_labelled_images(range(5))
IN_DISTRIBUTION_IMAGES = torch.stack([image for image, _ in make_labelled_images(range(20, 30))])

NOVEL_IMAGES = {
    "white": torch.ones_like(IN_DISTRIBUTION_IMAGES[0]),
    "dim": IN_DISTRIBUTION_IMAGES[0] / 3,
    "other stain": IN_DISTRIBUTION_IMAGES[0] * torch.tensor([1, 0.3, 1])[:, None, None],
    "out of focus": F.avg_pool2d(IN_DISTRIBUTION_IMAGES[0], 7, 1, 3, count_include_pad=False),
    "noise": torch.rand(IN_DISTRIBUTION_IMAGES[0].shape, generator=torch.Generator().manual_seed(0)),
}


def fit_novelty_detector(data, **changes):
    """Return a model in which only the preprocessing and the novelty detector are fitted to `data`."""
    model = make_small_segmenter(**changes)
    model.novelty.fit(model.prepare_training_examples(data), torch.Generator().manual_seed(0))
    return model


@pytest.fixture(scope="module")
def model():
    return fit_novelty_detector(TRAINING_PAIRS)


@pytest.mark.parametrize("name", NOVEL_IMAGES)
def test_out_of_distribution_image_exceeds_threshold_unless_its_tone_is_corrected(model, name):
    image = NOVEL_IMAGES[name][None]
    assert fit_novelty_detector(TRAINING_PAIRS, relative=False).novelties(image)[0] > 1
    assert (model.novelties(image)[0] > 1) == (name not in ("dim", "other stain"))


@pytest.mark.parametrize("training_count", [1, 2, 5])
def test_held_out_images_are_below_threshold_for_small_training_sets(training_count):
    assert max(fit_novelty_detector(TRAINING_PAIRS[:training_count]).novelties(IN_DISTRIBUTION_IMAGES)) < 1


def test_duplicate_training_images_do_not_change_scores():
    original_scores, duplicated_scores = (
        fit_novelty_detector(make_labelled_images([0, 2]) * copy_count).novelties(IN_DISTRIBUTION_IMAGES)
        for copy_count in (1, 3)
    )
    assert duplicated_scores == pytest.approx(original_scores, rel=0.01)


def test_training_outlier_does_not_raise_limit(generator):
    """The images are independent grey noise, so they are not grouped as near-duplicates."""

    def make_grey_image(level):
        return level + 0.03 * torch.randn(1, 32, 40, generator=generator)

    model = fit_novelty_detector(
        [(make_grey_image(level), TRAINING_PAIRS[0][1]) for level in (0.1, 0.1, 0.1, 0.1, 0.9)]
    )
    assert model.novelties(make_grey_image(0.1)[None])[0] < 1 < model.novelties(make_grey_image(0.5)[None])[0]


def test_mosaic_of_in_distribution_images_is_below_threshold():
    model = make_small_segmenter(tile=48)
    model.novelty.fit(model.prepare_training_examples(TRAINING_PAIRS), torch.Generator().manual_seed(0))
    mosaic = torch.cat([torch.cat(list(row), 2) for row in IN_DISTRIBUTION_IMAGES[:9].split(3)], 1)
    assert model.novelties(mosaic[None])[0] < 1


def test_format_1_model_returns_no_novelty_score():
    assert Segmenter.load(Path(__file__).parents[1] / "formats/1-hybrid.safetensors").novelties(
        IN_DISTRIBUTION_IMAGES[:1]
    ) == [None]


def test_cloudy_scene_from_another_season_exceeds_threshold(shared_data):
    data = FolderDataset(shared_data / "landsat", unlabelled=[0])
    model, later_scene = fit_novelty_detector(data), read_image(shared_data / "landsat/later/scene.gtif")
    assert model.novelties(data[0][0][None])[0] < 1 < model.novelties(later_scene[None])[0]


def test_road_and_white_images_exceed_threshold_of_nuclei_model(shared_data):
    nuclei = FolderDataset(shared_data / "dsb2018", "train")
    model, road = fit_novelty_detector(nuclei[:5]), FolderDataset(shared_data / "cracks", "test")[0][0]
    assert min(model.novelties(torch.stack([road, torch.ones_like(road)]))) > 1
