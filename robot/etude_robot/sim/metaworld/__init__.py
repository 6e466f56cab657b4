"""The Meta-World environment as a robot."""
