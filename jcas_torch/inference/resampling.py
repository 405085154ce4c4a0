"""Resampling of images, labels and probabilities between the input's resolution and a model's."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.preprocessing.intensity import as_float
from jcas_torch.preprocessing.scaled_image import ScaledImage

VOTE_RADIUS_CELLS = 2
"""The radius, in downsampled pixels, of the neighbourhood that votes on a pixel's label."""

SPATIAL_SIGMA_CELLS = 0.5
"""The standard deviation of the Gaussian spatial weight of the votes, in downsampled pixels."""

COLOUR_DISTANCE_WEIGHT = 1.5
"""The decrease in a vote's log weight, in nats, when its squared colour distance equals the local mean."""

MAX_VOTES_PER_CHUNK = 1 << 22
"""The maximum number of votes in memory at a time."""

SHARPENING_PER_UPSAMPLING, MAX_SHARPENING = 0.13, 0.2
"""The weight of the second difference that is subtracted before upsampling by a factor of 2, and its limit.

They restore the mean curvature at a scale of one pixel, which varies little between kinds of image.
"""


def sharpen_for_upsampling(image: Tensor, size: Sequence[int]) -> Tensor:
    """Amplify the finest detail of a C×H×W `image` along each axis that is shorter than in `size`.

    Larger pixels and interpolation both blur, so a classifier would otherwise take fine textures for smooth.
    """
    for axis, new_length in enumerate(size, 1):
        if new_length > (length := image.shape[axis]):
            image = as_float(image)
            padded = torch.cat([image.narrow(axis, 0, 1), image, image.narrow(axis, -1, 1)], axis)
            weight = min(SHARPENING_PER_UPSAMPLING * (new_length / length - 1), MAX_SHARPENING)
            image = image - weight * padded.diff(2, axis)
    return image


def resize_image(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resize a C×H×W `image` to `size` bicubically. If it already has that size, it is not copied."""
    return image if image.shape[1:] == tuple(size) else resize_maps(as_float(image), size, "bicubic")


def resize_labels(labels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `labels` to `size`, giving each output pixel the class that covers most of it.

    Any class takes precedence over `UNLABELLED`, so thin strokes are preserved.
    """
    if labels.shape == tuple(size):
        return labels
    resized = labels.new_full(size, UNLABELLED)
    max_coverage = torch.zeros(size, device=labels.device)
    for label in labels.unique().tolist():
        if label != UNLABELLED:
            coverage = resize_maps((labels == label).float()[None], size)[0]
            resized.masked_fill_(coverage > max_coverage, label)
            max_coverage = max_coverage.maximum(coverage)
    return resized


def resize_maps(maps: Tensor, size: Sequence[int], mode: str = "bilinear") -> Tensor:
    """Resize L×H×W floating-point `maps` to `size`. If they already have that size, they are not copied."""
    if maps.shape[1:] == tuple(size):
        return maps
    return F.interpolate(maps[None], tuple(size), mode=mode, antialias=True)[0]


def upsample_labels(
    labels: Tensor, features: ImageFeatures, image: ScaledImage, max_chunk_votes: int = MAX_VOTES_PER_CHUNK
) -> Tensor:
    """Apply joint bilateral upsampling to a window's h×w `labels`. The result may extend past the image."""
    factor, (rows, columns) = image.downsampling_factor, labels.shape
    blocks = labels.byte()[..., None].repeat(1, 1, factor**2)
    float_labels = labels[None].float()
    is_boundary = F.max_pool2d(float_labels, 3, 1, 1) != -F.max_pool2d(-float_labels, 3, 1, 1)
    cells_per_chunk = max(1, max_chunk_votes // (factor * (2 * VOTE_RADIUS_CELLS + 1)) ** 2)
    for cells in is_boundary[0].nonzero().split(cells_per_chunk):
        blocks[cells[:, 0], cells[:, 1]] = _vote_labels(cells, labels, features, image).byte()
    return blocks.view(rows, columns, factor, factor).transpose(1, 2).reshape(rows * factor, -1)


def _vote_labels(cells: Tensor, labels: Tensor, features: ImageFeatures, image: ScaledImage) -> Tensor:
    """Return the N×factor² full-resolution labels that the N×2 downsampled coordinates in `cells` cover."""
    factor, device = image.downsampling_factor, cells.device
    neighbour_range = torch.arange(-VOTE_RADIUS_CELLS, VOTE_RADIUS_CELLS + 1, device=device)
    neighbour_offsets = torch.cartesian_prod(neighbour_range, neighbour_range)
    subpixel_range = torch.arange(factor, device=device)
    subpixel_offsets = torch.cartesian_prod(subpixel_range, subpixel_range)
    y, x = _clamp_coordinates(cells[:, None] + neighbour_offsets, labels.shape)
    neighbour_labels, neighbour_colours = labels[y, x].long(), features.values[:, y, x].movedim(0, -1)

    corner = cells.new_tensor(features.window.corner)
    y, x = _clamp_coordinates(
        ((cells + corner) * factor)[:, None] + subpixel_offsets, image.original.shape[1:]
    )
    image_device = image.original.device
    colours = image.scale(as_float(image.original[:, y.to(image_device), x.to(image_device)])).movedim(0, -1)

    colour_distances = torch.cdist(
        colours, neighbour_colours, compute_mode="donot_use_mm_for_euclid_dist"
    ).square_()
    spatial_distances = ((subpixel_offsets[:, None] + 0.5) / factor - 0.5 - neighbour_offsets).square().sum(2)
    weights = (
        -COLOUR_DISTANCE_WEIGHT * colour_distances / (colour_distances.mean((1, 2), keepdim=True) + 1e-9)
        - spatial_distances / (2 * SPATIAL_SIGMA_CELLS**2)
    ).softmax(2)
    # Sum the weights of neighbours with equal labels, so the cost is independent of the class count.
    label_weights = weights @ (neighbour_labels[:, :, None] == neighbour_labels[:, None]).float()
    return neighbour_labels.gather(1, label_weights.max(2).indices)


def _clamp_coordinates(coordinates: Tensor, size: torch.Size) -> tuple[Tensor, Tensor]:
    return coordinates[..., 0].clamp(0, size[0] - 1), coordinates[..., 1].clamp(0, size[1] - 1)
