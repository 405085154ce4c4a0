"""Evaluation, CSV summaries and visualisation of a model's predictions."""
