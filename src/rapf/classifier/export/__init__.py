"""A model as one ONNX file, as docs/export.md describes it."""
