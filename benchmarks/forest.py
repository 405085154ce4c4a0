"""The ilastik-style baseline: a random forest on multiscale filter responses. It does not import torch."""

from collections.abc import Sequence

import numpy as np
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

MAX_TRAINING_PIXELS = 300_000
UNLABELLED = 255

PREDICTION_CHUNK_PIXELS = 1 << 20
"""The number of pixels predicted at a time, which bounds memory use."""


class ForestBaseline:
    """Takes H×W×3 uint8 images."""

    def __init__(self, data: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        rng, features, labels = np.random.default_rng(0), [], []
        for image, mask in data:
            pixel_indices = rng.permutation(np.flatnonzero(mask != UNLABELLED))[
                : MAX_TRAINING_PIXELS // len(data)
            ]
            features.append(_compute_features(image)[pixel_indices])
            labels.append(mask.ravel()[pixel_indices])
        self.classifier = _build_classifier().fit(np.concatenate(features), np.concatenate(labels))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        features = _compute_features(image)
        labels = [
            self.classifier.predict(features[start : start + PREDICTION_CHUNK_PIXELS])
            for start in range(0, len(features), PREDICTION_CHUNK_PIXELS)
        ]
        return np.concatenate(labels).reshape(image.shape[:2])


def _compute_features(image: np.ndarray) -> np.ndarray:
    features = multiscale_basic_features(image, sigma_min=1, sigma_max=16, channel_axis=-1)
    return features.reshape(-1, features.shape[-1])


class LiveForest:
    """Caches the filter responses of one H×W×C image, and refits the forest for each set of strokes."""

    def __init__(self, image: np.ndarray) -> None:
        self.features = _compute_features(image)

    def __call__(self, strokes: np.ndarray) -> np.ndarray:
        pixel_indices = np.flatnonzero(strokes)
        return (
            _build_classifier()
            .fit(self.features[pixel_indices], strokes.flat[pixel_indices])
            .predict(self.features)
            .reshape(strokes.shape)
        )


def _build_classifier() -> RandomForestClassifier:
    return RandomForestClassifier(50, max_depth=18, n_jobs=-1, random_state=0)
