import pytest
import torch

from jcas_torch import UNLABELLED
from jcas_torch.features.examples import sample_rows
from jcas_torch.unary.stypboost.memory import compute_sampling_rates, sample_cells
from jcas_torch.unary.stypboost.word_image import WordImage
from jcas_torch.utils.sampling import sample_by_class
from tests.devices import SIMULATED_DEVICE, SimulatedDeviceMode


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_class_counts_are_rounded_up_and_limited_to_class_size(dtype, generator):
    labels = torch.tensor([0, 1, 3, 4, UNLABELLED], dtype=dtype).repeat(20, 1)
    indices = sample_by_class(labels, torch.tensor([2.1, 50, 5, 0]), generator)
    assert labels.flatten()[indices].bincount().tolist() == [3, 20]
    assert (indices.diff() > 0).all()


def test_unlabelled_map_gives_empty_sample(generator):
    assert sample_by_class(torch.full((3, 3), UNLABELLED), torch.ones(2), generator).tolist() == []


@pytest.mark.parametrize(
    ("weights", "expected"),
    [(None, [1 / 3, 1, 1 / 3, 1 / 3]), (torch.tensor([1, 5, 2, 7]), [0.1, 1, 0.2, 0.7])],
)
def test_sampling_frequency_is_proportional_to_weights(weights, expected, generator):
    labels = torch.tensor([0, 1, 0, 0])
    indices = torch.cat([sample_by_class(labels, torch.ones(2), generator, weights) for _ in range(1000)])
    assert (indices.bincount() / 1000).tolist() == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("count", "expected_count"), [(4, 4), (99, 10)])
def test_rows_are_sampled_without_replacement(count, expected_count, generator):
    rows = sample_rows(torch.arange(20).view(10, 2), count, generator)
    assert rows.shape == rows.unique(dim=0).shape == (expected_count, 2)


def test_cell_sampling_synchronizes_only_to_download_labels_and_upload_indices(generator):
    with SimulatedDeviceMode() as device:
        labels = torch.arange(100, device=SIMULATED_DEVICE).view(10, 10).byte() % 2
        image = WordImage(labels[None], labels)
        rates = compute_sampling_rates([image], 2, 20)
        device.sync_counts.clear()
        indices = sample_cells(image, rates, generator)
        assert indices.device == SIMULATED_DEVICE
        assert device.sync_counts == {"cpu": 1, "to": 1}
