import pytest
import torch
from skimage import data, segmentation
from torch.nn import functional as F

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.color import to_lab
from jcas_torch.features.superpixels.quickshift import segment_quickshift
from jcas_torch.features.superpixels.slic import SLIC_COMPACTNESS, SLIC_ITERATIONS, Slic, segment_slic
from tests.features.noise import make_noise


def run_slic(image, size):
    return segment_slic(to_lab(image), size)


def run_quickshift(image):
    return ImageFeatures(image).get_feature(segment_quickshift)


SUPERPIXEL_METHODS = {
    "slic": lambda image: ImageFeatures(image).get_feature(Slic(8)),
    "quickshift": run_quickshift,
}
parametrize_methods = pytest.mark.parametrize("method", SUPERPIXEL_METHODS.values(), ids=SUPERPIXEL_METHODS)


@parametrize_methods
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 1, 30), (2, 9, 2), (3, 41, 35), (5, 24, 24)])
def test_ids_are_consecutive(method, shape):
    ids = method(make_noise(*shape))
    assert ids.shape == shape[1:]
    assert ids.dtype == torch.int32
    assert ids.unique().tolist() == list(range(ids.max() + 1))


@parametrize_methods
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_superpixel_boundaries_align_with_edge(method, channel_count):
    y, x = torch.meshgrid(torch.arange(61), torch.arange(70), indexing="ij")
    disc = (y - 28) ** 2 + (x - 37) ** 2 < 19**2
    ids = method(0.2 + 0.5 * disc + 0.03 * make_noise(channel_count, 61, 70)).flatten()
    is_inside = torch.bincount(ids, disc.flatten().float()) > torch.bincount(ids) / 2
    assert ids.max() < 120
    assert (is_inside[ids] == disc.flatten()).float().mean() > 0.99


@pytest.mark.usefixtures("three_threads")
@pytest.mark.parametrize("channel_count", [1, 3])
def test_quickshift_matches_scikit_image(channel_count):
    image = (
        torch.from_numpy(data.astronaut()[100:160, 150:290, :channel_count] / 255).float().permute(2, 0, 1)
    )
    image[:, :25, :30] = 0.5  # Only the tie-breaking noise splits a flat region.
    options = {"ratio": 0.5, "kernel_size": 2, "max_dist": 8, "convert2lab": False, "channel_axis": 0}
    ids = run_quickshift(image).numpy()
    expected = segmentation.quickshift(to_lab(image).double().numpy(), **options)
    assert ids.max() == expected.max() > 20
    assert (ids == expected).mean() > 0.99


def run_reference_slic(colours, size):
    """Run k-means over the nine nearest centres, for complete cells in which every pixel is sampled."""
    kernel = torch.tensor([1.0, 2, 1]) / 4
    blurred = F.conv2d(F.pad(colours[:, None], [1] * 4, mode="replicate"), kernel.outer(kernel)[None, None])
    coordinates = torch.cartesian_prod(*map(torch.arange, colours.shape[1:]))
    points = torch.cat([blurred.flatten(1).T, coordinates * SLIC_COMPACTNESS / size], 1).double()
    cells, ids = (coordinates // size).unique(dim=0, return_inverse=True)
    is_out_of_range = (coordinates[:, None] // size - cells).abs().amax(2) > 1
    for _ in range(SLIC_ITERATIONS + 1):
        centres = torch.stack([points[ids == cell_index].mean(0) for cell_index in range(len(cells))])
        ids = torch.cdist(points, centres).masked_fill(is_out_of_range, torch.inf).argmin(1)
    return ids.view(colours.shape[1:])


@pytest.mark.parametrize(("channel_count", "size"), [(1, 4), (3, 5), (4, 7)])
def test_slic_matches_reference_k_means(channel_count, size):
    image = make_noise(channel_count, 4 * size, 5 * size)
    assert torch.equal(run_slic(image, size).long(), run_reference_slic(to_lab(image), size))


def test_slic_returns_regular_grid_for_blank_image():
    cells = torch.arange(12).view(3, 4)
    assert torch.equal(
        run_slic(torch.ones(3, 21, 28), 7).long(), cells.kron(torch.ones(7, 7, dtype=torch.long))
    )


def test_slic_of_size_one_gives_each_pixel_a_unique_id():
    assert run_slic(make_noise(3, 5, 6), 1).flatten().tolist() == list(range(30))


def test_slic_is_unaffected_by_autocast_and_gradients():
    colours = to_lab(make_noise(3, 30, 30))
    expected = segment_slic(colours, 6)
    with torch.autocast("cpu"):
        assert torch.equal(segment_slic(colours.double().requires_grad_(), 6), expected)
