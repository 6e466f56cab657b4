"""Image processing that needs no neural network."""
