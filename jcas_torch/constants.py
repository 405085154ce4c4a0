"""Constants for the label values in masks."""

UNLABELLED = 255
"""The label of a pixel whose class is unknown. It is excluded from training and evaluation."""

MAX_CLASSES = UNLABELLED
"""Labels range from 0 to 254, so that a mask fits in uint8."""

MIN_DENSE_COVERAGE = 0.2
"""Masks that label a smaller fraction of their pixels than this are treated as scribbles."""

NOVELTY_THRESHOLD = 1.0
"""An image with a greater novelty score is reported as unlike the training images."""
