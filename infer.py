"""Segment an image or a directory of images. `python infer.py --help` lists the settings."""

from jcas_torch.cli.main import launch_inference

if __name__ == "__main__":
    launch_inference()
