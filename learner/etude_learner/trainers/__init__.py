"""The offline and online training loops."""
