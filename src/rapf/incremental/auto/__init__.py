"""This project's own method, which is not the paper's."""
