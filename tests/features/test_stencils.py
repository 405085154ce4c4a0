import pytest
import torch
from torch.nn import functional as F

from jcas_torch.features.stencils import compute_doubled_gradients, compute_local_shape

pytestmark = pytest.mark.usefixtures("three_threads")
parametrize_shapes = pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 16), (2, 7, 37), (2, 400, 350)])


def test_local_shape_of_quadric_matches_gradient_and_hessian_eigenvalues():
    hessian, gradient = torch.tensor([[0.7, -0.4], [-0.4, -0.2]]), torch.tensor([0.3, -0.4])
    coordinates = torch.cartesian_prod(*[torch.arange(-1.0, 2)] * 2)
    heights = coordinates @ gradient + (coordinates @ hessian * coordinates).sum(1) / 2
    gradient_magnitude, valley, ridge = compute_local_shape(heights.view(1, 3, 3), 2)[:, 0, 1, 1]
    torch.testing.assert_close(gradient_magnitude, 2 * gradient.norm())
    torch.testing.assert_close(torch.stack([ridge, valley]), 4 * torch.linalg.eigvalsh(hessian))


@parametrize_shapes
def test_doubled_gradients_match_polar_form(shape, generator):
    maps = torch.rand(shape, generator=generator)
    padded = F.pad(maps, [1] * 4, mode="replicate")
    gradients = torch.complex(
        padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    )
    expected = torch.view_as_real(torch.polar(gradients.abs(), 2 * gradients.angle())).movedim(-1, 0)
    torch.testing.assert_close(compute_doubled_gradients(maps), expected)


@parametrize_shapes
@pytest.mark.parametrize("stencil", [compute_doubled_gradients, lambda maps: compute_local_shape(maps, 1.5)])
def test_cpu_kernel_matches_other_devices(stencil, shape, device, generator):
    maps = torch.rand(shape, generator=generator)
    torch.testing.assert_close(stencil(maps), stencil(maps.to(device)).cpu())
