"""Launching, supervising and calling the service processes."""
