"""Etude's tests."""
