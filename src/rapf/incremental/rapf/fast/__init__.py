"""The accelerator: many adapters trained side by side with a hand-written gradient, to the definition's result."""
