"""The paper's method. Start at `definition.py`."""
