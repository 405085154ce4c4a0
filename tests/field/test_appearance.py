"""The local appearance term."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from jcas_torch import UNLABELLED, RandomField
from jcas_torch.features.filters import apply_gaussian_blur
from jcas_torch.field.graph import appearance
from jcas_torch.field.settings import FieldSettings


def compute_reference_ratios(lab, labels, margins, num_classes):
    """Compute the L×H×W ratios with whole-image tensor operations."""
    cell_size, (height, width) = appearance.CELL_PIXELS, labels.shape

    def sum_windows(maps):
        sums = F.avg_pool2d(maps, cell_size, ceil_mode=True, divisor_override=1)
        sums = apply_gaussian_blur(sums, appearance.WINDOW_SIGMA_PIXELS / cell_size).double()
        return sums.repeat_interleave(cell_size, 1).repeat_interleave(cell_size, 2)[:, :height, :width]

    colours = apply_gaussian_blur(lab, appearance.DENOISING_SIGMA_PIXELS)
    confidences = (margins / appearance.FULL_CONFIDENCE_NATS).clamp(max=1).square()
    weights = F.one_hot(labels, num_classes).movedim(-1, 0) * confidences
    totals = sum_windows(weights)
    means = torch.stack([sum_windows(weights * channel) / (totals + 1e-9) for channel in colours])
    squared_errors = sum_windows(weights * colours.square().sum(0)) - totals * means.square().sum(0)
    variances = squared_errors.sum(0) / totals.sum(0) + appearance.MIN_VARIANCE
    costs = (colours[:, None] - means).square().sum(0) / (2 * variances)
    presences = totals / (totals + appearance.HALF_PRESENCE_FRACTION * totals.sum(0))
    ratios = presences * (costs.gather(0, labels[None]) - costs)
    return ratios.clamp(-appearance.MAX_LOG_RATIO, appearance.MAX_LOG_RATIO)


@pytest.mark.parametrize(("channel_count", "size"), [(1, (1, 1)), (1, (23, 50)), (3, (41, 18)), (5, (2, 9))])
def test_ratios_match_reference(channel_count, size):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, size, generator=generator)  # The fourth class is absent.
    lab = 30 * torch.rand(channel_count, *size, generator=generator) + 20 * labels
    margins = 8 * torch.rand(size, generator=generator)
    is_fixed = margins > 5
    flat_inputs = (values.flatten().numpy() for values in (labels.byte(), margins, is_fixed))
    ratios = appearance.compute_appearance_ratios(lab, *flat_inputs, 4)
    expected = compute_reference_ratios(lab, labels, margins, 4) * ~is_fixed
    np.testing.assert_allclose(ratios, expected.flatten(1), atol=2e-3)
    assert not ratios[3].any()


def make_bar_scene(label_dilation):
    """Return a bright bar whose logits are 2 pixels too wide, with a mask dilated by `label_dilation`."""
    distances = (torch.arange(48) - 23.5).abs().expand(1, 1, 32, 48)
    logits = torch.where(distances < 6, 2.0, torch.where(distances < 8, 0.2, -2.0))
    masks = (distances[0] < 6 + label_dilation).long()
    logits[..., 0, :] *= -1  # Errors keep the calibrated margins small.
    return 0.2 + 0.6 * (distances < 6), logits, masks


@pytest.mark.parametrize("label_dilation", [0, 2])
def test_boundary_moves_to_image_edge_only_if_masks_agree(label_dilation):
    images, logits, masks = make_bar_scene(label_dilation)
    field = RandomField(2, FieldSettings(appearance=True, top_down=None)).fit(images, logits, masks)
    field.model.full.data[1:] = 0
    assert bool(field.builder.appearance_weight) == (label_dilation == 0)
    assert field(images, logits)[:, 2:].equal(masks[:, 2:])


@pytest.mark.parametrize("is_enabled", [True, False])
def test_scribbles_get_default_weight_if_term_is_enabled(is_enabled):
    images, logits, masks = make_bar_scene(0)
    masks[:, 4:] = UNLABELLED
    field = RandomField(2, FieldSettings(appearance=is_enabled, top_down=None)).fit(images, logits, masks)
    assert field.builder.appearance_weight == is_enabled * appearance.SCRIBBLE_APPEARANCE_WEIGHT
