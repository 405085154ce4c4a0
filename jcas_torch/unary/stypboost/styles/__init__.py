"""Clustering training images into styles, and inferring the style of a new image."""
