"""Learnt module state, the model file and its migrations."""
