"""Dense descriptors and their quantisation into visual words."""
