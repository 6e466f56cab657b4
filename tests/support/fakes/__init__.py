"""Fake services that the tests launch as processes."""
