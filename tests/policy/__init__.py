"""Tests of `etude_policy`."""
