"""Assignment of training images to styles, and style probabilities for new images."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.serialization.module import ResizableModule
from jcas_torch.unary.histograms import count_labels
from jcas_torch.unary.stypboost.styles.scenes import SceneClassifier, compute_word_histograms
from jcas_torch.unary.stypboost.word_image import WordImage

HISTOGRAM_TOTAL = 1000
"""Histograms are scaled to this total, so that all images have equal weight."""

RESPONSIBILITY_LEVELS = 8
"""Responsibilities are quantised to this many levels: images with equal vectors share their histograms."""


EM_RESTARTS = 32
EM_ITERATIONS = 30

SMOOTHING_WEIGHT = 0.01
"""Weight of the uniform distribution mixed into each component, so that no bin has zero probability."""


class StyleHyperparameters(NamedTuple):
    """The hyperparameters of a style model."""

    kind: Literal["none", "appearance", "scenes", "given"] = "none"
    style_count: int = 1
    beta: float = 0.0
    """Added to every entry of a style vector before it is normalised, which shares data between styles."""


class StyleModel(ResizableModule):
    """Clusters images by their visual words or their labels, or uses the user-specified styles."""

    def __init__(self) -> None:
        super().__init__()
        self.vectors: Tensor = nn.Buffer(torch.empty(0, 0))
        """C×C: row c is the style vector of an image that has style c with probability 1."""
        self.appearance = MultinomialMixture()
        self.labels = MultinomialMixture()
        self.classifier = SceneClassifier()

    def fit(
        self,
        images: Sequence[WordImage],
        hyperparameters: StyleHyperparameters,
        num_classes: int,
        generator: torch.Generator,
    ) -> Tensor:
        """Fit the model, and return the N×C style probabilities of `images`."""
        word_maps = [image.words for image in images]
        one_hot = torch.eye(hyperparameters.style_count, device=self.vectors.device)
        histograms = torch.stack([compute_label_histogram(image.labels, num_classes) for image in images])
        if hyperparameters.kind == "appearance":
            word_counts = HISTOGRAM_TOTAL * compute_word_histograms(word_maps)
            self.appearance.fit(word_counts, hyperparameters.style_count, generator)
            responsibilities = self.appearance(word_counts).softmax(1)
        elif hyperparameters.kind == "scenes":
            self.labels.fit(HISTOGRAM_TOTAL * histograms, hyperparameters.style_count, generator)
            responsibilities = self.labels(HISTOGRAM_TOTAL * histograms).softmax(1)
        else:
            responsibilities = one_hot[
                [image.style if hyperparameters.kind == "given" else 0 for image in images]
            ]
        if hyperparameters.kind in ("scenes", "given"):
            self.classifier.fit(word_maps, responsibilities.argmax(1), generator)
        self.labels.estimate_components(histograms, responsibilities)
        self.vectors = F.normalize(one_hot + hyperparameters.beta, p=1)
        return F.normalize(
            (RESPONSIBILITY_LEVELS * responsibilities / responsibilities.amax(1, keepdim=True)).round(), p=1
        )

    def forward(self, images: Sequence[WordImage]) -> Tensor:
        """Return N×C log-probabilities of the styles. An image's `style`, if set, has probability 1."""
        word_maps, style_count = [image.words for image in images], len(self.vectors)
        if len(self.appearance.log_alpha):
            scores = self.appearance(HISTOGRAM_TOTAL * compute_word_histograms(word_maps))
        elif style_count > 1:
            scores = self.classifier(word_maps, style_count)
        else:
            return self.vectors.new_zeros(len(word_maps), 1)
        for row, image in zip(scores, images, strict=True):
            if image.style is not None:
                row.fill_(-torch.inf)[image.style] = 0
        return scores.log_softmax(1)


def compute_label_histogram(labels: Tensor, num_classes: int) -> Tensor:
    """Return each class's fraction of the labelled cells."""
    counts = count_labels(labels, num_classes)
    return counts / counts.sum().clamp(min=1)


def infer_style_from_labels(labels: Tensor, label_model: Tensor) -> int:
    """Return the style whose row of `label_model`, C×L log-frequencies, best explains `labels`."""
    return int((label_model @ compute_label_histogram(labels, label_model.shape[1])).argmax())


class MultinomialMixture(ResizableModule):
    """Pr(h) = Σ α_c·Mult(h | θ_c), fitted by EM. Concatenate equal-sum histograms to model them jointly."""

    def __init__(self) -> None:
        super().__init__()
        self.log_alpha: Tensor = nn.Buffer(torch.empty(0))
        self.log_theta: Tensor = nn.Buffer(torch.empty(0, 0))

    def fit(self, histograms: Tensor, component_count: int, generator: torch.Generator) -> None:
        """Fit to N×D `histograms`, keeping the EM restart with the highest likelihood.

        Each restart is initialised from `component_count` randomly chosen histograms.
        """
        permutations = torch.rand(EM_RESTARTS, len(histograms), generator=generator).argsort(1)
        initial_indices = permutations[:, torch.arange(component_count) % len(histograms)]
        responsibilities = F.one_hot(initial_indices, len(histograms)).float().mT.to(histograms.device)
        for _ in range(EM_ITERATIONS):
            log_joint = _compute_log_joint(histograms, *_estimate_parameters(histograms, responsibilities))
            responsibilities = log_joint.softmax(-1)
        self.estimate_components(histograms, responsibilities[log_joint.logsumexp(-1).sum(-1).argmax()])

    def estimate_components(self, histograms: Tensor, responsibilities: Tensor) -> None:
        """Estimate the components from known N×C `responsibilities`."""
        self.log_alpha, self.log_theta = _estimate_parameters(histograms, responsibilities)

    def forward(self, histograms: Tensor) -> Tensor:
        """Return N×C log α_c + log Mult(h | θ_c), omitting the multinomial coefficient, which is common."""
        return _compute_log_joint(histograms, self.log_alpha, self.log_theta)


def _estimate_parameters(histograms: Tensor, responsibilities: Tensor) -> tuple[Tensor, Tensor]:
    theta = F.normalize(responsibilities.mT @ histograms, p=1, dim=-1)
    alpha = responsibilities.sum(-2) + SMOOTHING_WEIGHT
    theta = (1 - SMOOTHING_WEIGHT) * theta + SMOOTHING_WEIGHT / theta.shape[-1]
    return (alpha / alpha.sum(-1, keepdim=True)).log(), theta.log()


def _compute_log_joint(histograms: Tensor, log_alpha: Tensor, log_theta: Tensor) -> Tensor:
    return histograms @ log_theta.mT + log_alpha[..., None, :]
