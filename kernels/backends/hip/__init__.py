"""The `hip` backend."""
