import shutil

import numpy as np
import pytest
import tifffile
from napari.layers import Labels

from jcas_torch import UNLABELLED, FolderDataset, InputError
from jcas_torch.napari_plugin.mask_layer import get_reader, write_mask
from jcas_torch.napari_plugin.result_store import CountingOptions, ResultStore
from jcas_torch.napari_plugin.scribble_store import ScribbleStore
from tests.cli.commands import assert_success, make_small_model_arguments, run_command
from tests.data.builders import save_image
from tests.napari_plugin.test_scribble_store import write_ome_zarr
from tests.scenes import make_scene, make_scribbles

CLASS_NAMES = {1: "background", 2: "=brick", 4: "pond"}
STROKE_VALUES = np.array([0, *CLASS_NAMES], np.uint8)
STEMS = ["a", "b", "photo", "stack", "store"]


def open_results(directory):
    store = ScribbleStore(directory / "data")
    store.release_lock()
    results = ResultStore(store)
    results.load_results()
    return results


def segment_directory(results):
    assert_success(run_command("infer", *results.build_inference_arguments(CountingOptions()), "device=cpu"))
    results.load_results()


@pytest.fixture(scope="module")
def segmented_template(tmp_path_factory):
    """A dataset with strokes on two images, and the results of its model for those and three others."""
    directory = tmp_path_factory.mktemp("results")
    scenes = list(map(make_scene, range(4)))
    for stem, (image, _) in zip(STEMS[:3], scenes, strict=False):
        save_image(image[..., 0], directory / f"data/images/{stem}.png")
    volume = np.stack([image[..., 0] for image, _ in scenes]).reshape(2, 2, *scenes[0][1].shape)
    tifffile.imwrite(directory / "data/images/stack.tif", volume, imagej=True, metadata={"axes": "TZYX"})
    write_ome_zarr(directory / "data/images/store.zarr", volume[:, ::-1], "ztyx")
    store = ScribbleStore(directory / "data")
    store.write_classes(CLASS_NAMES)
    for index in range(2):
        store.write_strokes(index, STROKE_VALUES[make_scribbles(scenes[index][1])][None])
    store.release_lock()
    results = ResultStore(store)
    with pytest.raises(InputError, match="Train the full model first"):
        results.build_inference_arguments(CountingOptions())
    arguments = results.build_training_arguments("hybrid")
    assert_success(run_command("train", *arguments, *make_small_model_arguments()))
    segment_directory(results)
    return directory


@pytest.fixture
def results(segmented_template, tmp_path):
    return open_results(shutil.copytree(segmented_template, tmp_path / "copy"))


def test_scores_are_those_of_held_out_labels(results):
    results.load_scores()
    assert "held" in results.scores.description
    assert list(results.scores.iou) == list(CLASS_NAMES.values())


@pytest.mark.parametrize("index", [2, 3, 4], ids=STEMS[2:])
def test_correction_is_saved_counted_and_trained_on(results, index):
    original = results.read_mask(index, CLASS_NAMES)
    corrected = np.ones_like(original)
    corrected[:, 2:6, 2:6] = corrected[:, 12:16, 2:6] = 2
    corrected[-1, 20:, 20:] = 4
    results.write_mask(index, corrected, CLASS_NAMES)
    assert results.read_object_counts(index) is None
    segment_directory(results)
    assert results.corrected_indices == {index}
    assert np.array_equal(results.read_mask(index, CLASS_NAMES), corrected)
    assert results.read_object_counts(index) == {"=brick": 2 if index == 2 else 4, "pond": 1}
    assert f"dataset.corrections={results.output_directory}" in results.build_training_arguments("hybrid")
    data = FolderDataset(results.directory.with_name("data"), corrections=results.output_directory)
    assert np.array_equal(STROKE_VALUES[1 + np.stack([mask for _, mask in data][2:])], corrected)


def test_counting_options_are_remembered(results):
    options = CountingOptions(split=True, min_size=10**4)
    assert_success(run_command("infer", *results.build_inference_arguments(options), "device=cpu"))
    results.load_results()
    assert results.get_counting_options() == options
    assert results.read_object_counts(0) == {"=brick": 0, "pond": 0}


def test_undone_correction_is_not_a_correction(results):
    original = results.read_mask(2, CLASS_NAMES)
    results.write_mask(2, np.ones_like(original), CLASS_NAMES)
    assert results.corrected_indices == {2}
    results.write_mask(2, original, CLASS_NAMES)
    assert not results.corrected_indices


def test_discarded_correction_is_predicted_again(results):
    original = results.read_mask(2, CLASS_NAMES)
    results.write_mask(2, np.ones_like(original), CLASS_NAMES)
    results.discard_correction(2)
    assert results.read_mask(2, CLASS_NAMES) is None
    segment_directory(results)
    assert np.array_equal(results.read_mask(2, CLASS_NAMES), original)


def test_eraser_paints_background_and_new_class_is_rejected(results):
    previous = np.array([[[0, 2, 4]]], np.uint8)
    assert results.resolve_edit(2, previous * (previous != 2), previous, CLASS_NAMES).tolist() == [
        [[0, 1, 4]]
    ]
    with pytest.raises(InputError, match="no class 'path'"):
        results.resolve_edit(2, np.full_like(previous, 5), previous, CLASS_NAMES | {5: "path"})


def test_correction_survives_class_rename_and_deletion(results):
    names, corrected = CLASS_NAMES | {2: "wall"}, STROKE_VALUES[1 + make_scene(2)[1]][None]
    results.write_mask(2, corrected, names)
    results.erase_class(4, names)
    store = ScribbleStore(results.directory.with_name("data"))
    store.erase_value(4)
    store.write_classes({1: "background", 2: "wall"})
    data = FolderDataset(store.root, corrections=results.output_directory)
    assert np.array_equal(data[2][1], np.where(corrected == 4, UNLABELLED, corrected - 1)[0])
    assert np.array_equal(results.read_mask(2, names), corrected * (corrected != 4))


@pytest.mark.parametrize("index", [2, 3, 4], ids=STEMS[2:])
def test_reader_opens_mask_as_labels_with_class_colours(results, index):
    [path] = map(str, results.output_directory.glob(f"masks/{STEMS[index]}.*"))
    [(values, options, layer_type)] = get_reader(path)(path)
    layer, expected = Labels(values, **options), results.read_mask(index, CLASS_NAMES)
    assert layer_type == "labels"
    assert values.ndim == (2 if index == 2 else 4)
    assert np.array_equal((values.swapaxes(0, 1) if index == 4 else values).reshape(expected.shape), expected)
    legend = FolderDataset(results.directory.with_name("data")).legend
    assert np.allclose(255 * layer.get_color(2)[:3], legend.colours[1])


def test_writer_saves_layer_as_correction(results):
    path = str(results.output_directory / "masks/photo.png")
    values = STROKE_VALUES[make_scene(2)[1]].astype(np.int64)
    with pytest.raises(InputError, match="class values"):
        write_mask(path, values + 1, {})
    assert write_mask(path, values, {}) == [path]
    assert np.array_equal(results.read_mask(2, CLASS_NAMES)[0], values.clip(1))


def test_reader_declines_other_files(results, tmp_path):
    other_path = save_image(make_scene(0)[1], tmp_path / "masks/a.png")
    assert get_reader(str(other_path)) is None
    assert get_reader(str(results.output_directory / "overlays/a.png")) is None
