"""Train a segmentation model. `python train.py --help` lists the settings."""

from jcas_torch.cli.main import launch_training

if __name__ == "__main__":
    launch_training()
