"""From images to a cache: datasets, encoders, and the read-encode-write pipeline."""
