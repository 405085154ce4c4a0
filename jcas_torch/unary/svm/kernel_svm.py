"""One-vs-rest SVMs on histograms, with the kernel exp(−γχ²).

The χ² distance between histograms, Σ (x − y)² / (x + y), is computed as one matrix product.
That sum is Σ x + y − 2·h(x, y), with h = 2xy / (x + y). For any knot k > 0, exactly,

    h(x, y) = c(x)·c(y) + r(x)·r(y)·h(x, y),   c(x) = 2√k·x / (x + k),   r(x) = (x − k) / (x + k),

and |r| < 1, so each knot factorises most of the remainder (Li, Lebanon and Sminchisescu's series).
In the last remainder √(xy) approximates h, which it equals when x = y or either is zero. The result is a
squared Euclidean distance, so exp(−γχ²) stays a positive-definite kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch.runtime.heap import concatenate_tensors
from jcas_torch.serialization.module import ResizableModule, StateChecks

BANDWIDTH_QUANTILE = 0.25
"""1/γ is this quantile of the distances between training histograms."""

LOGIT_SCALE = 3.0
"""The approximate log-odds that correspond to a decision value of 1, the SVM margin."""

SCORING_CHUNK_SIZE = 1024
"""The number of histograms scored at a time, which bounds memory use."""

ABSENT_CLASS_SCORE = -20.0
"""The decision value of a class without training samples."""


KNOT_MULTIPLES = (0.5, 3.0)
"""The knots, in multiples of the mean bin value."""

EMBEDDING_CHUNK_SIZE = 256
"""The number of histograms embedded at a time, small enough to fit in the CPU cache."""


class KernelSVM(ResizableModule):
    """Maps N×K histograms, each summing to 1, to N×L logits."""

    def __init__(self) -> None:
        super().__init__()
        self.support: Tensor = nn.Buffer(torch.empty(0))
        self.gamma: Tensor = nn.Buffer(torch.empty(0))
        self.weight: Tensor = nn.Buffer(torch.empty(0))
        self.bias: Tensor = nn.Buffer(torch.empty(0))
        self.vectors: Tensor = nn.Buffer(torch.empty(0), persistent=False)
        """The embedding of `support`, cached because it costs more than scoring. It is not saved."""
        self.register_load_state_dict_post_hook(_embed_support_vectors)

    def forward(self, histograms: Tensor) -> Tensor:
        distances = (
            compute_chi_squared(embed_histograms(chunk), self.vectors)
            for chunk in histograms.split(SCORING_CHUNK_SIZE)
        )
        return torch.cat([chunk.mul_(-self.gamma).exp_() @ self.weight + self.bias for chunk in distances])

    def check_state(self, num_classes: int) -> StateChecks:
        yield "weight", self.weight.shape == (len(self.support), num_classes)


class KernelMatrix:
    """The Gram matrix of N labelled histograms, shared by SVMs trained on any subset of them."""

    def __init__(self, histograms: Tensor, labels: Tensor, num_classes: int) -> None:
        self.histograms, self.vectors = histograms, embed_histograms(histograms)
        distances = compute_chi_squared(self.vectors, self.vectors)
        self.gamma = 1 / _estimate_bandwidth(distances)
        self.kernel = distances.mul_(-self.gamma).exp_()
        self.one_hot_labels = F.one_hot(labels, num_classes).bool()

    def fit(self, sample_mask: Tensor, penalty: float) -> KernelSVM:
        """Train on the samples where the N booleans of `sample_mask` are true, with C = `penalty`."""
        weight, bias = _fit_one_vs_rest(self.kernel, self.one_hot_labels, sample_mask, penalty)
        svm, is_support = KernelSVM(), weight.any(1)
        svm.support = self.histograms[is_support]
        svm.vectors = self.vectors[is_support]
        svm.gamma = self.gamma
        svm.weight, svm.bias = LOGIT_SCALE * weight[is_support], LOGIT_SCALE * bias
        return svm


def _embed_support_vectors(svm: KernelSVM, _: Any) -> None:
    svm.vectors = embed_histograms(svm.support) if svm.support.numel() else svm.support.new_empty(0)


def _estimate_bandwidth(distances: Tensor) -> Tensor:
    """Return `BANDWIDTH_QUANTILE` of the non-zero `distances`, estimated from a subsample of the pairs."""
    step = len(distances) // 1000 + 1
    sample = distances[::step, ::step]
    nonzero_distances = sample[sample > 1e-4]
    return (
        nonzero_distances.quantile(BANDWIDTH_QUANTILE) if len(nonzero_distances) else distances.new_ones(())
    )


def _fit_one_vs_rest(
    kernel: Tensor, one_hot_labels: Tensor, sample_mask: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Train one-vs-rest SVMs for N×L `one_hot_labels` on `sample_mask`; return N×L weights and L biases."""
    from sklearn.svm import SVC

    rows = sample_mask.nonzero()[:, 0]
    gram = kernel[rows[:, None], rows].cpu().double().numpy()
    weight = kernel.new_zeros(one_hot_labels.shape)
    bias = kernel.new_full(one_hot_labels.shape[1:], ABSENT_CLASS_SCORE)
    for label, is_positive in enumerate(one_hot_labels[rows].T.cpu()):
        if is_positive.all():
            bias[label] = 1
        elif is_positive.any():
            svm = SVC(C=penalty, kernel="precomputed", random_state=0).fit(gram, is_positive.numpy())
            weight[rows[svm.support_.tolist()], label] = kernel.new_tensor(svm.dual_coef_[0])
            bias[label] = svm.intercept_[0].item()
    return weight, bias


def compute_chi_squared(first: Tensor, second: Tensor) -> Tensor:
    """Return the N×M distances between N and M embedded histograms, each of which sums to 1."""
    return (first @ second.T).mul_(-2).add_(2).clamp_(min=0)


def embed_histograms(histograms: Tensor, chunk_size: int = EMBEDDING_CHUNK_SIZE) -> Tensor:
    """Map N×K `histograms` to unit vectors whose inner products approximate Σ h(x, y)."""
    return concatenate_tensors([_embed_chunk(chunk) for chunk in histograms.split(chunk_size)])


def _embed_chunk(histograms: Tensor) -> Tensor:
    roots = histograms * (histograms + 1e-30).rsqrt()  # MKL's `sqrt` is ten times slower at zero.
    terms, remainder = [], roots
    for multiple in KNOT_MULTIPLES:
        knot = multiple / histograms.shape[1]
        ratio = remainder / (histograms + knot)
        terms.append(2 * knot**0.5 * roots * ratio)
        remainder = (histograms - knot) * ratio
    return torch.cat([*terms, remainder], 1)
