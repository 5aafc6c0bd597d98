"""Embeddings and their HDF5 format. Nothing here needs torch."""
