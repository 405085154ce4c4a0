"""Imported by the fork server of `run_ranks`: one run of each command loads its libraries and kernels."""

import tempfile
from pathlib import Path

import torch

from tests.cli.commands import assert_success, run_infer_command, run_train_command
from tests.scenes import write_dataset

torch.set_num_threads(1)  # As under torchrun. OpenMP's threads would not survive a fork.
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    dataset_root = write_dataset(directory / "data", train=2, test=1)
    assert_success(run_train_command(dataset_root, directory / "run"))
    assert_success(run_infer_command(directory / "run", dataset_root / "images", directory / "segmented"))
