import torch


def make_noise(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))
