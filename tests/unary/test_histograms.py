import torch

from jcas_torch import UNLABELLED
from jcas_torch.unary.histograms import compute_joint_histogram, count_labels, count_region_labels


def test_joint_histogram_sums_weights_without_uint8_overflow():
    rows, columns = torch.tensor([[2, 2, 0], [255, 255, 1]], dtype=torch.uint8)
    expected = torch.zeros(4, 256)
    expected[2, 255], expected[0, 1] = 3, 4
    assert compute_joint_histogram(rows, columns, (4, 256), torch.tensor([1.0, 2, 4])).equal(expected)


def test_unlabelled_pixels_are_not_counted():
    mask = torch.tensor([[0, UNLABELLED], [1, 1]], dtype=torch.uint8)
    assert count_labels(mask, 3).tolist() == [1, 2, 0]
    assert count_region_labels(torch.tensor([[0, 1], [0, 2]]), mask, 3, 2).tolist() == [
        [1, 1],
        [0, 0],
        [0, 1],
    ]
