import pytest
import torch

from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.interest_points import DENSE_POINT_COUNT, detect_dense_points, detect_sparse_points
from tests.features.noise import make_noise


@pytest.mark.parametrize("detect", [detect_sparse_points, detect_dense_points])
@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 2, 50), (4, 50, 3), (3, 70, 90)])
def test_points_are_in_bounds_and_descriptors_have_unit_norm(detect, shape):
    points, descriptors = detect(ImageFeatures(make_noise(*shape)))
    assert points.dtype == torch.int64
    assert points.shape == (len(descriptors), 2)
    assert descriptors.shape[1] == 128
    assert ((points >= 0) & (points < torch.tensor(shape[1:]))).all()
    torch.testing.assert_close(descriptors.norm(dim=1), torch.ones(len(points)), atol=1e-3, rtol=0)


def test_blank_image_has_no_sparse_points():
    points, descriptors = detect_sparse_points(ImageFeatures(torch.full((3, 64, 64), 0.4)))
    assert (points.shape, descriptors.shape) == ((0, 2), (0, 128))


def test_sparse_detector_locates_blob():
    y, x = torch.meshgrid(torch.arange(64), torch.arange(96), indexing="ij")
    points, _ = detect_sparse_points(ImageFeatures(torch.exp(-((y - 20) ** 2 + (x - 61) ** 2) / 30)[None]))
    assert points.unique(dim=0).tolist() == [[20, 61]]


@pytest.mark.parametrize("size", [(40, 60), (360, 480), (900, 70), (1, 50_000)])
def test_dense_point_count_is_independent_of_image_size(size):
    points, _ = detect_dense_points(ImageFeatures(make_noise(1, *size)))
    assert len(points.unique(dim=0)) == pytest.approx(DENSE_POINT_COUNT, rel=0.1)


def test_dense_descriptors_are_aligned_with_their_points():
    image = torch.zeros(1, 200, 300)
    image[:, 40:44, 220:224] = 1
    points, descriptors = detect_dense_points(ImageFeatures(image))
    is_affected = (descriptors - descriptors[-1]).norm(dim=1) > 0.1
    torch.testing.assert_close(
        points[is_affected].float().mean(0), torch.tensor([42.0, 222.0]), atol=4, rtol=0
    )
