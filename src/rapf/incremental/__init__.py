"""Scenarios, learners and the parts that methods are built from."""
