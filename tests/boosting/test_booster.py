import pytest
import torch
from torch.nn import functional as F

from jcas_torch import UNLABELLED, BoostedClassifier, InputError
from jcas_torch.boosting.booster import Booster, BoostSettings
from jcas_torch.boosting.kernels.backend import LANE_COUNT, WordChannels, WordMaps, get_backend
from jcas_torch.boosting.losses import LOSSES
from jcas_torch.boosting.rectangle_features import RectangleSamples
from jcas_torch.boosting.sampling import compute_class_weights, compute_sample_errors, draw_samples

PAPER_SETTINGS = {"loss": "exponential", "shrinkage": 1, "balance": 0, "smoothing": 1e-12, "search": "exact"}


def make_blobs(generator, sample_count=600):
    labels = torch.arange(sample_count) % 3
    return torch.randn(sample_count, 5, generator=generator) + 4 * F.one_hot(labels, 5), labels


def fit_reference_jointboost(features, labels, round_count):
    """Return the scores of Torralba's JointBoost, without the styles, histograms or formulas of `Booster`."""
    z = 2 * F.one_hot(labels).double() - 1
    scores = torch.zeros_like(z)
    for _ in range(round_count):
        w, fits = (-z * scores).exp(), []
        for column in features.T:
            for value in column.unique()[:-1]:
                shared_classes, previous_fit = [], (torch.inf, None)
                while len(shared_classes) < z.shape[1]:
                    class_subsets = [
                        [*shared_classes, k] for k in range(z.shape[1]) if k not in shared_classes
                    ]
                    candidates = [(fit_stump(w, z, column > value, s), s) for s in class_subsets]
                    fit, shared_classes = min(candidates, key=lambda pair: pair[0][0])
                    if fit[0] >= previous_fit[0]:
                        break
                    previous_fit = fit
                fits.append(previous_fit)
        scores += min(fits, key=lambda fit: fit[0])[1]
    return scores


def fit_stump(w, z, above_threshold, shared_classes):
    outputs = ((w * z).sum(0) / w.sum(0)).expand_as(z).clone()
    for side_mask in above_threshold, ~above_threshold:
        outputs[side_mask.nonzero(), shared_classes] = (w * z)[side_mask][:, shared_classes].sum() / w[
            side_mask
        ][:, shared_classes].sum()
    return (w * (z - outputs).square()).sum().item(), outputs


def test_single_style_matches_jointboost(generator):
    features = torch.randint(3, (150, 4), generator=generator).float()
    labels = (features[:, :3] + 2 * torch.rand(150, 3, generator=generator)).argmax(1)
    without_styles = BoostedClassifier(rounds=6, features=LANE_COUNT, **PAPER_SETTINGS).fit(features, labels)
    torch.testing.assert_close(
        without_styles(features).double(), fit_reference_jointboost(features, labels, 6), atol=1e-4, rtol=1e-4
    )
    ones = torch.ones(150, 1)
    with_styles = BoostedClassifier(rounds=6, features=LANE_COUNT, **PAPER_SETTINGS).fit(
        features, labels, ones
    )
    assert torch.equal(with_styles(features, ones), without_styles(features))


@pytest.mark.parametrize("search", ["exact", "sampled"])
def test_styles_fit_xor_that_stumps_cannot(generator, search):
    """The label is the XOR of the first feature's sign and the style index."""
    features, style_indices = torch.randn(2000, 3, generator=generator), torch.arange(2000) % 2
    labels, style_vectors = (features[:, 0] > 0).long() ^ style_indices, F.one_hot(style_indices)
    options = {"rounds": 40, "search": search, "samples": 300}
    with_styles = BoostedClassifier(**options).fit(features, labels, style_vectors)
    without_styles = BoostedClassifier(**options).fit(features, labels)
    assert (with_styles.predict(features, style_vectors) == labels).float().mean() > 0.95
    assert (without_styles.predict(features) == labels).float().mean() < 0.6


def test_exponential_loss_decreases_every_round(generator):
    features, labels = make_blobs(generator)
    style_vectors = torch.rand(4, 3, generator=generator).softmax(1)[torch.arange(600) % 4]
    model = BoostedClassifier(rounds=20, **PAPER_SETTINGS).fit(features, labels, style_vectors)
    samples, distinct_styles = model._build_samples(features, style_vectors)
    signs = 2 * F.one_hot(labels).T - 1
    costs = torch.stack(
        [(-signs * model.booster(samples, distinct_styles, slice(n))).exp().sum() for n in range(1, 21)]
    )
    assert (costs.diff() < 0).all()


@pytest.mark.parametrize("loss", LOSSES)
def test_resampled_weight_sum_is_unbiased(generator, loss):
    labels = torch.randint(3, (5000,), generator=generator)
    labels[::7] = UNLABELLED
    scores, weights = torch.randn(3, 5000, generator=generator), compute_class_weights(labels, 3, 0.5)[labels]
    sample_errors = compute_sample_errors(LOSSES[loss], scores, labels.clamp(max=2))
    draws = [draw_samples(sample_errors, weights, 500, generator) for _ in range(50)]
    assert all((labels[sample_indices] != UNLABELLED).all() for sample_indices, _ in draws)
    estimate = torch.stack([sample_weights.sum() for _, sample_weights in draws]).mean()
    assert estimate == pytest.approx(weights.sum().item(), rel=0.02)


def test_negative_gradients_match_autograd(generator):
    scores, labels = torch.randn(3, 9, generator=generator).requires_grad_(), torch.arange(9) % 3
    targets = F.one_hot(labels).T.float()
    objectives = {
        "exponential": ((1 - 2 * targets) * scores).exp().sum(),
        "softmax": F.cross_entropy(scores.T, labels, reduction="sum"),
    }
    for name, objective in objectives.items():
        torch.testing.assert_close(
            LOSSES[name].negative_gradient(scores.detach(), labels),
            -torch.autograd.grad(objective, scores)[0],
        )


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_backends_agree_on_rectangle_features(name):
    if name == "triton":
        pytest.importorskip("triton")

    def fit_and_score(name, device):
        generator = torch.Generator().manual_seed(0)
        words = [
            torch.randint(LANE_COUNT, (1, 8, width), generator=generator).byte().to(device)
            for width in (9, 6)
        ]
        channels = WordChannels(
            torch.zeros(LANE_COUNT).long().to(device), torch.eye(LANE_COUNT, 256).byte().to(device)
        )
        samples = RectangleSamples(
            WordMaps.from_maps(words), channels, get_backend(torch.device(device), name), 7
        )
        labels, styles = samples.maps.words[0] % 3, torch.tensor([[0.9, 0.1], [0.2, 0.8]], device=device)
        booster = Booster(BoostSettings(features=LANE_COUNT)).to(device)
        booster.fit(samples, labels, styles, 3, 3, generator)
        return booster(samples, styles).cpu()

    actual = fit_and_score(name, "cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(actual, fit_and_score("numba", "cpu"), atol=1e-3, rtol=1e-3)


def test_state_dict_round_trip_preserves_original_labels(generator):
    features, labels = make_blobs(generator)
    label_values = torch.tensor([-5, 7, 1000])[labels]
    model = BoostedClassifier().fit(features[:400].numpy(), label_values[:400].tolist())
    loaded = BoostedClassifier()
    loaded.load_state_dict(model.state_dict())
    assert (loaded.predict(features[400:]) == label_values[400:]).float().mean() > 0.97


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda x, y: BoostedClassifier(rounds=0), "rounds"),
        (lambda x, y: BoostedClassifier().predict(x), "not fitted"),
        (lambda x, y: BoostedClassifier().fit(x * torch.nan, y), "finite"),
        (lambda x, y: BoostedClassifier().fit(x, y[1:]), "labels"),
        (lambda x, y: BoostedClassifier().fit(x, y, -x.abs()), "non-negative"),
        (lambda x, y: BoostedClassifier(rounds=1).fit(x, y).predict(x[:, 1:]), "5 columns"),
    ],
)
def test_invalid_input_raises_descriptive_error(generator, call, expected_message):
    with pytest.raises(InputError, match=expected_message):
        call(*make_blobs(generator))
