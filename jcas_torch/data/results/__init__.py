"""The output directory of infer.py: its manifest, and read access to its results."""
