"""One request in, one image out: the phases, the memory plan, the placement of weights and the prompt cache."""
