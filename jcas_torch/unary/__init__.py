"""Classifiers that map features to logits."""
