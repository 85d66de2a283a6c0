"""`iris shell`: the language of iris.c's interactive mode, on a warm pipeline."""
