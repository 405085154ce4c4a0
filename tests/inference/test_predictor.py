from copy import deepcopy

import pytest
import torch

from jcas_torch.geometry import Tiling
from jcas_torch.runtime.threads import use_single_thread
from jcas_torch.unary.ensemble import EnsembleUnary
from tests.scenes import make_labelled_images, make_small_segmenter


@pytest.fixture(scope="module")
def model():
    return make_small_segmenter().fit(make_labelled_images(range(3)))


@pytest.mark.parametrize(("size", "expected_thread_count"), [(64, 1), (520, 3)])
def test_only_small_image_limits_torch_to_one_thread(
    model, size, expected_thread_count, three_threads, generator, monkeypatch
):
    thread_counts, forward = set(), EnsembleUnary.forward

    def record_thread_count(unary, features):
        thread_counts.add(torch.get_num_threads())
        return forward(unary, features)

    monkeypatch.setattr(EnsembleUnary, "forward", record_thread_count)
    model(torch.rand(1, 3, size, size, generator=generator))
    assert thread_counts == {expected_thread_count}
    assert torch.get_num_threads() == 3


@pytest.mark.parametrize("tile_size", [48, 512])
def test_concurrent_tiles_and_components_give_same_result_from_one_word_map(
    model, tile_size, three_threads, generator
):
    model = deepcopy(model)
    model.tiling = Tiling(tile_size)
    model.unary.mixing.weight.fill_(0.4)
    images, calls = torch.rand(1, 3, 80, 150, generator=generator), []
    with use_single_thread(limit_kernels=True):
        expected = model.probabilities(images)
    model.extractors["words"].register_forward_pre_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(model.probabilities(images), expected)
    assert len(calls) == 1
