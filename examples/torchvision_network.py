"""Fit a random field to a torchvision network's logits, fine-tune the network through it, and segment.

    python examples/torchvision_network.py

The network is trained from scratch on the demo scenes, so nothing is downloaded.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from jcas_torch import UNLABELLED, RandomField
from jcas_torch.data import demo
from jcas_torch.metrics import confusion, mean_iou

LossFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


def train_network(
    network: nn.Module,
    loss_function: LossFunction,
    images: Tensor,
    masks: Tensor,
    step_count: int,
    learning_rate: float,
) -> None:
    optimiser = torch.optim.Adam(network.parameters(), learning_rate)
    for _ in range(step_count):
        batch = torch.randperm(len(images))[:4]
        optimiser.zero_grad()
        loss_function(images[batch], network(images[batch])["out"], masks[batch]).backward()
        optimiser.step()


def compute_cross_entropy(images: Tensor, logits: Tensor, masks: Tensor) -> Tensor:
    return F.cross_entropy(logits, masks, ignore_index=UNLABELLED)


def run_example(images: Tensor, masks: Tensor, num_classes: int, step_count: int = 100) -> dict[str, float]:
    """Train on half of `images`, fit the field on a quarter, and return each stage's mIoU on the rest."""
    (images, fit_images, test_images), (masks, fit_masks, test_masks) = (
        batch.tensor_split([len(batch) // 2, 3 * len(batch) // 4]) for batch in (images, masks)
    )
    network = lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=num_classes)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.3  # With the default, the running statistics converge too slowly.

    @torch.no_grad()
    def predict_logits(images: Tensor) -> Tensor:
        return network.eval()(images)["out"]

    def compute_test_miou(labels: Tensor) -> float:
        return mean_iou(confusion(test_masks, labels, num_classes))

    train_network(network, compute_cross_entropy, images, masks, step_count, learning_rate=3e-3)
    # Fit the field on held-out images, where the network's errors are representative.
    field = RandomField(num_classes).fit(fit_images, predict_logits(fit_images), fit_masks)
    scores = {
        "network": compute_test_miou(predict_logits(test_images).argmax(1)),
        "with the field": compute_test_miou(field(test_images, predict_logits(test_images))),
    }
    train_network(network, field.hinge_loss, images, masks, step_count // 4, learning_rate=1e-4)
    return scores | {"trained through it": compute_test_miou(field(test_images, predict_logits(test_images)))}


if __name__ == "__main__":
    torch.manual_seed(0)
    splits = demo.load()
    images, masks = map(torch.stack, zip(*splits.train, *splits.test, strict=True))
    for step, miou in run_example(images, masks, num_classes=3).items():
        print(f"{step:20}{miou:5.1f} mIoU")
