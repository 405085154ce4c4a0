"""A minimal unary for tests."""

import torch

from jcas_torch.unary.base import Unary


class MeanColourUnary(Unary):
    """Assigns each pixel to the class with the nearest mean colour."""

    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.empty(0, 0))
        self.training_indices = []

    def fit(self, examples, generator):
        self.training_indices += [example.image_index for example in examples]
        colours = torch.cat([example.features.lab.flatten(1) for example in examples], 1)
        labels = torch.cat([example.mask.flatten() for example in examples])
        self.means = torch.stack([colours[:, labels == k].mean(1) for k in range(examples.num_classes)])

    def forward(self, features):
        return -(features.lab - self.means[..., None, None]).norm(dim=1)
