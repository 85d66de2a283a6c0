"""Autoencoders, and running them in tiles."""
