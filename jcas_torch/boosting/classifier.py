"""A standalone StyP-Boost classifier over a feature matrix."""

import math
from typing import Any, Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from jcas_torch.boosting.booster import Booster, BoostSettings
from jcas_torch.boosting.kernels.backend import get_backend
from jcas_torch.boosting.matrix_features import MatrixSamples
from jcas_torch.constants import MAX_CLASSES
from jcas_torch.errors import InputError
from jcas_torch.runtime.precision import Float32Module, use_full_precision
from jcas_torch.serialization.module import ResizableModule

TensorLike = Tensor | ArrayLike


class BoostedClassifier(Float32Module, ResizableModule):
    """StyP-Boost as a classifier of N samples with F features each, given as tensors or NumPy arrays.

    A sample may also have a style vector, usually the probabilities of C styles, such as cameras or sites.
    The classifier then learns which features apply to which styles. Without styles it is JointBoost. Samples
    with the same vector share their histograms, so fitting is fastest with few distinct vectors.

    Args:
        **options: The fields of `BoostSettings`, such as `rounds=200`.

    Attributes:
        classes: The L distinct labels that `fit` was given, in ascending order.

    Example:
        >>> import torch
        >>> from jcas_torch import BoostedClassifier
        >>> features = torch.linspace(0, 1, 100)[:, None]
        >>> classifier = BoostedClassifier(rounds=32).fit(features, features[:, 0] > 0.5)
        >>> classifier.predict([[0.1], [0.9]])
        tensor([0, 1])
        >>> classifier([[0.1], [0.9], [0.7]]).shape
        torch.Size([3, 2])
    """

    classes: Tensor
    columns: Tensor

    @use_full_precision()
    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.booster = Booster(BoostSettings.from_mapping(options))
        self.register_buffer("classes", torch.empty(0, dtype=torch.long))
        self.register_buffer("columns", torch.tensor(0))

    @use_full_precision()
    def fit(
        self, features: TensorLike, labels: TensorLike, styles: TensorLike | None = None, seed: int = 0
    ) -> Self:
        """Fit to N×F `features`, their N integer `labels`, and optional non-negative N×C `styles`."""
        samples, style_vectors = self._build_samples(features, styles)
        labels = torch.as_tensor(labels, device=self.classes.device)
        if labels.shape != samples.style_rows.shape or labels.is_floating_point() or not len(labels):
            raise InputError(f"labels: expected an integer for each of {len(samples.style_rows)} rows")
        classes, class_indices = labels.long().unique(return_inverse=True)
        if len(classes) > MAX_CLASSES:
            raise InputError(f"labels: {len(classes)} classes exceed the limit of {MAX_CLASSES}")
        round_count = self.booster.settings.compute_round_count(math.sqrt(len(class_indices)), len(classes))
        self.booster.fit(
            samples,
            class_indices,
            style_vectors,
            len(classes),
            round_count,
            torch.Generator().manual_seed(seed),
        )
        self.classes = classes
        self.columns.fill_(samples.values.shape[1])
        return self

    @use_full_precision()
    def forward(self, features: TensorLike, styles: TensorLike | None = None) -> Tensor:
        """Return N×L scores, one column per entry of `classes`. Pass N×C `styles` if `fit` had any."""
        if not len(self.classes):
            raise InputError("the classifier is not fitted; call fit first")
        samples, style_vectors = self._build_samples(features, styles)
        for name, actual_columns, expected_columns in (
            ("features", samples.values.shape[1], self.columns),
            ("styles", style_vectors.shape[1], self.booster.styles.shape[1]),
        ):
            if actual_columns != expected_columns:
                raise InputError(
                    f"{name}: expected the {expected_columns} columns given to fit, not {actual_columns}"
                )
        return self.booster(samples, style_vectors).T

    def predict(self, features: TensorLike, styles: TensorLike | None = None) -> Tensor:
        """Return the N highest-scoring labels of N×F `features`. Pass N×C `styles` if `fit` had any."""
        return self.classes[self(features, styles).argmax(1)]

    def _build_samples(self, features: TensorLike, styles: TensorLike | None) -> tuple[MatrixSamples, Tensor]:
        values = self._validate_matrix("features", features)
        style_vectors = (
            values.new_ones(len(values), 1) if styles is None else self._validate_matrix("styles", styles)
        )
        if len(style_vectors) != len(values) or (style_vectors < 0).any():
            raise InputError(f"styles: expected a non-negative vector for each of {len(values)} rows")
        style_vectors, style_rows = style_vectors.unique(dim=0, return_inverse=True)
        return MatrixSamples(
            values, style_rows, get_backend(values.device, self.booster.settings.backend)
        ), style_vectors

    def _validate_matrix(self, name: str, array: TensorLike) -> Tensor:
        matrix = torch.as_tensor(array).detach().to(self.classes.device, torch.float32)
        if matrix.ndim != 2 or not matrix.numel() or not matrix.isfinite().all():
            raise InputError(f"{name}: expected a matrix of finite numbers, with a row for each sample")
        return matrix
