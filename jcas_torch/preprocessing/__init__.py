"""Input validation, intensity scaling and nodata handling."""
