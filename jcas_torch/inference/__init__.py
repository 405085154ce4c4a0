"""The path from an image to its prediction, for the Python API and the commands."""
