"""Reading and writing pictures, fitting them to the canvas, their metadata, and replay."""
