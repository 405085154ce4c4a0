"""Inference of an image's style from its scores under each style: latent, or by StyP-Boost's cascade."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jcas_torch.constants import UNLABELLED
from jcas_torch.serialization.module import ResizableModule
from jcas_torch.unary.stypboost.styles.model import compute_label_histogram, infer_style_from_labels

MAX_PRIOR_GAP_NATS = 7.0
"""A style whose log-prior is at least this far below the maximum is not evaluated."""

CUE_WEIGHT_PRIOR_MEAN = (2.0, 0.0, 20.0)
"""Prior mean of the cue weights. Validation moves them only on strong evidence."""

CUE_WEIGHT_PRIOR_STD = (1.0, 1.0, 20.0)
"""Prior standard deviation of each cue weight."""

ACCURACY_TEMPERATURE = 0.05
"""A style whose pixel accuracy is lower by this much has e times less weight in the objective."""


class StyleHypotheses(NamedTuple):
    """The scores of one image under each of C styles."""

    scores: Any
    """C×L×h×w: a tensor, or a lazy sequence of L×h×w tensors."""
    prior: Tensor
    """C log-probabilities of the styles, from the image's visual words alone."""
    label_model: Tensor
    """C×L log-frequencies of the classes in each style."""

    def blend_scores(self) -> Tensor:
        """Return the L×h×w mean of `scores`, weighted by the probabilities in `prior`."""
        return torch.tensordot(self.prior.exp(), self.scores, 1)

    def compute_likelihood(self, style: int) -> float:
        """Return the per-cell log Pr(label histogram | `style`) of the labels predicted under `style`."""
        labels = self.scores[style].max(0).indices
        return (self.label_model[style] @ compute_label_histogram(labels, self.label_model.shape[1])).item()

    def compute_energy(self, style: int) -> float:
        """Return the mean negative log-probability of the labels predicted under `style`."""
        scores = self.scores[style]
        return (scores.logsumexp(0) - scores.amax(0)).mean().item()


StylePosterior = dict[int, Tensor]
"""Maps the index of each selected model to the probabilities of its styles."""


class LatentStyleInference(nn.Module):
    """Scores each style by a weighted sum of three cues.

    They are the scene classifier's log-probability, the log-likelihood of the predicted label histogram, and
    the negative energy of the predicted labelling.
    """

    def __init__(self) -> None:
        super().__init__()
        self.weights: Tensor = nn.Buffer(torch.tensor(CUE_WEIGHT_PRIOR_MEAN))

    def fit(self, held_out: Sequence[StyleHypotheses], labels: Sequence[Tensor]) -> None:
        """Grid-search `weights` to maximise the posterior of the most accurate styles on held-out images."""
        prior_mean = self.weights.new_tensor(CUE_WEIGHT_PRIOR_MEAN)
        prior_std = self.weights.new_tensor(CUE_WEIGHT_PRIOR_STD)
        z_scores = torch.cartesian_prod(
            *[torch.linspace(-2, 2, 9, device=prior_mean.device)] * len(CUE_WEIGHT_PRIOR_MEAN)
        )
        candidates = (prior_mean + z_scores * prior_std).clamp(min=0)
        objective = -z_scores.square().sum(1) / 2
        for hypotheses, true_labels in zip(held_out, labels, strict=True):
            if _find_plausible_styles(hypotheses).sum() > 1:
                styles, cues = _compute_cues(hypotheses)
                correct_counts = (hypotheses.scores.max(1).indices == true_labels).sum((1, 2))
                accuracies = correct_counts[styles] / (true_labels != UNLABELLED).sum().clamp(min=1)
                log_posteriors = (candidates @ cues.T).log_softmax(1)
                objective += (log_posteriors + accuracies / ACCURACY_TEMPERATURE).logsumexp(1)
        self.weights = candidates[objective.argmax()].clone()

    def forward(self, model_hypotheses: Sequence[StyleHypotheses]) -> StylePosterior:
        """Return the style probabilities of every model."""
        return {
            model_index: self.compute_posterior(hypotheses)
            for model_index, hypotheses in enumerate(model_hypotheses)
        }

    def compute_posterior(self, hypotheses: StyleHypotheses) -> Tensor:
        """Return the posterior probability of each of the C styles."""
        posterior = _find_plausible_styles(hypotheses).to(hypotheses.prior.dtype)
        if len(posterior) > 1 and posterior.sum() > 1:
            styles, cues = _compute_cues(hypotheses)
            posterior[styles] = (cues @ self.weights).softmax(0)
        return posterior


def _find_plausible_styles(hypotheses: StyleHypotheses) -> Tensor:
    return hypotheses.prior > hypotheses.prior.max() - MAX_PRIOR_GAP_NATS


def _compute_cues(hypotheses: StyleHypotheses) -> tuple[Tensor, Tensor]:
    """Return the indices of the P plausible styles, and their P×3 cues."""
    styles = _find_plausible_styles(hypotheses).nonzero()[:, 0]
    rows = [
        (
            hypotheses.prior[style].item(),
            hypotheses.compute_likelihood(style),
            -hypotheses.compute_energy(style),
        )
        for style in styles.tolist()
    ]
    return styles, hypotheses.prior.new_tensor(rows)


class StyleCascade(ResizableModule):
    """Selects the first model whose label likelihood exceeds its threshold, or the last."""

    def __init__(self) -> None:
        super().__init__()
        self.thresholds: Tensor = nn.Buffer(torch.empty(0))

    def fit(self, held_out: Sequence[Sequence[StyleHypotheses]], labels: Sequence[Tensor]) -> None:
        """Set each model's threshold to the lowest that rejects every image whose style it misclassified."""
        self.thresholds = self.thresholds.new_full([len(held_out[0]) - 1], -torch.inf)
        for model_hypotheses, true_labels in zip(held_out, labels, strict=True):
            for threshold, hypotheses in zip(self.thresholds, model_hypotheses[:-1], strict=True):
                style = int(hypotheses.prior.argmax())
                if style != infer_style_from_labels(true_labels, hypotheses.label_model):
                    threshold.clamp_(min=hypotheses.compute_likelihood(style))

    def forward(self, model_hypotheses: Sequence[StyleHypotheses]) -> StylePosterior:
        """Return the scene classifier's probabilities for the first model that exceeds its threshold."""
        stages = zip(model_hypotheses, self.thresholds.tolist(), strict=False)
        for model_index, (hypotheses, threshold) in enumerate(stages):
            if hypotheses.compute_likelihood(int(hypotheses.prior.argmax())) > threshold:
                return {model_index: hypotheses.prior.exp()}
        return {len(model_hypotheses) - 1: model_hypotheses[-1].prior.exp()}
