"""The op contract, and the backends that implement it."""
