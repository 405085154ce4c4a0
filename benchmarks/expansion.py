"""Time alpha-expansion on 480×360 pixels with 11 labels, on one core, compared with gco.

The images are scikit-image's sample photographs. Their logits are a coarse, noisy clustering by colour and
position, whose errors are spatially correlated like a classifier's.
"""

import time
from collections.abc import Callable
from typing import Any

import gco
import numpy as np
import torch
from scipy import sparse
from skimage import data
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.visual_words.codebook import Codebook
from jcas_torch.field.solver.energy import CsrMatrix, Energy
from jcas_torch.field.solver.expansion import minimise_energy

IMAGE_SIZE, LABEL_COUNT, PAIRWISE_WEIGHT = (360, 480), 11, 4.0


def make_scene(photo: np.ndarray, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `photo` resized to `IMAGE_SIZE`, and its synthetic logits."""
    image = F.interpolate(torch.tensor(photo).permute(2, 0, 1)[None] / 255, IMAGE_SIZE, mode="bilinear")
    coarse = F.avg_pool2d(image, 8)[0]
    coordinates = torch.meshgrid(*(torch.linspace(0, 1, size) for size in coarse.shape[1:]), indexing="ij")
    points = torch.cat([coarse, torch.stack(coordinates)]).flatten(1).T
    clusters = Codebook(LABEL_COUNT)
    clusters.fit(points, generator)
    clean_logits = -15 * torch.cdist(clusters.centres, points).view(LABEL_COUNT, *coarse.shape[1:])
    noisy_logits = clean_logits + torch.randn(clean_logits.shape, generator=generator)
    return image[0], F.interpolate(noisy_logits[None], IMAGE_SIZE, mode="bilinear")[0]


def time_call(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Return the minimum CPU time of three calls, which excludes compilation, and `function`'s result."""
    times = []
    for _ in range(3):
        start = time.process_time()
        result = function(*arguments)
        times.append(time.process_time() - start)
    return min(times), result


def compare_solvers(image: Tensor, logits: Tensor) -> list[float]:
    """Return our seconds, gco's seconds and the ratio of our energy to gco's.

    The energy is a contrast-sensitive Potts model on pixels.
    """
    costs = -logits.log_softmax(0).double().numpy()
    squared_differences = [image.diff(dim=axis).square().sum(0).double().numpy() for axis in (1, 2)]
    vertical_weights, horizontal_weights = (
        PAIRWISE_WEIGHT * np.exp(-difference / (2 * difference.mean())) for difference in squared_differences
    )
    pixels = np.arange(costs[0].size).reshape(IMAGE_SIZE)
    edge_endpoints = np.append(pixels[:-1], pixels[:, :-1]), np.append(pixels[1:], pixels[:, 1:])
    edges = sparse.csr_array(
        (np.append(vertical_weights, horizontal_weights), edge_endpoints), (pixels.size, pixels.size)
    )
    empty_groups = (
        CsrMatrix.from_matrix(np.empty((pixels.size, 0))),
        np.zeros(1, int),
        np.empty(0),
        np.empty((0, LABEL_COUNT)),
    )
    energy = Energy(costs.reshape(LABEL_COUNT, -1), CsrMatrix.from_matrix(edges + edges.T), *empty_groups)

    our_seconds, labels = time_call(minimise_energy, energy)
    pixel_costs = costs.transpose(1, 2, 0).copy()
    gco_seconds, gco_labels = time_call(
        gco.cut_grid_graph, pixel_costs, 1 - np.eye(LABEL_COUNT), vertical_weights, horizontal_weights
    )
    return [our_seconds, gco_seconds, energy.compute_value(labels) / energy.compute_value(gco_labels)]


def run_benchmark() -> list[float]:
    """Return the mean results of `compare_solvers` over four images."""
    torch.set_num_threads(1)
    generator = torch.Generator().manual_seed(0)
    photos = (data.astronaut, data.chelsea, data.coffee, data.rocket)
    return np.mean([compare_solvers(*make_scene(photo(), generator)) for photo in photos], 0).tolist()
