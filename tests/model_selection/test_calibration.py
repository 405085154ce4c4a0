import torch
from torch.nn import functional as F

from jcas_torch.model_selection.calibration import ProbabilityCalibrator, fit_temperature, sample_pixels
from tests.scenes import make_labelled_images, make_small_segmenter


def test_calibration_corrects_overconfident_logits(generator):
    true_logits = torch.randn(48, 3, 40, 40, generator=generator)
    masks = (
        true_logits.softmax(1)
        .movedim(1, -1)
        .flatten(0, 2)
        .multinomial(1, generator=generator)
        .view(48, 40, 40)
    )
    logits = 3 * true_logits
    calibrator = ProbabilityCalibrator()
    calibrator.fit(
        sample_pixels(*image_tensors, generator)
        for image_tensors in zip(logits, logits.argmax(1), masks, strict=True)
    )
    assert F.l1_loss(logits[0].softmax(0), true_logits[0].softmax(0)) > 0.1
    assert F.l1_loss(calibrator(logits[0], logits[0].argmax(0)), true_logits[0].softmax(0)) < 0.02


def test_most_probable_class_is_the_label(generator):
    logits, labels = (
        5 * torch.randn(4, 9, 9, generator=generator),
        torch.randint(4, (9, 9), generator=generator),
    )
    assert ProbabilityCalibrator()(logits, labels).argmax(0).equal(labels)


def test_mean_confidence_matches_accuracy():
    model = make_small_segmenter().fit(make_labelled_images(range(6)))
    images, masks = map(torch.stack, zip(*make_labelled_images(range(10, 14)), strict=True))
    probabilities, labels = model.probabilities(images), model(images)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(labels.shape))
    assert abs(probabilities.gather(1, labels[:, None]).mean() - (labels == masks).float().mean()) < 0.06


def test_temperature_makes_separable_rare_class_confident(generator):
    labels = (torch.arange(2000) < 20).long()
    margins = torch.where(labels == 1, 5, 200) * (1 + torch.rand(len(labels), generator=generator))
    logits = F.one_hot(labels) * margins[:, None]
    probabilities = (logits / fit_temperature(logits, labels)).softmax(1)
    assert probabilities[labels == 1, 1].min() > 0.999
