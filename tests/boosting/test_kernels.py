"""The reference kernels against naive loops, and every other backend against the reference."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from jcas_torch.boosting.kernels import reference
from jcas_torch.boosting.kernels.backend import (
    BIN_COUNT,
    LANE_COUNT,
    WordChannels,
    WordMaps,
    get_backend,
)
from jcas_torch.boosting.rectangle_features import compute_log_thresholds, sample_boxes

HAS_GPU = torch.cuda.is_available()
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="no Triton")
parametrize_backends = pytest.mark.parametrize(
    ("name", "device"),
    [
        ("numba", "cpu"),
        pytest.param("triton", "cuda" if HAS_GPU else "cpu", marks=needs_triton),
        pytest.param("torch", "cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU")),
    ],
)


def make_word_maps(generator, device="cpu", shapes=((7, 11), (1, 1), (13, 5))):
    maps = [torch.randint(250, 256, (2, *shape), generator=generator).byte().to(device) for shape in shapes]
    members = torch.randint(2, (2 * LANE_COUNT, 256), generator=generator).byte()
    return WordMaps.from_maps(maps), WordChannels(
        (torch.arange(2 * LANE_COUNT) // LANE_COUNT).to(device), members.to(device)
    )


def count_box_naively(maps, channels, cell, channel, box):
    image_index = maps.image_indices[cell]
    cell_offset, _, width = maps.layout[image_index].tolist()
    y, x = divmod(cell - cell_offset, width)
    top, left, bottom, right = (max(0, edge) for edge in (box + torch.tensor([y, x, y, x])).tolist())
    words = maps.split_by_image(maps.words)[image_index][channels.kind[channel], top:bottom, left:right]
    return channels.members[channel][words.long()].sum()


def make_bin_arguments(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    maps, channels = make_word_maps(generator, device)
    cells = torch.cat([torch.arange(80, 143, 2), torch.tensor([0, 0, 5, 76, 77]), torch.arange(78, 120)])
    banks = torch.arange(2 * LANE_COUNT).flip(0).view(2, LANE_COUNT)
    boxes = sample_boxes((3, 2), 20, generator)
    thresholds = compute_log_thresholds((boxes[..., 2:] - boxes[..., :2]).prod(-1))
    return maps, channels, *(tensor.to(device) for tensor in (cells, banks, boxes, thresholds))


def make_vote_arguments(seed, device="cpu", learner_count=40):
    generator = torch.Generator().manual_seed(seed)
    maps, channels = make_word_maps(generator, device)
    channel = torch.randint(2 * LANE_COUNT, (learner_count, 1), generator=generator)
    features = torch.cat([channel, sample_boxes((learner_count,), 20, generator)], 1)
    thresholds = torch.randint(4, (learner_count,), generator=generator).float()
    thresholds[0] = -torch.inf
    votes = torch.randn(learner_count, 3, generator=generator)
    gates = torch.rand(3, learner_count, generator=generator)
    learner_arguments = features, thresholds, votes * (votes > -0.5), gates * (gates > 0.2)
    return (
        torch.ones(3, len(maps.image_indices), device=device),
        maps,
        channels,
        *(t.to(device) for t in learner_arguments),
    )


def make_histogram_arguments(value_count, device="cpu"):
    generator = torch.Generator().manual_seed(value_count)
    bins = torch.randint(BIN_COUNT, (2, 600, LANE_COUNT), generator=generator).byte()
    values, group_bounds = torch.randn(value_count, 600, generator=generator), torch.tensor([0, 70, 70, 600])
    return bins.to(device), values.to(device), group_bounds.to(device)


def test_reference_bins_match_naive_counts():
    maps, channels, cells, banks, boxes, thresholds = arguments = make_bin_arguments(0)
    bins = reference.compute_bins(*arguments)
    assert bins.max() > 5
    for box, bank, sample in torch.cartesian_prod(*map(torch.arange, bins.shape[:3])).tolist():
        lane = sample % LANE_COUNT
        box_count = count_box_naively(
            maps, channels, cells[sample].item(), banks[bank, lane], boxes[box, bank]
        )
        assert bins[box, bank, sample, lane] == (box_count > thresholds[box, bank]).sum()


def test_reference_votes_match_naive_counts():
    scores, maps, channels, features, thresholds, votes, gates = arguments = make_vote_arguments(
        0, learner_count=6
    )
    reference.add_votes(*arguments)
    for cell, image_index in enumerate(maps.image_indices):
        counts = torch.stack([count_box_naively(maps, channels, cell, row[0], row[1:]) for row in features])
        torch.testing.assert_close(scores[:, cell], 1 + ((counts > thresholds) * gates[image_index]) @ votes)


def test_reference_histograms_match_naive_sums():
    bins, values, group_bounds = make_histogram_arguments(3)
    expected = torch.zeros(3, 2 * LANE_COUNT, BIN_COUNT, 3)
    for sample, sample_bins in enumerate(bins.transpose(0, 1).flatten(1).long()):
        expected[(group_bounds[1:] <= sample).sum(), torch.arange(2 * LANE_COUNT), sample_bins] += values[
            :, sample
        ]
    torch.testing.assert_close(
        reference.compute_histograms(bins, values, group_bounds), expected.transpose(1, 3)
    )


@parametrize_backends
@pytest.mark.parametrize("seed", range(3))
def test_bins_match_the_reference(name, device, seed):
    kernels = get_backend(torch.device(device), name)
    limits = {"max_integral_elements": 3000 * seed} if name == "triton" else {}
    actual = kernels.compute_bins(*make_bin_arguments(seed, device), **limits)
    assert torch.equal(actual.cpu(), reference.compute_bins(*make_bin_arguments(seed)))


@parametrize_backends
@pytest.mark.parametrize("value_count", [2, 16, 42])
def test_histograms_match_the_reference(name, device, value_count):
    actual = get_backend(torch.device(device), name).compute_histograms(
        *make_histogram_arguments(value_count, device)
    )
    torch.testing.assert_close(
        actual.cpu(),
        reference.compute_histograms(*make_histogram_arguments(value_count)),
        rtol=1e-4,
        atol=1e-4,
    )


@parametrize_backends
@pytest.mark.parametrize("seed", range(3))
def test_votes_match_the_reference(name, device, seed):
    kernels = get_backend(torch.device(device), name)
    limits = {"max_integral_elements": 2000} if name == "triton" else {}
    actual, expected = make_vote_arguments(seed, device), make_vote_arguments(seed)
    kernels.add_votes(*actual, **limits)
    reference.add_votes(*expected)
    torch.testing.assert_close(actual[0].cpu(), expected[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [31, 64, 65, 200])
def test_cpu_votes_match_reference_across_step_and_batch_boundaries(generator, width):
    maps, channels = make_word_maps(generator, shapes=((9, width), (3, 2), (5, 33)))
    channel = torch.randint(2 * LANE_COUNT, (300, 1), generator=generator).sort(0).values
    features = torch.cat([channel, sample_boxes((300,), 150, generator)], 1)
    thresholds = torch.randint(20, (300,), generator=generator).float()
    learners = features, thresholds, torch.randn(300, 2, generator=generator), torch.ones(3, 300)
    actual, expected = torch.zeros(2, 2, len(maps.image_indices))
    get_backend(torch.device("cpu")).add_votes(actual, maps, channels, *learners)
    reference.add_votes(expected, maps, channels, *learners)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_long_cpu_sum_preserves_precision():
    bins, values = torch.zeros(1, 500_000, LANE_COUNT).byte(), torch.full((1, 500_000), 0.1)
    actual = get_backend(torch.device("cpu")).compute_histograms(bins, values, torch.tensor([0, 500_000]))
    torch.testing.assert_close(actual[0, 0, 0], torch.full((LANE_COUNT,), 50_000.0), rtol=1e-4, atol=0)


def test_uint16_integral_overflow_preserves_counts():
    maps = WordMaps.from_maps([torch.zeros(1, 300, 300, dtype=torch.uint8)])
    channels = WordChannels(torch.tensor([0]), torch.ones(1, 256, dtype=torch.uint8))
    scores, largest_feature = torch.zeros(1, 300 * 300), torch.tensor([[0, -254, -254, 1, 1]])
    learner_arguments = torch.tensor([255.0**2 - 1]), torch.ones(1, 1), torch.ones(1, 1)
    get_backend(torch.device("cpu")).add_votes(scores, maps, channels, largest_feature, *learner_arguments)
    assert scores.view(300, 300)[254:, 254:].all()
    assert scores.sum() == 46**2


@needs_triton
@pytest.mark.parametrize(("gpu_name", "precision"), [("H100", "tf32x3"), ("T4", "ieee"), ("MI200", "ieee")])
def test_triton_kernels_compile(gpu_name, precision):
    """The Triton interpreter checks only results. Compilation needs no GPU, but needs the interpreter off."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.boosting.compile_kernels", gpu_name]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    kernels = [
        "_compute_integrals_kernel",
        "_compute_bins_kernel",
        "_compute_histograms_kernel",
        "_add_votes_kernel",
    ]
    assert result.stdout.split() == [precision, *kernels], result.stderr


def test_numba_preserves_torch_thread_count():
    script = (
        "import torch; from jcas_torch.boosting.kernels import cpu; "
        "cpu.compute_histograms(torch.zeros(1, 4, 16).byte(), torch.ones(2, 4), torch.tensor([0, 4])); "
        "print(torch.get_num_threads())"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "1"
