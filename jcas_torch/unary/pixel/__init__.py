"""The pixel classifier: its inputs, networks and training."""
