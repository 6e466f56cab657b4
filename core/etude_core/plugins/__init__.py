"""User classes that run in a child process."""
