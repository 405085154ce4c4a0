import torch

from examples.torchvision_network import run_example
from tests.field.builders import make_box_scenes


def test_torchvision_example_learns_box_scenes():
    images, _, masks = make_box_scenes(16, seed=0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        scores = run_example(images, masks, num_classes=3, step_count=16)
    assert scores["with the field"] > scores["network"]
    assert scores["trained through it"] > 60
