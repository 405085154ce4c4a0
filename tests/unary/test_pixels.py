"""Tests of the pixel classifier, alone and in an ensemble with the booster."""

from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from statistics import median

import pytest
import torch
from skimage import data as skimage_data

from jcas_torch import UNLABELLED, Segmenter
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.geometry import Window
from jcas_torch.metrics import compute_iou, confusion
from jcas_torch.model_selection.calibration import estimate_class_priors
from jcas_torch.unary.ensemble import EnsembleUnary, LogitBlender, ValidationSample
from jcas_torch.unary.pixel import classifier as pixel_classifier
from jcas_torch.unary.pixel.classifier import PixelClassifier, PixelSample, subsample_grid
from jcas_torch.unary.pixel.inputs import compress_responses, interpolate_grid
from jcas_torch.unary.pixel.network import (
    HIDDEN_UNITS,
    apply_adamw_step,
    compute_gradients,
    compute_pixel_logits,
    compute_pixel_logits_torch,
)
from tests.scenes import make_examples, make_labelled_images, make_scene
from tests.unary.toy import MeanColourUnary

FAST_UNARY_SETTINGS = {"pixels": {"steps": 200}, "booster": {"rounds": 64, "samples": 2000}}


def compute_class_ious(predict, data, num_classes):
    return compute_iou(sum(confusion(mask, predict(image), num_classes) for image, mask in data))


def fit_classifier(data, num_classes, generator, steps=None):
    classifier = PixelClassifier(steps)
    classifier.fit(make_examples(data, num_classes), generator)
    return classifier


@pytest.fixture(scope="module")
def classifier():
    return fit_classifier(make_labelled_images(range(3)), 4, torch.Generator().manual_seed(0), steps=40)


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (70, 301)])
@pytest.mark.parametrize("implementation", [compute_pixel_logits, compute_pixel_logits_torch])
def test_dense_inference_matches_per_pixel_forward_pass(
    classifier, size, implementation, generator, monkeypatch
):
    monkeypatch.setattr(pixel_classifier, "compute_pixel_logits", implementation)
    features = ImageFeatures(torch.rand(3, *size, generator=generator))
    inputs, coordinates = classifier.scale(features), torch.ones(size).nonzero()
    context_features = interpolate_grid(classifier.compute_context_features(inputs.coarse_grid), coordinates)
    expected = classifier.second(torch.cat([inputs.gather_pixels(coordinates), context_features], 1))
    torch.testing.assert_close(classifier(features).flatten(1).T, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("widths", [(5, HIDDEN_UNITS, 3), (70, HIDDEN_UNITS, HIDDEN_UNITS, 2)])
def test_gradients_match_autograd(widths, generator):
    layers = [
        (torch.randn(a + 1, b, generator=generator) / a**0.5).requires_grad_() for a, b in pairwise(widths)
    ]
    rows = hidden = torch.randn(21, widths[0], generator=generator)
    labels, gradients = torch.arange(21) % widths[-1], list(map(torch.empty_like, layers))
    for layer in layers:
        logits = hidden @ layer[:-1] + layer[-1]
        hidden = logits.relu()

    def to_layer_matrices(tensors):
        first, *middle, last = (tensor.detach().numpy() for tensor in tensors)
        return first, *(middle or [first[:0]]), last

    compute_gradients(to_layer_matrices(layers), rows.numpy(), labels.numpy(), to_layer_matrices(gradients))
    expected = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, labels), layers)
    torch.testing.assert_close(gradients, expected)


def test_optimizer_steps_match_torch_adamw(generator):
    expected = torch.randn(37, generator=generator)
    actual, moments = expected.clone(), torch.zeros(2, 37)
    optimizer = torch.optim.AdamW([expected], lr=0.02, betas=(0.9, 0.99), weight_decay=0.3, foreach=False)
    for step in range(1, 6):
        expected.grad = torch.randn(37, generator=generator)
        apply_adamw_step(actual.numpy(), expected.grad.numpy(), moments.numpy(), step, 0.02, 0.3)
        optimizer.step()
    torch.testing.assert_close(actual, expected)


def test_response_compression_matches_log1p_formula(device, generator):
    maps = torch.randn(3, 5, 31, generator=generator) * torch.logspace(-3, 4, 31)
    centres, knees, gains = parameters = torch.rand(3, 3, 1, 1, generator=generator)
    expected = (gains * ((maps - centres).abs() / knees).log1p()).copysign(maps - centres)
    torch.testing.assert_close(
        compress_responses(maps.clone().to(device), *parameters.flatten(1).to(device)).cpu(), expected
    )
    torch.testing.assert_close(compress_responses(maps.clone(), *parameters.flatten(1)), expected)


def test_window_labels_agree_with_whole_image(classifier):
    features = ImageFeatures(torch.from_numpy(make_scene(5, size=(200, 300))[0]).permute(2, 0, 1) / 255)
    window = Window.from_corner((61, 103), (90, 95))
    is_equal = classifier(features.crop_window(window)).argmax(0) == classifier(features)[window].argmax(0)
    assert is_equal.float().mean() > 0.995


def test_resumed_partial_fit_does_not_accumulate_prior_offsets(classifier, generator):
    image, mask = make_labelled_images([0])[0]
    model, coordinates = deepcopy(classifier), torch.ones(mask.shape).nonzero()
    inputs = model.scale(ImageFeatures(image))
    sample = PixelSample(
        source=inputs.coarse_grid,
        coordinates=coordinates,
        rows=inputs.gather_pixels(coordinates),
        labels=torch.tensor([3, 7, 300])[mask.flatten().long()],
        prior_rows=subsample_grid(inputs.coarse_grid, 100),
        prior_cell_count=100,
    )
    biases = []
    for step in range(8):
        model.partial_fit([sample], model.compute_context_features, generator, resume=step > 0)
        biases.append(model.second.last[-1].clone())
    assert (model(ImageFeatures(image)).argmax(0) == mask).float().mean() > 0.95
    torch.testing.assert_close(biases[-1], biases[0], atol=1, rtol=0)


def test_class_without_labels_is_never_predicted(classifier, generator):
    assert classifier(ImageFeatures(torch.rand(3, 40, 40, generator=generator))).argmax(0).max() < 3


def test_outlier_intensities_remain_separable(generator):
    def make_spot_image():
        mask = torch.zeros(96, 96).long()
        for label, (y, x) in enumerate(torch.randint(4, 40, (2, 2), generator=generator).tolist(), 1):
            mask[y : y + 3, x + 48 * (label - 1) :][:, :3] = label
        return torch.tensor([0.5, 5, 12])[mask] + 0.15 * torch.randn(1, 96, 96, generator=generator), mask

    classifier = fit_classifier([make_spot_image() for _ in range(6)], 3, generator, steps=300)
    class_ious = compute_class_ious(
        lambda image: classifier(ImageFeatures(image)).argmax(0), [make_spot_image() for _ in range(16)], 3
    )
    assert class_ious.min() > 80


def test_prior_estimation_corrects_area_of_oversampled_rare_class(generator, monkeypatch):
    true_mask = (torch.arange(240)[:, None] < 24).long().expand(240, 240)
    image = 0.5 + 0.025 * true_mask + 0.15 * torch.randn(1, 240, 240, generator=generator)
    scribbles = true_mask.clone()
    scribbles[~torch.isin(torch.arange(240), torch.tensor([6, 18, 80, 200]))] = UNLABELLED

    def compute_area_ratio(seed):
        classifier = fit_classifier([(image, scribbles)], 2, torch.Generator().manual_seed(seed))
        return classifier(ImageFeatures(image)).argmax(0).sum() / true_mask.sum()

    # The contrast is a sixth of the noise, so the ratio of a single seed ranges from 0.2 to 1.8.
    corrected_ratio = median(map(compute_area_ratio, range(7)))
    monkeypatch.setattr(pixel_classifier, "estimate_class_priors", lambda logits: torch.ones(2))
    assert 0.7 < corrected_ratio < median(map(compute_area_ratio, range(7))) - 0.05


def test_textures_are_classified_after_swapping_positions():
    def make_texture_image(index, mask):
        window = Window.from_corner((index // 4 * 96, index % 4 * 96), (96, 96))
        bricks, gravel = (
            torch.tensor(load_texture()[window]) / 255
            for load_texture in (skimage_data.brick, skimage_data.gravel)
        )
        return torch.where(mask > 0, gravel, bricks)[None], mask

    lower_half_mask = (torch.arange(96)[:, None] >= 48).long().expand(96, 96)
    model = Segmenter.preset(unary=FAST_UNARY_SETTINGS).fit(
        [make_texture_image(index, lower_half_mask) for index in range(3)]
    )
    assert (
        compute_class_ious(
            lambda image: model(image[None])[0],
            [make_texture_image(index, 1 - lower_half_mask) for index in (6, 9)],
            2,
        ).min()
        > 80
    )


def test_em_estimates_class_priors_of_mixture(generator):
    class_priors, means = torch.tensor([0.8, 0.15, 0.05]), torch.tensor([0.0, 3, 6])
    values = means[class_priors.multinomial(20_000, True, generator=generator)] + torch.randn(
        20_000, generator=generator
    )
    estimated_priors = estimate_class_priors(-(values[:, None] - means).square() / 2)
    torch.testing.assert_close(estimated_priors, class_priors, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("pixel_signal", "rotation_sign", "image_count", "sparse", "weight_range"),
    [
        (1.0, 1, 3, False, (0.4, 1)),
        (1.0, -1, 3, False, (0, 0)),
        (1.0, -1, 30, False, (0.4, 1)),
        (0.0, -1, 3, False, (0.1, 1)),
        (0.0, 1, 3, True, (0.1, 0.5)),
    ],
    ids=["context", "layout in few images", "layout in many images", "layout only", "scribbles"],
)
def test_booster_weight_follows_validation_accuracy(
    pixel_signal, rotation_sign, image_count, sparse, weight_range, generator
):
    def make_validation_sample():
        labels = torch.arange(2000) % 2
        one_hot = torch.eye(2)[:, labels]
        pixel_logits = 1.5 * pixel_signal * one_hot + torch.randn(2, 2000, generator=generator)
        booster_logits = 2.5 * one_hot + 0.7 * torch.randn(2, 2000, generator=generator)
        return ValidationSample(
            pixel_logits,
            pixel_logits,
            booster_logits,
            rotation_sign * booster_logits,
            labels,
            torch.ones(2000),
        )

    blender, test_sample = LogitBlender(), make_validation_sample()
    blender.fit(
        [make_validation_sample() for _ in range(3)],
        torch.tensor([True, True]),
        image_count,
        sparse,
        generator,
    )
    assert weight_range[0] <= blender.weight <= weight_range[1]
    accuracy = (blender(*test_sample[:3]).argmax(0) == test_sample.labels).float().mean()
    assert accuracy > (0.95 if weight_range[1] else 0.8)


@pytest.mark.parametrize(("memory_limit_bytes", "is_cached"), [(2**30, True), (2**10, False)])
def test_ensemble_caches_component_logits_only_within_memory_limit(memory_limit_bytes, is_cached, generator):
    examples = replace(
        make_examples(make_labelled_images(range(2)), 3), memory_limit_bytes=memory_limit_bytes
    )
    out_of_fold = EnsembleUnary(MeanColourUnary(), MeanColourUnary()).fit_with_cross_validation(
        examples, generator
    )
    for example in examples:
        for component in out_of_fold.models[example].components.values():
            assert example.features.has_feature(component) == is_cached


@pytest.mark.parametrize(
    ("overrides", "has_scribbles", "is_reduced"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"booster": {"rounds": 8}}, True, False),
        ({"pixels": None}, True, False),
    ],
)
def test_booster_is_reduced_only_for_scribbles_beside_pixel_classifier(overrides, has_scribbles, is_reduced):
    settings, data = Segmenter.preset(unary=overrides).settings.unary, make_labelled_images(range(3))
    is_erased = has_scribbles & (torch.arange(40) % 20 > 0)
    examples = make_examples([(image, mask.masked_fill(is_erased, UNLABELLED)) for image, mask in data])
    adapted = settings.adapt_to_labels(examples)
    round_count, full_round_count = (
        variant.booster.compute_round_count(3, 3) for variant in (adapted, settings)
    )
    assert (round_count < full_round_count) == (adapted.mirror == 0) == is_reduced
    assert round_count * adapted.booster.shrinkage == full_round_count * settings.booster.shrinkage
