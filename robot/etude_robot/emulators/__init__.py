"""Emulated devices that the real drivers connect to."""
