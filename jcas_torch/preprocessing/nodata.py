"""Nodata pixels, which an image marks with NaN."""

import torch
from torch import Tensor

PIXELS_PER_CHUNK = 1 << 20
"""The approximate number of pixels that are filled at a time."""


def find_nodata_mask(image: Tensor) -> Tensor | None:
    """Return the H×W mask of pixels where any channel of a C×H×W `image` is NaN, or None if none is."""
    # The maximum is NaN if any value is, and computing it copies nothing.
    if not image.is_floating_point() or not image.amax().isnan():
        return None
    return image.amax(0).isnan()


def fill_nodata(image: Tensor) -> Tensor:
    """Fill the nodata regions of `image` by reflecting the adjacent data. A complete image is not copied.

    Filters then respond to no edge at the nodata boundary, and to no new colour or texture beyond it.
    """
    if (nodata_mask := find_nodata_mask(image)) is None:
        return image
    if nodata_mask.all():
        return torch.zeros_like(image)
    from scipy.ndimage import distance_transform_edt

    cpu_mask, filled_image = nodata_mask.cpu(), image.detach().clone()
    nearest_valid = torch.from_numpy(
        distance_transform_edt(cpu_mask.numpy(), return_distances=False, return_indices=True)
    )
    max_coordinates = torch.tensor(cpu_mask.shape)[:, None] - 1
    rows_per_chunk = max(1, PIXELS_PER_CHUNK // cpu_mask.shape[1])
    for top in range(0, len(cpu_mask), rows_per_chunk):
        coordinates = cpu_mask[top : top + rows_per_chunk].nonzero().T + torch.tensor([[top], [0]])
        pivots = nearest_valid[:, coordinates[0], coordinates[1]]
        reflected = (2 * pivots - coordinates).clamp(min=0).minimum(max_coordinates)
        sources = torch.where(cpu_mask[reflected[0], reflected[1]], pivots, reflected)
        (y, x), (source_y, source_x) = coordinates.to(image.device), sources.to(image.device)
        filled_image[:, y, x] = filled_image[:, source_y, source_x]
    return filled_image
