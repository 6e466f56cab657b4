"""The policy's networks."""
