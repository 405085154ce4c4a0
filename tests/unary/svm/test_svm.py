import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from jcas_torch import UNLABELLED, InputError
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.unary.svm.classifier import SvmSettings
from tests.scenes import make_examples, make_small_segmenter

SVM_SETTINGS = SvmSettings(words=12, hops=(0, 1))


def make_two_tone_scene(seed, channel_count=3, size=(40, 56)):
    """Return an image and mask with a dark and a bright half, which are swapped if `seed` is odd."""
    mask = (torch.arange(size[1]) * 2 // size[1] ^ seed % 2).expand(size).clone()
    noise = torch.rand(channel_count, *size, generator=torch.Generator().manual_seed(seed))
    return 0.1 + 0.7 * mask + 0.05 * noise, mask


class SvmPipeline(nn.Module):
    """The SVM unary together with its feature extractors."""

    def __init__(self, settings=SVM_SETTINGS):
        super().__init__()
        self.extractors, self.unary = nn.ModuleDict(settings.build_extractors()), settings.build_unary()

    def forward(self, image):
        return self.unary(ImageFeatures(image, self.extractors))


def fit_pipeline(scenes, num_classes=2, settings=SVM_SETTINGS):
    """Return a fitted model, and the out-of-fold logits of the labelled `scenes` in order."""
    model, generator = SvmPipeline(settings), torch.Generator().manual_seed(0)
    examples = make_examples(scenes, num_classes, extractors=model.extractors)
    model.extractors["sift_words"].fit(examples, generator)
    out_of_fold = model.unary.fit_with_cross_validation(examples, generator)
    return model, [out_of_fold.models[example](example.features) for example in examples.labelled]


def compute_accuracy(scores, mask):
    return (scores.argmax(0) == mask).float().mean()


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_svm_segments_held_out_and_new_images(channel_count):
    scenes = [make_two_tone_scene(seed, channel_count, (37 + seed, 56 - seed)) for seed in range(3)]
    model, held_out = fit_pipeline(scenes)
    image, mask = make_two_tone_scene(9, channel_count)
    for scores, true_mask in zip(
        [*held_out, model(image)], [*(scene_mask for _, scene_mask in scenes), mask], strict=True
    ):
        assert compute_accuracy(scores, true_mask) > 0.95
        torch.testing.assert_close(scores.exp().sum(0), torch.ones(true_mask.shape))


def test_sift_without_colour_discriminates_textures():
    def make_striped_scene(seed):
        image, mask = make_two_tone_scene(seed, 1)
        y, x = torch.meshgrid(torch.arange(40), torch.arange(56), indexing="ij")
        return image - 0.7 * mask + 0.1 * torch.where(mask == 1, y, x).sin(), mask

    model, _ = fit_pipeline(
        [make_striped_scene(0), make_striped_scene(1)], settings=SvmSettings(words=12, colour=0, hops=(0,))
    )
    image, mask = make_striped_scene(2)
    assert compute_accuracy(model(image), mask) > 0.9


def test_out_of_fold_logits_exclude_image_labels():
    outlier = torch.full((3, 40, 56), 0.45), torch.full((40, 56), 2)
    model, held_out = fit_pipeline([make_two_tone_scene(0), make_two_tone_scene(1), outlier], num_classes=4)
    assert held_out[2].isfinite().all()
    assert held_out[2][2:].exp().max() < 1e-6
    assert compute_accuracy(model(outlier[0]), outlier[1]) == 1


def test_single_labelled_image_is_scored_in_sample():
    (image, mask), (test_image, true_mask) = make_two_tone_scene(0), make_two_tone_scene(1)
    scribbles = torch.full_like(mask, UNLABELLED)
    scribbles[::10] = mask[::10]
    model, held_out = fit_pipeline([(image, scribbles), (test_image, torch.full_like(mask, UNLABELLED))])
    assert torch.equal(held_out[0], model(image))
    assert compute_accuracy(model(test_image), true_mask) > 0.95


def test_fit_on_single_labelled_pixel():
    model, held_out = fit_pipeline([(torch.ones(3, 1, 1), torch.ones(1, 1, dtype=torch.long))])
    assert held_out[0].argmax(0).item() == 1
    assert model(make_two_tone_scene(0)[0]).argmax(0).eq(1).all()


def test_fit_rejects_unlabelled_data():
    with pytest.raises(InputError, match="fewer than two classes"):
        make_small_segmenter("jcas").fit([(make_two_tone_scene(0)[0], torch.full((40, 56), UNLABELLED))])


def test_same_seed_and_state_dict_reproduce_predictions():
    scenes, image = [make_two_tone_scene(0), make_two_tone_scene(1)], make_two_tone_scene(2)[0]
    rng_states = torch.get_rng_state(), np.random.get_state()
    model, loaded = fit_pipeline(scenes)[0], SvmPipeline()
    loaded.load_state_dict(load(save(model.state_dict())))
    assert torch.equal(loaded(image), model(image))
    assert torch.equal(fit_pipeline(scenes)[0](image), model(image))
    assert torch.equal(torch.get_rng_state(), rng_states[0])
    np.testing.assert_equal(np.random.get_state(), rng_states[1])
