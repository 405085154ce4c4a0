"""Directories of labelled images as datasets."""
