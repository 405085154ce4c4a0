"""Slice context features and inter-slice coupling in volumes."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from jcas_torch import FolderDataset, RandomField
from jcas_torch.features.slice_context import compute_layer_edges, compute_layer_means
from jcas_torch.field.slice_coupling import SliceCoupling, SliceLogits
from jcas_torch.geometry import Tiling
from jcas_torch.inference.volume import SliceRequestFactory
from jcas_torch.io.volume import Volume, VolumeSlice
from jcas_torch.preprocessing.tone import compute_window_quantiles
from jcas_torch.preprocessing.validation import validate_volume
from tests.scenes import make_scene, make_small_segmenter
from tests.volumes import save_imagej, save_plain_tiff


def compute_layer_means_at(values, slice_index, edges):
    slices = torch.tensor(values, dtype=torch.float).view(-1, 1, 1, 1)
    volume_slice = VolumeSlice(Volume(slices, 1, slices[0], slices[0]), slice_index)
    return [mean.item() for mean in compute_layer_means(slices[slice_index], volume_slice, edges)]


def test_layer_means_scale_with_slice_spacing():
    values = [3, 1, 4, 1, 5, 9, 2, 6]
    coarse_means = compute_layer_means_at(values, 3, [0.5, 1.5, 3.5])
    assert coarse_means == [4, 5, 2, 5.5]
    repeated_values = [value for value in values for _ in range(3)]
    assert compute_layer_means_at(repeated_values, 10, [1.5, 4.5, 10.5]) == pytest.approx(coarse_means)
    assert compute_layer_edges(10) == [5, 15, 35]
    assert compute_layer_edges(100) == [50, 150]


def test_layer_means_extend_past_volume_ends_and_nodata():
    assert compute_layer_means_at([3, 1, torch.nan], 1, [0.5, 1.5, 3.5]) == [3, 1, 3, 1]


def test_slice_coupling_flips_uncertain_pixels_and_decays_with_distance():
    field = RandomField(2)
    field.builder.area.fill_(10_000)
    coupling, lab = SliceCoupling(field.builder, field.model), torch.zeros(3, 1, 2)
    current = SliceLogits(torch.tensor([[[0.2, 6]], [[0.0, 0]]]), lab)
    adjacent = [SliceLogits(torch.tensor([[[0.0, 0]], [[9.0, 9]]]), lab)] * 2
    assert coupling(current, adjacent, 0.1).argmax(0).tolist() == [[1, 0]]
    assert coupling(current, adjacent, 1000).argmax(0).tolist() == [[0, 0]]


def make_shifted_mask_volume(seed):
    """Return a volume with different boxes in each slice, whose mask marks the boxes of the next slice."""
    boxes = np.stack([np.roll(make_scene(8 * seed + z)[1] > 0, (9 * z, 11 * z), (0, 1)) for z in range(8)])
    noise = np.random.default_rng(seed).normal(0, 10, boxes.shape)
    return (60 + 120 * boxes + noise).astype(np.uint8), boxes[[*range(1, 8), 7]].astype(np.uint8)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("shadowed")
    for seed in range(2):
        image, mask = make_shifted_mask_volume(seed)
        save_imagej(image, root / f"images/{seed}.tif")
        save_plain_tiff(mask, root / f"masks/{seed}.tif")
    return make_small_segmenter().fit(FolderDataset(root))


def test_model_learns_labels_from_adjacent_slice(model):
    image, mask = map(torch.from_numpy, make_shifted_mask_volume(5))
    assert (model.label_volume(image[None]) == mask).float().mean() > 0.95
    fine_labels = model.label_volume(image.repeat_interleave(3, 0)[None], (2 / 3, 0.5, 0.5))
    assert (fine_labels[1::3] == mask).float().mean() > 0.95
    assert (model(image[:, None]) == mask).float().mean() < 0.85


def test_unary_runs_once_per_slice_tile_with_threads(model, monkeypatch):
    image = torch.from_numpy(make_shifted_mask_volume(5)[0][:3]).repeat(1, 2, 6)[None]
    untiled, unary_calls, thread_count = model.label_volume(image), [], torch.get_num_threads()
    monkeypatch.setattr(model, "tiling", Tiling(90))
    with model.unary.register_forward_hook(lambda *_: unary_calls.append(1)):
        torch.set_num_threads(3)
        try:
            tiled = model.label_volume(image)
        finally:
            torch.set_num_threads(thread_count)
    assert len(unary_calls) == 3 * 3
    assert (tiled == untiled).float().mean() > 0.99


def test_slice_coupling_reduces_label_changes_along_depth(model):
    volume = torch.from_numpy(make_shifted_mask_volume(5)[0])[None]
    prepare_slice = SliceRequestFactory(model.prepare_request)
    requests = [
        prepare_slice(metadata.slice.image, None, metadata)
        for metadata in validate_volume(volume, None, model.standard.slice_step)
    ]

    def count_label_changes_along_depth(step):
        predictions = model.stream_predictions(
            request._replace(neighbours=request.neighbours._replace(step=step)) for request in requests
        )
        return (
            torch.stack([prediction.labels["full"] for prediction in predictions]).diff(dim=0).count_nonzero()
        )

    assert count_label_changes_along_depth(0.1) < count_label_changes_along_depth(1000)


def test_tone_is_estimated_once_for_each_volume(model):
    model, quantile_arrays = deepcopy(model), []
    image = torch.from_numpy(make_shifted_mask_volume(5)[0][:3])[None]
    model.tone.exemplars = torch.from_numpy(compute_window_quantiles(image[:, 0] / 255)).float()[None]
    model.tone.register_forward_pre_hook(lambda _, arguments: quantile_arrays.append(arguments[0]))
    for volume in image, image // 2:
        model.label_volume(volume)
    assert len(quantile_arrays) == 2
    assert quantile_arrays[1].mean() == pytest.approx(quantile_arrays[0].mean() / 2, rel=0.02)


@pytest.mark.parametrize("has_objects", [False, True])
def test_volume_has_a_tone_only_if_some_slice_is_not_noise(model, has_objects, generator):
    volume = 0.2 + 0.01 * torch.randn(1, 5, 32, 40, generator=generator)
    volume[0, 3, 8:20, 8:20] += 0.5 * has_objects
    sample = model.preprocessor.sample_tone(volume[:, 0], volume[:, 0], validate_volume(volume, None, 1)[0])
    assert (sample is not None) == has_objects
