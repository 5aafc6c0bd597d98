"""A classifier that keeps learning: its file, what it is taught from, and what it answers."""
