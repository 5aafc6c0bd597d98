"""Caches and results, laid out for reading. Nothing here needs torch."""
