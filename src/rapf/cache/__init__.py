"""Embeddings, their HDF5 file, and imports from other tools. Only reading a file of tensors loads torch."""
