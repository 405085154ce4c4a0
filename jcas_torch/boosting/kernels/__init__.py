"""Boosting's three inner loops, for each device type. `reference` documents them."""
