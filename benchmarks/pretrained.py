"""The linear probe baseline on DINOv2 patch features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch import UNLABELLED
from jcas_torch.features.backbone import Backbone
from jcas_torch.utils.sequences import LazySequence

MAX_TRAINING_PATCHES = 60_000
WEIGHT_DECAY = 300.0
"""The maximum number of training patches, and the factor of ½‖w‖² that is added to their summed loss."""

FOLD_COUNT = 4


def to_tensor(image: np.ndarray) -> Tensor:
    """Convert an H×W×3 uint8 `image` to 3×H×W in [0, 1]."""
    return torch.from_numpy(image).permute(2, 0, 1).contiguous() / 255


def load_patch_features(image: Tensor, cache_file: Path) -> Tensor:
    """Return the h×w×384 features of a 3×H×W `image`, cached in `cache_file`."""
    if not cache_file.exists():
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        np.save(cache_file, Backbone()(image[None])[0].numpy())
    return torch.from_numpy(np.load(cache_file)).float()


class ProbeBaseline:
    """Takes H×W×3 uint8 images. As in `dino`, the backbone uses bfloat16 if the CPU supports it."""

    def __init__(self, data: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        masks = [torch.from_numpy(mask) for _, mask in data]
        num_classes = 1 + max(int(mask.masked_fill(mask == UNLABELLED, 0).max()) for mask in masks)
        self.probe = PatchProbe(
            LazySequence(lambda pair: _extract_features(to_tensor(pair[0])), data),
            masks,
            num_classes,
            fit_folds=False,
        )

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self.probe(_extract_features(to_tensor(image)), image.shape[:2]).max(0).indices.numpy()


def _extract_features(image: Tensor) -> Tensor:
    return Backbone()(image[None])[0].float()


class PatchProbe:
    """Multinomial logistic regression on patches. Training image i is held out of fold i mod `FOLD_COUNT`."""

    def __init__(
        self, features: Sequence[Tensor], masks: Sequence[Tensor], num_classes: int, fit_folds: bool = True
    ) -> None:
        generator = torch.Generator().manual_seed(0)
        samples = []
        for index, (patches, mask) in enumerate(zip(features, masks, strict=True)):
            labels = F.interpolate(mask[None, None].byte(), patches.shape[:2], mode="nearest-exact").flatten()
            labelled_indices = (labels != UNLABELLED).nonzero()[:, 0]
            sampled_indices = labelled_indices[
                torch.randperm(len(labelled_indices), generator=generator)[
                    : MAX_TRAINING_PATCHES // len(masks)
                ]
            ]
            samples.append(
                (
                    patches.flatten(0, 1)[sampled_indices],
                    labels[sampled_indices].long(),
                    torch.full_like(sampled_indices, index),
                )
            )
        x, y, image_indices = (torch.cat(column) for column in zip(*samples, strict=True))
        self.full_model = _fit_regression(x, y, num_classes)
        training_masks = (image_indices % FOLD_COUNT != fold for fold in range(FOLD_COUNT) if fit_folds)
        self.fold_models = [
            _fit_regression(x[row_mask], y[row_mask], num_classes) for row_mask in training_masks
        ]

    def __call__(self, patches: Tensor, size: Sequence[int], held_out_index: int | None = None) -> Tensor:
        """Return L×H×W logits, from the fold that excludes training image `held_out_index` if it is given."""
        layer = self.full_model if held_out_index is None else self.fold_models[held_out_index % FOLD_COUNT]
        return F.interpolate(layer(patches).permute(2, 0, 1).contiguous()[None], size, mode="bilinear")[0]


def _fit_regression(x: Tensor, y: Tensor, num_classes: int) -> nn.Module:
    layer = nn.utils.skip_init(nn.Linear, x.shape[1], num_classes)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    optimiser = torch.optim.LBFGS(
        layer.parameters(), max_iter=60, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimiser.zero_grad()
        loss = F.cross_entropy(layer(x), y) + WEIGHT_DECAY / 2 * layer.weight.square().sum() / len(x)
        loss.backward()
        return loss

    optimiser.step(compute_loss)
    return layer.requires_grad_(False)
