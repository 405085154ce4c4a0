"""The generic StyP-Boost booster: its losses, split search and kernels."""
