"""Loaders for public datasets."""
