"""A pixel classifier that is refitted as scribbles change. It is independent of any GUI."""
