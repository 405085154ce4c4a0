"""Unbiased class areas with confidence intervals, from the true classes of a sample of points."""
