"""The op cases that every backend must pass."""
