"""Reading mask files, and mapping their values to classes."""
