"""Batch files: reading their rows, and running them."""
