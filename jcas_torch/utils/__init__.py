"""General utilities: files, lazy sequences, optional imports and progress bars."""
