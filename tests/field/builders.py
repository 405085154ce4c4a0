"""Small energies and images for the field's tests."""

import itertools

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional as F

from jcas_torch.field.solver.energy import CsrMatrix, Energy
from jcas_torch.metrics import confusion, mean_iou


def sample_sparse_values(rng, shape, density=0.6):
    """Sample multiples of 0.25, many of them zero, so that sums are exact and ties are common."""
    return rng.integers(1, 8, shape) / 4 * (rng.random(shape) < density)


def make_random_energy(rng, site_count, label_count, group_count):
    unary = 2 * sample_sparse_values(rng, (label_count, site_count), 0.9)
    is_excluded = rng.random(unary.shape) < 0.15
    is_excluded[rng.integers(label_count, size=site_count), range(site_count)] = False
    edges = np.triu(sample_sparse_values(rng, (site_count, site_count), 0.4), 1)
    knot_offsets = np.cumsum([0, *rng.integers(0, 4, group_count)])
    return Energy(
        np.where(is_excluded, np.inf, unary),
        CsrMatrix.from_matrix(edges + edges.T),
        CsrMatrix.from_matrix(sample_sparse_values(rng, (site_count, group_count))),
        knot_offsets,
        rng.choice([0.25, 1, 2, 3.5, np.inf], knot_offsets[-1]),
        sample_sparse_values(rng, (knot_offsets[-1], label_count)),
    )


def to_dense(matrix, column_count):
    return sparse.csr_array(
        (matrix.values, matrix.columns, matrix.row_offsets), (len(matrix.row_offsets) - 1, column_count)
    ).toarray()


def enumerate_labellings(site_count, label_count):
    return np.array(list(itertools.product(range(label_count), repeat=site_count)), np.uint8)


def make_box_scenes(image_count, seed, size=(48, 64), num_classes=3, noise=1.5):
    """Return (images, logits, masks) of coloured boxes on grey, with spatially correlated logit noise."""
    generator = torch.Generator().manual_seed(seed)
    masks = torch.zeros(image_count, *size, dtype=torch.long)
    for mask in masks:
        label = torch.randint(1, num_classes, (), generator=generator)
        y, x = (torch.randint(length // 2, (), generator=generator) for length in size)
        mask[y : y + size[0] // 2, x : x + size[1] // 2] = label
    palette = torch.tensor([[0.5, 0.5, 0.5], [0.9, 0.2, 0.1], [0.1, 0.3, 0.9], [0.1, 0.8, 0.2]])
    images = palette[masks].permute(0, 3, 1, 2) + 0.03 * torch.randn(
        image_count, 3, *size, generator=generator
    )
    smooth_noise = F.interpolate(
        torch.randn(image_count, num_classes, 12, 16, generator=generator), size, mode="bilinear"
    )
    return (
        images.clamp(0, 1),
        2 * F.one_hot(masks, num_classes).permute(0, 3, 1, 2) + noise * smooth_noise,
        masks,
    )


def compute_miou(masks, labels, num_classes=3):
    return mean_iou(confusion(masks, labels, num_classes))
