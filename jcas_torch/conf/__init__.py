"""Hydra configs. The repository's `conf` is a symbolic link to this directory."""
