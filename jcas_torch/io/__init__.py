"""Reading one file into arrays, and writing masks."""
