"""Connected objects in a mask, and their measurements."""
