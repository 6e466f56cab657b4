"""A simulated table of assorted objects, one of which is to be pushed."""
