import copy
import io
import json
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from jcas_torch import UNLABELLED, FolderDataset, InputError, Segmenter
from jcas_torch.utils.sequences import LazySequence
from tests.scenes import make_labelled_images, make_small_segmenter, write_dataset

TRAINING_DATA = make_labelled_images(range(3))
TEST_IMAGES, TEST_MASKS = map(torch.stack, zip(*make_labelled_images([7, 8]), strict=True))
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def matches_test_masks(labels):
    return (labels.cpu() == TEST_MASKS).float().mean() > 0.85


@pytest.fixture(scope="module", params=["hybrid", "jcas"])
def preset(request):
    return request.param


@pytest.fixture(scope="module")
def model(preset):
    return make_small_segmenter(preset).fit(TRAINING_DATA)


def test_batch_predictions_match_single_image_predictions(model):
    labels = model(TEST_IMAGES)
    assert isinstance(model, torch.nn.Module)
    assert labels.dtype == torch.int64
    assert matches_test_masks(labels)
    assert model(TEST_IMAGES[1:]).equal(labels[1:])
    with torch.inference_mode():
        assert model.eval()(TEST_IMAGES.double()).equal(labels)


def test_results_are_independent_of_dtype_autocast_and_inference_mode(model, preset):
    with torch.inference_mode(), torch.autocast("cpu"):
        model_copy = make_small_segmenter(preset).double().fit(TRAINING_DATA)
        assert model_copy.half().probabilities(TEST_IMAGES).equal(model.probabilities(TEST_IMAGES))
        labels = model_copy(TEST_IMAGES)
    assert labels.equal(model(TEST_IMAGES))
    torch.testing.assert_close(model_copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert not any(tensor.is_inference() for tensor in (*model_copy.buffers(), *model_copy.parameters()))


def test_results_are_independent_of_default_dtype(model, preset, tmp_path):
    restored = make_small_segmenter(preset)
    torch.set_default_dtype(torch.float64)
    try:
        make_small_segmenter(preset).fit(TRAINING_DATA).save(tmp_path / "model.safetensors")
        restored.load_state_dict(Segmenter.load(tmp_path / "model.safetensors").state_dict())
        probabilities = restored.probabilities(TEST_IMAGES)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(probabilities, model.probabilities(TEST_IMAGES), rtol=0, atol=0)


def test_twice_divided_images_are_corrected_or_rejected_with_their_own_values(model):
    gain = 1 / 255
    if model.tone.is_enabled:
        assert matches_test_masks(model(TEST_IMAGES * gain))
    else:
        with pytest.raises(InputError, match=f" to {TEST_IMAGES[0].max() * gain:.5g} are far from the model"):
            model(TEST_IMAGES * gain)


def test_normalised_array_is_rejected_by_model_of_plain_images(model):
    with pytest.raises(InputError, match="do not normalise"):
        model.predict(((TEST_IMAGES[0] - IMAGENET_MEAN) / IMAGENET_STD).permute(1, 2, 0).numpy())


def test_format_3_state_dict_keeps_its_resampling(model, preset):
    state = model.state_dict()
    header = json.loads(bytes(state["_extra_state"].tolist()))
    del header["standard"]["sharpen"], header["standard"]["map_units"]
    restored = make_small_segmenter(preset)
    restored.load_state_dict(state | {"_extra_state": torch.tensor(list(json.dumps(header).encode())).byte()})
    assert (restored.standard.sharpen, restored.standard.map_units) == (False, True)


def test_copied_and_reloaded_models_predict_identically(model, preset, tmp_path):
    model.save(tmp_path / "model.safetensors")
    torch.save(model.state_dict(), file := io.BytesIO())
    restored = make_small_segmenter(preset)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    loaded = Segmenter.load(tmp_path / "model.safetensors").to("cpu")
    for model_copy in loaded, restored, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert model_copy(TEST_IMAGES).equal(model(TEST_IMAGES))
        assert model_copy.classes == model.classes
        model_copy.save(tmp_path / "twin.safetensors")
        assert (tmp_path / "twin.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()


def test_module_to_moves_every_tensor(model):
    moved = copy.deepcopy(model).to("meta")
    unregistered_tensors = [
        value for module in moved.modules() for value in vars(module).values() if torch.is_tensor(value)
    ]
    assert all(tensor.is_meta for tensor in (*moved.buffers(), *moved.parameters(), *unregistered_tensors))
    assert matches_test_masks(model(TEST_IMAGES))


def test_refit_resets_model_and_preserves_global_rng_state(model, preset):
    refitted = make_small_segmenter(preset).fit(
        [(1 - image, mask.clamp(max=1)) for image, mask in TRAINING_DATA[:2]]
    )
    rng_states = torch.get_rng_state(), np.random.get_state()[1].copy()
    refitted.fit(TRAINING_DATA)
    assert torch.get_rng_state().equal(rng_states[0])
    assert (np.random.get_state()[1] == rng_states[1]).all()
    torch.testing.assert_close(refitted.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda images: (images * 255).byte(),
        lambda images: (images * 4095).to(torch.uint16),
        lambda images: images * 4095,
        lambda images: (images - IMAGENET_MEAN) / IMAGENET_STD,
    ],
    ids=["uint8", "12-bit", "12-bit floats", "ImageNet"],
)
def test_any_consistent_intensity_scale_is_supported(convert):
    model = make_small_segmenter().fit([(convert(image), mask) for image, mask in TRAINING_DATA])
    assert matches_test_masks(model(convert(TEST_IMAGES)))


def test_five_channel_and_single_pixel_images_are_supported(preset):
    model = make_small_segmenter(preset).fit(
        [(torch.cat([image, image[:2] / 9]), mask) for image, mask in TRAINING_DATA]
    )
    images = torch.cat([TEST_IMAGES, TEST_IMAGES[:, :2] / 9], 1)
    assert matches_test_masks(model(images))
    assert model(images[..., :1, :1]).shape == (2, 1, 1)


def test_uint8_and_unit_range_floats_give_equal_labels(model):
    assert model((TEST_IMAGES * 255).round().byte()).equal(model(TEST_IMAGES))


@pytest.mark.parametrize(
    ("images", "message_pattern"),
    [
        (TEST_IMAGES * 255, f" to {TEST_IMAGES[0].max() * 255:.5g} are far from the model's scale"),
        ((TEST_IMAGES - IMAGENET_MEAN) / IMAGENET_STD, "do not normalise"),
        (2 * TEST_IMAGES - 1, "do not normalise"),
        (TEST_IMAGES + torch.inf, "infinite"),
        (TEST_IMAGES[0], "B×C×H×W"),
        (TEST_IMAGES.permute(0, 2, 3, 1), "channels first"),
        (TEST_IMAGES[:, :2], "3 channels, not 2"),
    ],
)
def test_invalid_images_raise_input_error(model, images, message_pattern):
    with pytest.raises(InputError, match=f"images: .*{message_pattern}"):
        model(images)


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(*map(torch.stack, zip(*TRAINING_DATA, strict=True))),
        tuple(
            [image.numpy()[..., ::-1], mask.byte().numpy()[None, :, ::-1]] for image, mask in TRAINING_DATA
        ),
    ],
    ids=["dataset", "arrays"],
)
def test_fit_accepts_any_sequence_of_pairs(data):
    assert matches_test_masks(make_small_segmenter().fit(data)(TEST_IMAGES))


def test_subset_preserves_class_and_style_names(tmp_path):
    write_dataset(tmp_path, 3, test=0)
    (tmp_path / "styles.csv").write_text("train0,a\ntrain1,b\ntrain2,c")
    model = make_small_segmenter().fit(Subset(FolderDataset(tmp_path), [2, 0]))
    assert model.classes == ["lawn", "brick", "pond"]
    assert model.styles == ("a", "c")
    assert matches_test_masks(model(TEST_IMAGES, ["c", None]))
    with pytest.raises(InputError, match="knows a, c, and not 'b'"):
        model(TEST_IMAGES, ["b", None])


@pytest.mark.parametrize(
    ("data", "message_pattern"),
    [
        ([], "no images"),
        ([TEST_IMAGES[0]], r"data\[0\]: expected an image and a mask"),
        ([TRAINING_DATA[0], ("a.png", "b.png")], r"data\[1\]: expected tensors"),
        ([(TEST_IMAGES[0], TEST_MASKS[0].T)], "the mask is"),
        ([(TEST_IMAGES[0], TEST_MASKS[0] / 2)], "integers"),
        ([(TEST_IMAGES[0], TEST_MASKS[0] - 1)], "integers"),
        ([(TEST_IMAGES[0], torch.where(TEST_MASKS[0] > 0, UNLABELLED, 0))], "fewer than two classes"),
    ],
)
def test_invalid_training_data_raises_input_error(data, message_pattern):
    with pytest.raises(InputError, match=message_pattern):
        make_small_segmenter().fit(data)


def test_validation_only_class_is_reported_in_error():
    with pytest.raises(InputError, match=r"validation\[0\]: 3 is neither a class"):
        make_small_segmenter().fit(TRAINING_DATA, [(TEST_IMAGES[0], TEST_MASKS[0] + 1)])


def test_unfitted_model_and_unknown_preset_raise_input_error(tmp_path):
    for operation in (
        (lambda model: model(TEST_IMAGES)),
        (lambda model: model.save(tmp_path / "model.safetensors")),
    ):
        with pytest.raises(InputError, match="not fitted"):
            operation(make_small_segmenter())
    with pytest.raises(InputError, match=r"hybrid.*no 'hybird'"):
        Segmenter.preset("hybird")
    with pytest.raises(InputError, match="strid"):
        Segmenter.preset(unary={"strid": 2})


def test_random_augmentation_keeps_images_and_masks_aligned(generator):
    def apply_random_flips(pair):
        axes = [axis for axis in (-1, -2) if torch.rand((), generator=generator) < 0.5]
        return tuple(tensor.flip(axes) for tensor in pair)

    [(image, mask)] = make_labelled_images([9])
    assert (
        make_small_segmenter().fit(LazySequence(apply_random_flips, make_labelled_images(range(6))))(
            image[None]
        )[0]
        == mask
    ).float().mean() > 0.9


def test_failed_or_interrupted_fit_preserves_model(model, monkeypatch):
    model_copy = copy.deepcopy(model)
    other_data = [(9 * image, mask.clamp(max=1)) for image, mask in TRAINING_DATA]
    with pytest.raises(InputError, match="2 is neither a class"):
        model_copy.fit(other_data, TRAINING_DATA)
    monkeypatch.setattr(Segmenter, "fit_field", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        model_copy.fit(other_data)
    torch.testing.assert_close(model_copy.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert model_copy(TEST_IMAGES).equal(model(TEST_IMAGES))


def test_backend_setting_is_not_saved_in_checkpoint(tmp_path):
    model = make_small_segmenter(unary={"booster": {"backend": "torch", "rounds": 2}}).fit(TRAINING_DATA)
    model.save(tmp_path / "model.safetensors")
    assert model.settings.unary.booster.backend == "torch"
    assert Segmenter.load(tmp_path / "model.safetensors").settings.unary.booster.backend == "auto"
