"""The guarantee that no weights erase a detected object."""

import numpy as np
import pytest
import torch
from skimage.measure import label as label_components
from torch.nn import functional as F

from jcas_torch import UNLABELLED, RandomField
from jcas_torch.field.graph.protection import (
    compute_min_mean_margins,
    compute_min_object_areas,
    find_protected_pixels,
    label_regions,
)
from jcas_torch.field.settings import FieldSettings
from tests.field.builders import make_box_scenes


def find_reference_regions(labels):
    return label_components(labels, background=-1, connectivity=2)


def iter_protected_regions(labels, margins, min_areas, min_mean_margins, max_margin):
    regions = find_reference_regions(labels)
    for region_id in np.unique(regions):
        region = regions == region_id
        label, region_margins = labels[region][0], margins[region]
        is_confident = region_margins.sum() > max_margin and region_margins.mean() > min_mean_margins[label]
        if region.sum() >= min_areas[label] and is_confident:
            yield region


def test_regions_match_scikit_image():
    rng = np.random.default_rng(0)
    for _ in range(300):
        class_probabilities = rng.dirichlet(np.ones(rng.integers(1, 6)))
        labels = rng.choice(len(class_probabilities), rng.integers(1, 24, 2), p=class_probabilities)
        region_ids, region_labels = label_regions(labels.astype(np.uint8))
        assert (region_ids + 1 == find_reference_regions(labels).ravel()).all()
        assert (region_labels[region_ids] == labels.ravel()).all()


@pytest.mark.parametrize("seed", range(5))
def test_only_confident_halves_of_protected_regions_are_fixed(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=(20, 30), dtype=np.uint8)
    margins, min_areas = rng.uniform(0, 2, labels.shape).astype(np.float32), rng.uniform(0, 12, 4)
    thresholds = min_areas, np.array([0.0, 0, 1, 1]), 5.0
    is_fixed = find_protected_pixels(labels, margins.ravel(), *thresholds).reshape(labels.shape)
    regions = list(iter_protected_regions(labels, margins, *thresholds))
    assert regions
    assert not is_fixed[~np.any(regions, 0)].any()
    for region in regions:
        median_margin = np.quantile(margins[region], 0.5, method="higher")
        assert is_fixed[region & (margins >= median_margin)].all()
        assert not is_fixed[region & (margins < median_margin - 0.15)].any()


@pytest.mark.parametrize("values", [{}, {"sites": "pixels", "cliques": [12]}], ids=["default", "pixels"])
def test_no_weights_remove_more_than_half_of_a_protected_region(values):
    field = RandomField(3, FieldSettings.from_mapping(values)).fit(*make_box_scenes(2, seed=0))
    generator, changed_region_count = torch.Generator().manual_seed(0), 0
    for _ in range(30):
        # Each weight is zero or between 0.001 and 1,000, including the unary term's.
        exponents, keep_draws = torch.rand(2, len(field.model.full), generator=generator)
        field.model.full.data = 10 ** (6 * exponents - 3) * (keep_draws < 0.7)
        field.builder.min_object_areas = 100 * torch.rand(3, generator=generator)
        field.builder.appearance_weight = 10 * torch.rand((), generator=generator)
        coarse_logits = torch.randn(1, 3, 6, 8, generator=generator) * 2 * torch.rand((), generator=generator)
        logits = F.interpolate(coarse_logits, (48, 64), mode="bilinear")
        labels = field(torch.rand(1, 3, 48, 64, generator=generator), logits)[0].numpy()
        best_labels = logits[0].argmax(0).numpy()
        margins = (-logits[0].topk(2, 0).values.diff(dim=0)[0] / field.builder.temperature).numpy()
        thresholds = field.builder.min_object_areas.numpy(), [1, 0, 0], field.settings.margin
        for region in iter_protected_regions(best_labels, margins, *thresholds):
            retained_fraction = (labels == best_labels)[region].mean()
            assert retained_fraction >= 0.5
            changed_region_count += retained_fraction < 1
    assert changed_region_count > 30


def make_faint_defect_scene():
    """Return a uniform image whose logits find a labelled defect and a speck, both with a small margin."""
    masks = torch.zeros(1, 48, 64, dtype=torch.long)
    masks[:, 10:30, 10:30] = 1
    logits = torch.where(masks == 1, 0.2, -2.0)[:, None]
    logits[..., 40:42, 50:52] = 0.2
    return torch.full((1, 1, 48, 64), 0.5), logits, masks


def fit_oversmoothing_field(images, logits, masks):
    """Return a fitted field whose pairwise weights relabel every pixel that is not protected."""
    field = RandomField(2).fit(images, logits, masks)
    field.builder.temperature.fill_(1)
    field.model.full.data[1:4] = 100
    return field


def test_faint_defect_is_preserved_and_speck_is_removed():
    images, logits, masks = make_faint_defect_scene()
    field = fit_oversmoothing_field(images, logits, masks)
    assert field(images, logits).equal(masks)

    old_state = field.state_dict()
    del old_state["builder.min_object_areas"], old_state["builder.score_kind"]
    field.load_state_dict(old_state)
    assert not field(images, logits).any(), "a field from before format 4 has no protection"


def test_faint_hole_in_object_is_filled_unless_model_lacks_min_mean_margins():
    images, _, masks = make_faint_defect_scene()
    logits = torch.where(masks == 1, 6.0, -6.0)[:, None]
    logits[..., 15:25, 15:25] = -0.2
    field = fit_oversmoothing_field(images, logits, masks)
    field.builder.min_object_areas.fill_(50)
    assert field(images, logits).equal(masks)

    old_state = field.state_dict()
    del old_state["builder.min_mean_margins"], old_state["builder.appearance_weight"]
    field.load_state_dict(old_state)
    assert not field(images, logits)[:, 15:25, 15:25].any()


def test_only_common_classes_of_dense_masks_have_min_mean_margin():
    mask = torch.zeros(10, 10, dtype=torch.uint8)
    mask[:3], mask[3], mask[4] = 1, 2, UNLABELLED
    scribbles = torch.full((100, 100), UNLABELLED, dtype=torch.uint8)
    scribbles[:2] = 2
    assert compute_min_mean_margins([mask, scribbles], 4).tolist() == [1, 1, 0, 0]
    assert not compute_min_mean_margins([scribbles], 4).any()


def test_min_object_area_ignores_stray_pixels_and_is_capped_by_width():
    mask = torch.zeros(100, 100, dtype=torch.uint8)
    mask[:10, :10] = mask[20:50, :30] = mask[60, 0] = 1
    mask[80:82], mask[90:] = 2, UNLABELLED
    min_areas = compute_min_object_areas([mask], torch.tensor([1.0, 20, 2, 5]))
    assert min_areas[1:].tolist() == [50, 4, 0]


def test_large_objects_in_other_masks_do_not_raise_min_object_area():
    masks = torch.zeros(2, 100, 100, dtype=torch.uint8)
    masks[0, :90], masks[1, :5, :8] = 1, 1
    assert compute_min_object_areas(list(masks), torch.full((2,), 100.0))[1] == 20
