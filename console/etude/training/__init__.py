"""Training runs and their inputs."""
