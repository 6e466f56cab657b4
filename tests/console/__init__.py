"""Tests of the `etude` package."""
