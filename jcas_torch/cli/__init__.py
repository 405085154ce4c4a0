"""Command-line interface: the train, infer and paint commands, configured with Hydra."""
