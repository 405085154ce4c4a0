"""Building an image's graph of sites."""
