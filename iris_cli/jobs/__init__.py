"""From a command or a batch file to a list of images: running, naming, saving and resuming them."""
