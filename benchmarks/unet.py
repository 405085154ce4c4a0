"""The U-Net baseline: an ImageNet ResNet-18 encoder, trained briefly on crops around labelled pixels."""

from collections.abc import Sequence

import numpy as np
import timm
import torch
from pretrained import to_tensor
from torch import Tensor, nn
from torch.nn import functional as F

from jcas_torch import UNLABELLED

ENCODER_NAME = "resnet18.a1_in1k"
STEP_COUNT, BATCH_SIZE, CROP_SIZE = 400, 6, 128
DECODER_WIDTHS = 128, 64, 48, 32, 16
"""The decoder's channel counts, from its coarsest level to full resolution."""


class UNet(nn.Module):
    """Takes H×W×3 uint8 images."""

    def __init__(self, data: Sequence[tuple[np.ndarray, np.ndarray]]) -> None:
        super().__init__()
        torch.manual_seed(0)
        pairs = [_pad_to_crop_size(to_tensor(image), torch.from_numpy(mask).long()) for image, mask in data]
        num_classes = 1 + max(int(mask.masked_fill(mask == UNLABELLED, 0).max()) for _, mask in pairs)
        self.encoder = timm.create_model(ENCODER_NAME, pretrained=True, features_only=True)
        input_channels, *skips = *reversed(self.encoder.feature_info.channels()), 3
        self.decoder = nn.ModuleList()
        for skip, width in zip(skips, DECODER_WIDTHS, strict=True):
            self.decoder.append(
                nn.Sequential(
                    _build_convolution_block(input_channels + skip, width),
                    _build_convolution_block(width, width),
                )
            )
            input_channels = width
        self.head = nn.Conv2d(input_channels, num_classes, 1)
        self._train_network(pairs, num_classes)

    @torch.no_grad()
    def forward(self, image: np.ndarray) -> np.ndarray:
        return self.compute_logits(to_tensor(image)[None])[0].argmax(0).numpy()

    def compute_logits(self, images: Tensor) -> Tensor:
        mean, std = (torch.tensor(self.encoder.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
        images = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        feature_maps, *skips = *reversed(self.encoder(images)), images
        for block, skip in zip(self.decoder, skips, strict=True):
            feature_maps = block(
                torch.cat([F.interpolate(feature_maps, skip.shape[2:], mode="bilinear"), skip], 1)
            )
        return self.head(feature_maps)

    def _train_network(self, pairs: Sequence[tuple[Tensor, Tensor]], num_classes: int) -> None:
        rng = np.random.default_rng(0)
        labelled_positions = [np.argwhere(mask.numpy() != UNLABELLED) for _, mask in pairs]
        optimiser = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-3, total_steps=STEP_COUNT)
        for _ in range(STEP_COUNT):
            crops = [
                _sample_crop(*pairs[i], rng.choice(labelled_positions[i]), rng)
                for i in rng.integers(len(pairs), size=BATCH_SIZE)
            ]
            images, masks = map(torch.stack, zip(*crops, strict=True))
            is_labelled = masks != UNLABELLED
            logits, labels = self.compute_logits(images).movedim(1, -1)[is_labelled], masks[is_labelled]
            probabilities, targets = logits.softmax(1), F.one_hot(labels, num_classes)
            dice = (2 * (probabilities * targets).sum(0) + 1) / ((probabilities + targets).sum(0) + 1)
            optimiser.zero_grad()
            (F.cross_entropy(logits, labels) + 1 - dice.mean()).backward()
            optimiser.step()
            schedule.step()
        self.eval()


def _build_convolution_block(input_channels: int, output_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False),
        nn.BatchNorm2d(output_channels),
        nn.ReLU(),
    )


def _pad_to_crop_size(image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    padding = 0, max(0, CROP_SIZE - mask.shape[1]), 0, max(0, CROP_SIZE - mask.shape[0])
    return F.pad(image, padding, mode="replicate"), F.pad(mask, padding, value=UNLABELLED)


def _sample_crop(
    image: Tensor, mask: Tensor, position: np.ndarray, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return a random crop that contains the pixel at `position`, mirrored with probability 0.5."""
    top, left = (position - rng.integers(CROP_SIZE, size=2)).clip(0, np.array(mask.shape) - CROP_SIZE)
    image, mask = (array[..., top : top + CROP_SIZE, left : left + CROP_SIZE] for array in (image, mask))
    return (image.flip(-1), mask.flip(-1)) if rng.random() < 0.5 else (image, mask)
