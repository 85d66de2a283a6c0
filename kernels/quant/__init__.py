"""Quantised formats: those that files store, and those that `--quantize` makes."""
