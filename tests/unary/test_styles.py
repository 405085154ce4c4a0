import numpy as np
import pytest
import torch
from torch.nn import functional as F

from jcas_torch.unary.stypboost.styles.inference import LatentStyleInference, StyleCascade, StyleHypotheses
from jcas_torch.unary.stypboost.styles.model import MultinomialMixture, StyleHyperparameters, StyleModel
from jcas_torch.unary.stypboost.styles.selection import StyleSettings, select_style_hyperparameters
from jcas_torch.unary.stypboost.word_image import WordImage

LABEL_MODEL = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).log()


def is_same_partition(first, second):
    return torch.equal(first[:, None] == first, second[:, None] == second)


def test_em_recovers_mixture_components(generator):
    theta = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0.2, 0.7, 0.1]])
    true_indices = torch.arange(30) % 3
    counts = F.one_hot(theta[true_indices].multinomial(500, True, generator=generator)).sum(1).float()
    mixture = MultinomialMixture()
    mixture.fit(counts, 3, generator)
    assignments = mixture(counts).argmax(1)
    assert is_same_partition(assignments, true_indices)
    torch.testing.assert_close(mixture.log_theta[assignments].exp(), theta[true_indices], atol=0.03, rtol=0)
    expected_log_likelihoods = torch.distributions.Multinomial(500, logits=mixture.log_theta).log_prob(
        counts[:1] * torch.ones(3, 1)
    )
    torch.testing.assert_close(
        mixture(counts[:1])[0].softmax(0), (expected_log_likelihoods + mixture.log_alpha).softmax(0)
    )


@pytest.mark.parametrize("kind", ["appearance", "scenes", "given"])
def test_style_model_clusters_training_images_and_classifies_new_images(generator, kind):
    true_indices = torch.arange(18) % 3
    words = (
        4 * true_indices[:, None, None, None] + torch.randint(6, (18, 1, 9, 9), generator=generator)
    ).byte()
    labels = true_indices[:, None, None].expand(-1, 9, 9)
    images = [
        WordImage(image_words, image_labels, int(image_labels[0, 0]) if kind == "given" else None)
        for image_words, image_labels in zip(words, labels, strict=True)
    ]
    model = StyleModel()
    responsibilities = model.fit(images[:12], StyleHyperparameters(kind, 3, beta=0.5), 3, generator)
    test_log_probabilities = model([image._replace(style=None) for image in images[12:]])
    assert is_same_partition(torch.cat([responsibilities, test_log_probabilities]).argmax(1), true_indices)
    torch.testing.assert_close(model.vectors[0], torch.tensor([0.6, 0.2, 0.2]))
    assert model([images[0]._replace(style=2)]).exp().tolist() == [[0, 0, 1]]


def make_hypotheses(prior, margins):
    """Build hypotheses in which, under style c, every cell favours class 0 by `margins[c]`."""
    scores = torch.tensor([[margin, 0.0] for margin in margins])[..., None, None].expand(-1, -1, 2, 2)
    return StyleHypotheses(scores, torch.tensor(prior).log(), LABEL_MODEL[: len(prior)])


def compute_posterior_scores(infer_style, model_hypotheses):
    """Return the scores averaged over the style posterior that `infer_style` returns."""
    scores = [
        torch.tensordot(posterior, model_hypotheses[i].scores, 1)
        for i, posterior in infer_style(model_hypotheses).items()
    ]
    return torch.stack(scores).mean(0)


def test_latent_inference_overrides_uncertain_scene_classifier():
    latent, image_hypotheses = LatentStyleInference(), make_hypotheses([0.7, 0.3], [0.1, -5])
    assert image_hypotheses.blend_scores()[0, 0, 0] > -1.5
    assert compute_posterior_scores(latent, [image_hypotheses])[0, 0, 0] < -4.9
    assert compute_posterior_scores(latent, [make_hypotheses([1.0, 0.0], [0.1, -5])])[
        0, 0, 0
    ] == pytest.approx(0.1)


def test_latent_inference_learns_cue_weights_from_validation():
    latent, image_hypotheses = LatentStyleInference(), make_hypotheses([0.7, 0.3], [0.1, -5])
    latent.fit([image_hypotheses] * 20, [torch.zeros(2, 2).long()] * 20)
    assert latent.compute_posterior(image_hypotheses)[0] > 0.9


def test_cascade_rejects_styles_misclassified_in_validation():
    single_style, zeros = make_hypotheses([1.0], [7]), torch.zeros(2, 2).long()
    correct, misclassified = make_hypotheses([1.0, 0.0], [2, 2]), make_hypotheses([0.0, 1.0], [3, 3])
    cascade = StyleCascade()
    cascade.fit([[correct, single_style], [misclassified, single_style]], [zeros, zeros])
    assert [
        compute_posterior_scores(cascade, [candidate, single_style])[0, 0, 0]
        for candidate in (correct, misclassified)
    ] == [2, 7]


@pytest.mark.parametrize(
    ("overrides", "image_count", "named_style_count", "expected"),
    [
        ({}, 60, 0, [StyleHyperparameters("appearance", 2, 0.1)]),
        ({}, 10, 0, [StyleHyperparameters()]),
        ({"kinds": ["scenes"]}, 60, 0, [StyleHyperparameters()]),
        ({"betas": [0, 0.1]}, 60, 3, [StyleHyperparameters("given", 3, 0.1)]),
        (
            {"keep": "all", "kinds": ["scenes"]},
            6,
            0,
            [
                StyleHyperparameters("scenes", 3, 0.1),
                StyleHyperparameters("scenes", 2, 0.1),
                StyleHyperparameters(),
            ],
        ),
    ],
)
def test_more_styles_are_selected_only_if_trial_improves(overrides, image_count, named_style_count, expected):
    def run_trial(hyperparameters):
        true_positives = (
            9
            if hyperparameters
            in (StyleHyperparameters("appearance", 2, 0.1), StyleHyperparameters("given", 3, 0.1))
            else 6
        )
        return np.tile([[true_positives, 10 - true_positives], [0, 10]], (4, 1, 1))

    assert (
        select_style_hyperparameters(
            StyleSettings.from_mapping(overrides), image_count, named_style_count, run_trial
        )
        == expected
    )


def test_more_styles_are_rejected_below_minimum_gain():
    def run_trial(hyperparameters):
        true_positives = 900 + 4 * (hyperparameters.style_count > 1)
        return np.tile([[true_positives, 1000 - true_positives], [0, 1000]], (4, 1, 1))

    assert select_style_hyperparameters(StyleSettings(), 60, 0, run_trial) == [StyleHyperparameters()]
