"""From a model's name to its files: the catalogue, local folders and downloads."""
