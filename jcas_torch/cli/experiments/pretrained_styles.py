"""The Corel experiment's pretrained row: a backbone's embedding replaces the boosted scene classifier."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from jcas_torch.features.backbone import Backbone
from jcas_torch.features.cache import ImageFeatures
from jcas_torch.features.examples import ExampleSet
from jcas_torch.unary.linear_probe import fit_logistic_regression
from jcas_torch.unary.stypboost.classifier import BoostedUnary
from jcas_torch.unary.stypboost.styles.model import infer_style_from_labels


@dataclass(frozen=True)
class SceneEmbedding:
    """A feature of a whole image: the mean of its patch vectors under `backbone`."""

    backbone: Backbone

    def __call__(self, features: ImageFeatures) -> Tensor:
        return self.backbone(features.pixels[None]).float().mean((0, 1, 2))


class PretrainedStyleVariant:
    """Latent style inference over the models of `unary`, with priors from a linear probe on the embedding.

    The boosters are unchanged: `backbone` affects only the weight of each style.
    """

    def __init__(self, unary: BoostedUnary, backbone: Backbone, training: ExampleSet) -> None:
        self.unary, self.embedding = unary, SceneEmbedding(backbone)
        embeddings = training.map_examples(
            lambda example: self._get_embedding(example.features), "Running the backbone"
        )
        self.weights = []
        """The (D + 1)×C weights of each model's probe, with the bias last."""
        for model in unary.models:
            label_model, samples = model.styles.labels.log_theta, {}
            for example, embedding in zip(training, embeddings, strict=True):
                style = infer_style_from_labels(example.mask.to(training.device), label_model)
                targets = F.one_hot(torch.tensor([style]), len(label_model))
                samples[example] = embedding[None].to(label_model), targets.to(label_model)
            self.weights.append(fit_logistic_regression(samples))

    def __call__(self, features: ImageFeatures) -> Tensor:
        """Return L×H×W logits."""
        pairs = zip(
            self.unary.compute_hypotheses(features.full_image), self.compute_priors(features), strict=True
        )
        posterior = self.unary.latent([hypotheses._replace(prior=prior) for hypotheses, prior in pairs])
        return self.unary.compute_logits(features, posterior)

    def compute_priors(self, features: ImageFeatures) -> list[Tensor]:
        """Return each model's log-probabilities of its styles."""
        embedding = self._get_embedding(features)
        return [(embedding @ weights[:-1] + weights[-1]).log_softmax(0) for weights in self.weights]

    def _get_embedding(self, features: ImageFeatures) -> Tensor:
        return features.full_image.get_feature(self.embedding, persistent=True)
