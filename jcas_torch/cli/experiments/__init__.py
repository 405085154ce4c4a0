"""The papers' experiments. Each command reproduces one complete results table."""
