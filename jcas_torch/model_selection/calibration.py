"""Calibration of logits: temperature scaling, class-prior correction and calibrated probabilities."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.constants import UNLABELLED
from jcas_torch.serialization.module import ResizableModule, StateChecks

MAX_CALIBRATION_IMAGES = 48
CALIBRATION_PIXELS_PER_IMAGE = 1000
"""The number of held-out images used for calibration, and of pixels sampled from each."""

L2_PENALTY = 0.15
"""The L2 penalty on `terms`, relative to one image's mean NLL. It keeps them small when images are few."""

MARGIN_PRIOR_NATS = 0.2
"""The margin of the label over the other classes' logits, when `terms` are zero."""

MAX_UNARY_COST_NATS = 12.0
"""The maximum cost of a label at one pixel, so that a few extreme logits cannot dominate a site."""

TEMPERATURE_SAMPLE_PIXELS = 32_000
"""The approximate number of labelled pixels on which the temperature is fitted."""

PRIOR_ITERATIONS = 30
UNIFORM_PRIOR_WEIGHT = 0.02
"""Weight of the uniform distribution mixed into the class priors, so that none is zero."""


class ProbabilityCalibrator(ResizableModule):
    """Converts the unary's logits and the field's labels to probabilities whose argmax is those labels.

    The logits are scaled, and the label's logit is raised to a margin above the largest of them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.terms: Tensor = nn.Buffer(torch.zeros(2))
        """The logs of the scale and of the margin.

        A model up to format 3 has the log of the scale, a bonus for the label, and L class offsets instead.
        """

    def fit(self, samples: Iterable[tuple[Tensor, ...]]) -> None:
        """Maximise the likelihood of `samples`, which `sample_pixels` draws from held-out images."""
        from scipy.optimize import minimize

        logits, labels, true_labels = (torch.cat(column, -1) for column in zip(*samples, strict=True))

        @torch.enable_grad()
        def compute_loss_and_gradient(term_values: np.ndarray) -> tuple[float, np.ndarray]:
            terms = self.terms.new_tensor(term_values).requires_grad_()
            nll = F.cross_entropy(
                _compute_calibrated_logits(terms, logits, labels)[None], true_labels[None], reduction="sum"
            )
            objective = nll / CALIBRATION_PIXELS_PER_IMAGE + L2_PENALTY * terms.square().sum()
            return objective.item(), torch.autograd.grad(objective, terms)[0].cpu().double().numpy()

        # Use SciPy: torch's optimisers import its compiler, which takes longer than the whole fit.
        solution = minimize(
            compute_loss_and_gradient,
            np.zeros(len(self.terms)),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": 25},
        )
        self.terms = self.terms.new_tensor(solution.x)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return L×H×W probabilities for L×H×W `logits` and the field's H×W `labels`."""
        return (
            _compute_calibrated_logits(self.terms, logits.flatten(1), labels.flatten())
            .softmax(0)
            .view(logits.shape)
        )

    def check_state(self, num_classes: int) -> StateChecks:
        yield "terms", self.terms.shape in ((2,), (2 + num_classes,))


def sample_pixels(
    logits: Tensor, labels: Tensor, mask: Tensor, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """Sample L×H×W `logits`, H×W `labels` and `mask` at `CALIBRATION_PIXELS_PER_IMAGE` labelled pixels."""
    return _sample_labelled_pixels(mask, (logits, labels), CALIBRATION_PIXELS_PER_IMAGE, generator)


def _compute_calibrated_logits(terms: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
    relative_logits = (logits - logits.amax(0)).clamp_(min=-MAX_UNARY_COST_NATS)
    if len(terms) > 2:
        calibrated_logits = torch.addcmul(terms[2:, None], relative_logits, terms[0].exp())
        return calibrated_logits.scatter_add_(0, labels[None], terms[1].expand(1, len(labels)))
    margin = MARGIN_PRIOR_NATS * terms[1].exp()
    return (relative_logits * terms[0].exp()).scatter_(0, labels[None], margin.expand(1, len(labels)))


def sample_labelled_logits(
    pairs: Sequence[tuple[Tensor, Tensor]], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sample N×L logits and their N labels, equally from each of the (L×H×W logits, H×W mask) `pairs`."""
    pixel_count = TEMPERATURE_SAMPLE_PIXELS // len(pairs) + 1
    samples = [_sample_labelled_pixels(mask, [logits], pixel_count, generator) for logits, mask in pairs]
    logits, labels = (torch.cat(column, -1) for column in zip(*samples, strict=True))
    return logits.T, labels.long()


def _sample_labelled_pixels(
    mask: Tensor, maps: Sequence[Tensor], pixel_count: int, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """Sample `pixel_count` labelled pixels, with replacement, from each of the …×H×W `maps` and `mask`."""
    mask = mask.to(maps[0].device)
    labelled_indices = (mask.flatten() != UNLABELLED).nonzero()[:, 0]
    indices = labelled_indices[torch.randint(len(labelled_indices), (pixel_count,), generator=generator)]
    return tuple(values.flatten(-2)[..., indices] for values in (*maps, mask))


def fit_temperature(logits: Tensor, true_labels: Tensor) -> float:
    """Return the divisor of N×L `logits` that minimises the cross-entropy of the N labels in `true_labels`.

    The result is proportional to the scale of `logits`.
    """
    logits = logits.T.contiguous().double()  # Softmax is faster with the class axis first.
    costs = logits.amax(0) - logits
    margins = costs.masked_fill(costs == 0, torch.inf).amin(0)
    if not (is_finite := margins.isfinite()).any():
        return 1.0
    margins, margin_labels = margins[is_finite], true_labels[is_finite]
    # Separable labels select the lowest candidate. It must make every class confident, however large the
    # margins of the most frequent class are.
    lowest_median = min(margins[margin_labels == label].median().item() for label in margin_labels.unique())
    extra_octaves = max(0, math.log2(margins.median() / lowest_median))
    candidates = margins.median() * 2 ** torch.arange(3, -4.01 - extra_octaves, -0.25)
    losses = [
        F.cross_entropy((costs / -temperature).clamp_(min=-MAX_UNARY_COST_NATS)[None], true_labels[None])
        for temperature in candidates
    ]
    return candidates[torch.stack(losses).argmin()].item()


def estimate_class_priors(logits: Tensor) -> Tensor:
    """Estimate the class priors by EM, since scribbles do not reflect them.

    Without the priors, a classifier trained on balanced classes overestimates the area of rare classes.
    `logits` is N×L, at random pixels, from a classifier that assumes a uniform prior.
    """
    probabilities, num_classes = logits.softmax(1), logits.shape[1]
    class_priors = torch.full_like(probabilities[0], 1 / num_classes)
    for _ in range(PRIOR_ITERATIONS):
        expected = (
            class_priors
            * (probabilities.T @ (probabilities @ class_priors).reciprocal())
            / len(probabilities)
        )
        class_priors = (1 - UNIFORM_PRIOR_WEIGHT) * expected + UNIFORM_PRIOR_WEIGHT / num_classes
    return class_priors
