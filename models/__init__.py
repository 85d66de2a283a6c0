"""The networks, written once against the op contract, and the files that they are loaded from."""
