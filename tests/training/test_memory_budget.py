"""Training on datasets that exceed the memory budget, scaled down to budgets of kilobytes."""

import math
import tempfile
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from jcas_torch import FolderDataset, InputError
from jcas_torch.boosting.booster import Booster, BoostSettings
from jcas_torch.boosting.kernels.backend import WordChannels, WordMaps, get_backend
from jcas_torch.boosting.rectangle_features import RectangleSamples
from jcas_torch.boosting.subsampled_features import SparseRectangleSamples
from jcas_torch.constants import UNLABELLED
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import sample_classes_round_robin
from jcas_torch.io.raster import Raster
from jcas_torch.model_selection.cross_validation import OutOfFoldModels
from jcas_torch.runtime.memory import MemoryQuota, QuotaCache, TensorSpool
from jcas_torch.training.out_of_fold import build_held_out_requests
from jcas_torch.unary.stypboost import memory
from jcas_torch.unary.stypboost.word_image import WordImage
from tests.scenes import make_labelled_images, make_small_segmenter, write_dataset

TRAINING_PAIRS = make_labelled_images(range(4))


def compute_memory_gib(budget_kib):
    return 2 + math.ldexp(budget_kib, -20)


def compute_accuracy(model, image, mask):
    return (model(image[None])[0] == mask).float().mean()


def test_low_memory_fit_learns_colours_unique_to_one_image():
    """A third of the cells fit in the budget, and in every third image class 1 has a unique colour."""
    data = make_labelled_images(range(12))
    for (image, mask), colour in zip(data[::3], [(1, 1, 0), (1, 0, 1), (1, 1, 1), (0, 0, 0)], strict=True):
        image[:, mask == 1] = torch.tensor(colour).float()[:, None]
    model = make_small_segmenter(
        memory=compute_memory_gib(220), unary={"mirror": 0, "styles": {"counts": [1]}}
    ).fit(data)
    assert min(compute_accuracy(model, *pair) for pair in [*data[::3], *make_labelled_images([99])]) > 0.9


def test_low_memory_fit_on_non_default_device(device):
    model = (
        make_small_segmenter(memory=compute_memory_gib(60), unary={"mirror": 0})
        .to(device)
        .fit(TRAINING_PAIRS)
    )
    assert compute_accuracy(model, *make_labelled_images([99])[0]) > 0.9


def test_recomputed_features_give_identical_model():
    low_memory, high_memory = (
        make_small_segmenter("jcas", memory=memory_gib).fit(TRAINING_PAIRS).state_dict()
        for memory_gib in (compute_memory_gib(1), 8)
    )
    del low_memory["_extra_state"], high_memory["_extra_state"]  # It contains the differing settings.
    torch.testing.assert_close(low_memory, high_memory, rtol=0, atol=0)


def test_subsample_meets_limit_and_retains_all_images_and_rare_class_cells(generator):
    labels = torch.zeros(20, 30, 30, dtype=torch.uint8)
    labels[:, :10], labels[3, 20, :9], labels[5] = 1, 2, UNLABELLED
    labels[5, 0, 0] = 0
    images = [WordImage(label_map[None], label_map) for label_map in labels]
    rates = memory.compute_sampling_rates(images, 3, 900)
    sampled_labels = [
        image.labels.flatten()[memory.sample_cells(image, rates, generator)] for image in images
    ]
    counts = torch.cat(sampled_labels).bincount()
    assert all(map(len, sampled_labels))
    assert len(counts) == 3
    assert counts[2] == 9
    assert counts.sum() == pytest.approx(900, rel=0.05)
    assert counts[0] / counts[1] == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("chunk_size", [1, 700, 10_000])
def test_subsampled_cell_scores_match_dense_scores(generator, chunk_size):
    shapes, settings = [(9, 30), (20, 21), (5, 5), (17, 40)], BoostSettings(features=16)
    words = [torch.randint(16, (1, *shape), generator=generator, dtype=torch.uint8) for shape in shapes]
    channels = WordChannels(torch.zeros(16).long(), torch.eye(16, 256).byte())
    dense = RectangleSamples(
        WordMaps.from_maps(words), channels, get_backend(torch.device("cpu")), max_box_size=8
    )
    booster, styles = Booster(settings), torch.eye(2)[[0, 1, 1, 0]]
    booster.fit(dense, dense.maps.words[0] % 3, styles, 3, 8, generator)
    subsampled = SparseRectangleSamples.from_cell_indices(
        dense, [torch.arange(1, word_map.numel(), 7) for word_map in words], chunk_size
    )
    torch.testing.assert_close(booster(subsampled, styles), booster(dense, styles)[:, subsampled.cells])


def test_tuning_subset_includes_all_rare_class_images(generator):
    class_presence, sizes = torch.ones(60, 3, dtype=torch.bool), torch.full((60,), 16)
    class_presence[:, 2] = torch.isin(torch.arange(60), torch.tensor([7, 50]))
    selected_indices = sample_classes_round_robin(class_presence, sizes, 10 * 16, generator)
    assert len(selected_indices) == 10
    assert {7, 50} < set(selected_indices)
    assert {7, 50} & set(sample_classes_round_robin(class_presence, sizes, 1, generator))


def test_features_over_quota_are_not_cached():
    quota, shared_tensor = MemoryQuota(350), torch.zeros(100, dtype=torch.uint8)
    feature = Mock(side_effect=lambda _: {"values": torch.zeros(25), "centres": shared_tensor})
    images = [ImageFeatures(TRAINING_PAIRS[0][0], memory_quota=quota) for _ in range(3)]
    for features in images:
        features.get_feature(feature)
        features.get_feature(feature, persistent=True)
        features.release_features()
    assert [features.has_feature(feature) for features in images] == [True, True, False]


def test_cache_charges_array_views_for_their_base_once():
    cache, pixels = QuotaCache(), np.zeros((10, 10, 1), np.uint8)
    cache.quota = MemoryQuota(150)
    rasters = {"top": Raster(pixels[:1]), "bottom": Raster(pixels[9:]), "other": Raster(pixels.copy()[:1])}
    for key in rasters:
        cache.get_value(key, partial(rasters.get, key))
    assert [key for key in rasters if cache.get_value(key, lambda: None)] == ["top", "bottom"]
    assert cache.quota.remaining_bytes == 50


@pytest.mark.parametrize(("budget_kib", "cached_count"), [(1, 0), (400, 2), (1 << 20, 4)])
def test_cached_logit_count_follows_memory_setting(budget_kib, cached_count):
    """An image has 15 KiB of logits, and they may take a twelfth of the budget."""
    model = make_small_segmenter(memory=compute_memory_gib(budget_kib))
    examples = model.prepare_training_examples(TRAINING_PAIRS)
    requests = build_held_out_requests(OutOfFoldModels(examples, dict.fromkeys(examples, model.unary), True))
    assert sum(request.cache_logits for request in requests.values()) == cached_count


def test_files_over_budget_are_reloaded_instead_of_spilled(tmp_path, monkeypatch):
    data = Subset(FolderDataset(write_dataset(tmp_path, test=0)), [2, 0, 1])
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=AssertionError))
    low_memory, high_memory = (
        make_small_segmenter(memory=memory_gib).prepare_training_examples(data)
        for memory_gib in (compute_memory_gib(1), 8)
    )
    for actual, expected in zip(low_memory, high_memory, strict=True):
        assert actual.features.values.equal(expected.features.values)
        assert actual.mask.equal(expected.mask)


def test_image_modified_during_training_raises_with_its_index():
    data = make_labelled_images(range(2))
    examples = make_small_segmenter(memory=compute_memory_gib(1)).prepare_training_examples(data)
    data[1] = data[0]
    with pytest.raises(InputError, match=r"data\[1\]: the image changed"):
        _ = examples[1].features.values


@pytest.mark.parametrize(("level_count", "bytes_per_value"), [(256, 1), (4096, 2)])
def test_spool_stores_one_byte_per_value_up_to_256_levels(generator, level_count, bytes_per_value):
    image = torch.randint(level_count, (3, 40, 50), generator=generator) / level_count - 0.1
    spool = TensorSpool(0)
    stored = spool.put_image(image)
    assert spool.size_bytes == bytes_per_value * image.numel()
    mask = spool.put_mask(TRAINING_PAIRS[0][1])
    assert spool.size_bytes < bytes_per_value * image.numel() + TRAINING_PAIRS[0][1].numel() / 4
    assert stored[:, 5:9].equal(image[:, 5:9].half().float())
    assert mask[...].equal(TRAINING_PAIRS[0][1])
