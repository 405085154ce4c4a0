"""End-to-end tests of the boosted unaries, on synthetic scenes that each exercise one component."""

from statistics import median

import pytest
import torch

from jcas_torch import UNLABELLED, Segmenter
from jcas_torch.metrics import compute_iou, confusion
from tests.scenes import make_labelled_images, make_small_segmenter

FAST_UNARY_SETTINGS = {"pixels": {"steps": 100}, "booster": {"rounds": 96, "samples": 2000}}


def compute_class_ious(model, data):
    return compute_iou(
        sum(confusion(mask, model(image[None])[0], len(model.classes)) for image, mask in data)
    )


def add_noise(intensities, generator):
    return (intensities + 0.04 * torch.randn(1, *intensities.shape, generator=generator)).clamp(0, 1)


def test_two_pixel_wide_crack_is_segmented(generator):
    def make_crack_image(row):
        mask = torch.zeros(120, 300).long()
        mask[row : row + 2, 20:280] = 1
        return add_noise(0.6 - 0.3 * mask, generator), mask

    train = [make_crack_image(row) for row in (20, 51, 90)]
    test = [make_crack_image(37), make_crack_image(70)]
    scores = [
        compute_class_ious(Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(train, seed=seed), test)[1]
        for seed in range(3)
    ]
    assert median(scores) > 95
    assert min(scores) > 85


def test_small_high_contrast_defect_is_segmented(generator):
    def make_defect_image(y, x, size):
        mask = torch.zeros(96, 96).long()
        mask[y : y + size, x : x + size] = size > 0
        return add_noise(0.3 + 0.5 * mask, generator), mask

    data = [make_defect_image(10 + 9 * i, 70 - 8 * i, (4, 0, 9, 6)[i % 4]) for i in range(8)]
    model = Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data)
    assert compute_class_ious(model, [make_defect_image(40, 11, 4)])[1] > 60
    assert not model(make_defect_image(0, 0, 0)[0][None]).any()


def test_left_right_classes_disable_mirror_augmentation(generator):
    mask = torch.zeros(32, 48).long()
    mask[8:24, 4:20], mask[8:24, 28:44] = 1, 2
    data = [(add_noise(0.3 + 0.4 * (mask > 0), generator), mask) for _ in range(4)]
    assert compute_class_ious(Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data[:3]), data[3:]).min() > 90


def test_sparse_scribbles_train_accurate_model():
    data = make_labelled_images(range(2))
    for _, mask in data:
        mask[torch.arange(len(mask)) % 8 != 6] = UNLABELLED
    assert (
        compute_class_ious(
            Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data), make_labelled_images([7, 8])
        ).mean()
        > 70
    )


def test_named_style_inverts_intensity_to_class_mapping(generator):
    class TwoStyleDataset(list):
        styles = ["positive", "negative"] * 4

    masks = (torch.rand(9, 4, 4, generator=generator) < 0.5).long().kron(torch.ones(1, 8, 8).long())
    data = TwoStyleDataset(
        (add_noise(0.3 + 0.4 * (mask ^ i % 2), generator), mask) for i, mask in enumerate(masks[:8])
    )
    model = Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data)
    image = add_noise(0.3 + 0.4 * masks[8], generator)
    positive, negative = model(torch.stack([image, image]), ["positive", "negative"])
    assert (positive == masks[8]).float().mean() > 0.9
    assert (negative != masks[8]).float().mean() > 0.9


@pytest.mark.usefixtures("untrained_backbones")
def test_dino_trains_and_checkpoint_excludes_backbone(tmp_path):
    model = make_small_segmenter("dino", unary={"backbone": {"name": "test_vit", "patches": 48}}).fit(
        make_labelled_images(range(4))
    )
    model.save(tmp_path / "model.safetensors")
    image = make_labelled_images([9])[0][0][None]
    assert compute_class_ious(model, make_labelled_images([7, 8])).mean() > 65
    assert torch.equal(Segmenter.load(tmp_path / "model.safetensors")(image), model(image))
    assert not any("blocks." in name for name in model.state_dict())


@pytest.mark.parametrize("labelled_count", [1, 2])
def test_unlabelled_images_do_not_degrade_training(labelled_count):
    data = make_labelled_images(range(4))
    for _, mask in data[labelled_count:]:
        mask.fill_(UNLABELLED)
    assert (
        compute_class_ious(
            Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data), make_labelled_images([7, 8])
        ).mean()
        > 70
    )


def test_training_with_one_class_per_image(generator):
    data = [
        (add_noise(torch.full((24, 24), 0.3 + 0.4 * k), generator), torch.full((24, 24), k))
        for k in (0, 1, 0, 1)
    ]
    assert compute_class_ious(Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(data[:2]), data[2:]).min() > 95
