"""Embeddings, their HDF5 file, and the folder of caches. Nothing here imports torch."""
